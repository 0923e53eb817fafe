"""Findings on the command line: strict, force, silence, annotations, and what a launch refuses."""

import json
import subprocess
import sys

import pytest

from pipelines.checks.review import destination_of, obstacles, review_file
from tests.support.commands import ROOT
from tests.support.recipes import EAGLE3, LISTS, codes, dry_run, not_checked, only_error

TOKEN = "hf_" + "a1B2" * 9
WARNED = "pipeline:\n  global_vars: {spare: 1}\n  task_0: {inline: 'true'}\n"


def test_strict_fails_a_warning_in_a_dry_run_and_at_launch(launcher):
    recipe = launcher.recipe(WARNED)
    assert launcher.json("--yaml", recipe, "--dryrun")["ok"]
    assert not launcher.json("--yaml", recipe, "--dryrun", "--strict", expect=2)["ok"]
    assert not launcher.local(recipe, "--strict", expect=2)["ok"]
    assert [path.name for path in launcher.folder.iterdir()] == [recipe]


def test_force_launches_in_spite_of_an_error(launcher):
    recipe = launcher.recipe(WARNED + "  nte: a\n")
    launcher.local(recipe, expect=2)
    assert launcher.local(recipe, "--force")["state"] == "succeeded"


def test_a_recipe_can_silence_a_code_but_not_a_misreading(tmp_path):
    said = dry_run(tmp_path, WARNED + "silence: [unused-variable]")
    assert (said["findings"], said["silenced"]) == ([], ["unused-variable"])
    assert "unused-variable" in only_error(dry_run(tmp_path, WARNED, "silence=unused-var"))["fix"]
    said = dry_run(tmp_path, WARNED, "silence=unknown-key", "nte=a")
    assert {("error", "bad-value"), ("error", "unknown-key")} <= set(codes(said))


def test_github_gets_annotations_and_json_stays_json(launcher):
    launcher.environment |= {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(launcher.folder)}
    recipe = launcher.recipe(WARNED, "a,b.yaml")
    said = launcher.text("--yaml", recipe, "--dryrun")
    assert "\n::warning file=a%2Cb.yaml,line=2,title=unused-variable::nothing uses" in said
    assert "spare%0Afix: " in said
    assert launcher.json("--yaml", recipe, "--dryrun")["ok"]


@pytest.mark.parametrize(
    ("tail", "flag"), [("}", "-v"), ("}", "--json"), (",", "-v")], ids=["text", "json", "broken"]
)
def test_a_secret_that_is_written_out_is_never_shown(launcher, tail, flag):
    recipe = launcher.recipe(f"{EAGLE3}  environment: {{HF_TOKEN: {TOKEN}{tail}")
    said = launcher.text("--yaml", recipe, "--dryrun", flag, expect=2)
    assert "HF_TOKEN" in said
    assert TOKEN not in said


def test_a_launch_refuses_an_engine_that_cannot_run_even_by_force(launcher):
    recipe = launcher.recipe(LISTS.replace("VLLM", "TRTLLM").replace("container:", "# container:"))
    assert "cannot be launched" in launcher.text("--yaml", recipe, "--dryrun", "--strict")
    said = launcher.json("--yaml", recipe, "--executor", "slurm", "--yes", "--force", expect=2)
    assert [(f["code"], f["line"]) for f in said["findings"]] == [("not-supported", 31)]
    assert not (launcher.folder / "runs").exists()


@pytest.mark.parametrize(
    "override",
    [
        "task_2.args.eagle.eagle_architecture_config.num_hidden_layers=2",
        "task_3.args.engine=TRTLLM",
    ],
)
def test_an_option_that_cannot_run_yet_loads_and_is_refused_at_launch(tmp_path, override):
    def refused(*overrides):
        file = str(tmp_path / "recipe.yaml")
        plan = review_file(file, overrides, None, lambda r: destination_of(r, "slurm")).plan
        return [(finding.code, finding.at.file) for finding in obstacles(plan)]

    said = dry_run(tmp_path, EAGLE3, f"pipeline.{override}")
    assert set(codes(said)) <= {("error", "algorithm-mismatch")}
    assert "a launch is refused" in not_checked(said)
    assert refused(f"pipeline.{override}") == [("not-supported", "command line")]
    assert refused() == []


def test_a_local_launch_needs_its_engine_on_this_machine(tmp_path, stand_ins):
    (tmp_path / "recipe.yaml").write_text(EAGLE3)

    def refused(engine):
        file, words = str(tmp_path / "recipe.yaml"), [f"pipeline.global_vars.engine={engine}"]
        plan = review_file(file, words, None, lambda r: destination_of(r, "local")).plan
        return [finding.message for finding in obstacles(plan)]

    assert refused("vllm") == []
    (stand_ins.programs / "vllm").unlink()
    assert refused("vllm")[0] == "task_0 needs vLLM, which this machine lacks"
    assert refused("hf") == []


def test_the_examples_pass_strictly_with_no_environment_socket_write_or_torch(tmp_path):
    watched = f"""
import os, runpy, sys
def watch(event, details):
    writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR) or event == "os.mkdir"
    heavy = event == "import" and details[0] in ("torch", "transformers", "numpy")
    if writes or heavy or event in ("socket.connect", "socket.getaddrinfo", "subprocess.Popen"):
        os._exit(9)
sys.addaudithook(watch)
sys.path.insert(0, {str(ROOT)!r})
runpy.run_path({str(ROOT / "launch.py")!r}, run_name="__main__")
"""
    words = ["--yaml", "examples", "--dryrun", "--strict", "--json"]
    said = subprocess.check_output([sys.executable, "-Bc", watched, *words], cwd=tmp_path, env={})
    reviews = [json.loads(line) for line in said.splitlines()]
    assert len(reviews) == len(list(ROOT.glob("examples/*/*.yaml")))
    assert [review["findings"] for review in reviews] == [[]] * len(reviews)
