"""A variable's value is one word, and never code. These tests run the resulting bash."""

import json
import os
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pipelines.checks.review import destination_of, review_file
from pipelines.plan.chain import chain_of
from pipelines.recipe.inline import inline_command
from tests.support.recipes import EAGLE3, dry_run, only_error, task, value_after

NASTY = """a  b'c"d $(touch ran) `touch ran`; * \\ $HOME\n#{x}"""
V = "<<global_vars.v>>"


def recipe(value, **task):
    return json.dumps({"pipeline": {"global_vars": {"v": value}, "task_0": task}})


def run_inline(folder, code, value):
    (folder / "r.yaml").write_text(recipe(value, inline=code))
    review = review_file(str(folder / "r.yaml"), [], None, lambda r: destination_of(r, "local"))
    assert review.ok, review.findings
    [job] = chain_of(review.plan)
    environment = os.environ | job.environment
    return subprocess.check_output(job.command, env=environment, cwd=folder, text=True)


@pytest.mark.parametrize(
    "code",
    [
        f"printf '[%s]' {V}",
        f"printf '[%s]' \"{V}\"",
        f"printf '[%s]' '{V}'",
        f"printf '[%s]' $'{V}'",
        f"printf %s \"$(printf '[%s]' {V})\"",
        f"printf %s \"`printf '[%s]' {V}`\"",
        f": 'a #b' \"it's\"; printf '[%s]' \"{V}\"",
        f"# don't {V} isn't\nprintf '[%s]' {V}",
        f": $((1 << 2)) $(( (1) + (2) )); printf '[%s]' {V}",
        f"cat <<END | head -c -1\n[{V}]\nEND\n",
        f": <<'END'\nit's \"\nEND\nprintf '[%s]' {V}",
        f"case a in a) printf '[%s]' {V};; esac",
    ],
)
def test_a_value_in_an_inline_command_is_one_word_in_any_quoting(tmp_path, code):
    assert run_inline(tmp_path, code, NASTY) == f"[{NASTY}]"
    assert not (tmp_path / "ran").exists()


@settings(max_examples=25)
@given(st.text("ab '\"$`\\(){};&|<>*#\n", max_size=12), st.sampled_from(["", "'", '"']))
@example("", "")
def test_bash_gives_back_any_value(value, quote):
    code, variables = inline_command([f"printf '[%s]' {quote}", value, quote])
    said = subprocess.check_output(["bash", "-c", code], env=os.environ | variables, text=True)
    assert said == f"[{value}]"


def test_arithmetic_takes_a_number_and_nothing_else(tmp_path):
    assert run_inline(tmp_path, f"echo $(({V} * 2))", 21) == "42\n"
    said = dry_run(tmp_path, recipe("a[$(touch ran)]", inline=f"echo $(({V} * 2))"))
    assert "arithmetic" in only_error(said)["message"]


def test_a_value_that_would_not_arrive_is_refused(tmp_path):
    said = dry_run(tmp_path, recipe("x", inline=f"cat <<'END'\n{V}\nEND\n"))
    assert "here-document" in only_error(said)["message"]


@pytest.mark.parametrize("args", [[f"--name {V}"], {"name": V}], ids=["list", "mapping"])
def test_a_script_gets_a_value_as_one_word_through_the_real_job_script(launcher, args):
    (launcher.folder / "mine.sh").write_text(
        'printf "[%s]" "$@" "$COPY" > "$DRAFTLINE_SCRATCH/out"'
    )
    text = recipe(NASTY, script="mine.sh", args=args, environment={"COPY": V})
    launcher.local(launcher.recipe(text))
    assert (launcher.run_folder() / "scratch/out").read_text() == f"[--name][{NASTY}][{NASTY}]"
    assert not list(launcher.folder.rglob("ran"))


def test_a_lone_reference_keeps_its_type_and_variables_refer_to_each_other(tmp_path, monkeypatch):
    monkeypatch.setenv("SIZE", "77")
    text = EAGLE3 + "    max_tokens: <<global_vars.n>>\n    n: 1<<env.SIZE>>\n"
    text += "    chat_template_kwargs: <<global_vars.k>>\n    k: {think: false}\n"
    argv = task(dry_run(tmp_path, text), 0)["argv"]
    assert value_after(argv, "--max-tokens") == "177"
    assert json.loads(value_after(argv, "--chat-template-kwargs")) == {"think": False}


def test_a_secret_of_the_environment_stays_a_reference(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "very-secret")
    said = dry_run(tmp_path, EAGLE3 + "  environment: {HF_TOKEN: <<env.HF_TOKEN>>}\n")
    assert said["findings"] == []
    assert task(said, 0)["env"]["HF_TOKEN"] == "<<env.HF_TOKEN>>"
    assert "very-secret" not in json.dumps(said)


@pytest.mark.parametrize(
    "written",
    [
        "<<global_vars.v>",
        "<global_vars.v>>",
        "<<v>>",
        "<<vars.v>>",
        "${global_vars.v}",
        f"<< {V[2:]}",
    ],
)
def test_a_malformed_variable_is_shown_in_its_right_form(tmp_path, written):
    finding = only_error(dry_run(tmp_path, recipe("x", inline=f"echo {written}")))
    assert (finding["code"], finding["fix"]) == ("malformed-variable", f"write {V}")
