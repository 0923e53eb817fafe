"""Files as people save them, files that must be refused, and writing a recipe back."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.findings import Place
from pipelines.recipe.nodes import to_yaml
from pipelines.recipe.reader import parse_yaml
from tests.support.recipes import EAGLE3, LISTS, dry_run, only_error, task


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_encoding_and_line_ends_change_neither_plan_nor_lines(tmp_path, encoding, end):
    text = "# café\n" + LISTS.replace("--max-seq-len", "--max-len")
    assert dry_run(tmp_path, text.replace("\n", end).encode(encoding)) == dry_run(tmp_path, text)


def test_scalars_mean_what_their_author_meant(tmp_path):
    text = EAGLE3 + "    time: 4:00:00\n  environment: {A: 1.10, B: no, C: 010, D: 1e-4}\n"
    first = task(dry_run(tmp_path, text), 0)
    assert "--time=4:00:00" in first["sbatch"]
    assert [first["env"][name] for name in "ABCD"] == ["1.10", "no", "010", "1e-4"]


def test_anchors_and_merge_keys_work(tmp_path):
    text = "pipeline:\n  task_0: &t {inline: a, slurm_config: {nodes: 3}}\n  task_1: {<<: *t}\n"
    assert "--nodes=3" in task(dry_run(tmp_path, text), 1)["sbatch"]


def _tower(line):
    levels = "".join(f"    {line.format(n=n + 1, m=n)}\n" for n in range(30))
    return f"pipeline:\n  global_vars:\n    v0: &v0 ha\n{levels}  note: <<global_vars.v30>>\n"


REFUSED = {
    "alias bomb": (_tower("v{n}: &v{n} [*v{m}, *v{m}, *v{m}]"), "too-large"),
    "variable bomb": (_tower("v{n}: <<global_vars.v{m}>><<global_vars.v{m}>>"), "too-large"),
    "list bomb": (_tower("v{n}: [<<global_vars.v{m}>>, <<global_vars.v{m}>>]"), "too-large"),
    "deep": ("a: " + "[" * 200 + "]" * 200, "too-large"),
    "long": ("#" * 2**20 + "\n" + EAGLE3, "too-large"),
    "alias cycle": ("pipeline: &p {task_0: *p}", "syntax"),
    "variable cycle": (EAGLE3 + "    epochs: <<global_vars.epochs>>\n", "cycle"),
    "extends cycle": ("extends: recipe.yaml", "cycle"),
    "no parent": ("extends: eagle", "missing-file"),
    "merge of text": ("<<: a", "syntax"),
    "python tag": ("a: !!python/object/apply:os.getcwd []", "syntax"),
    "two documents": (EAGLE3 + "---\n" + EAGLE3, "syntax"),
    "tab": ("pipeline:\n\ttask_0: {}", "syntax"),
    "latin-1": ("job_name: caf\xe9".encode("latin-1"), "syntax"),
    "empty": ("", "wrong-type"),
    "list": ("- a", "wrong-type"),
    "no task": ("pipeline: {}", "missing-key"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_a_recipe_is_refused_with_one_finding(tmp_path, name):
    text, code = REFUSED[name]
    assert only_error(dry_run(tmp_path, text))["code"] == code


def test_a_wrong_recipe_exits_2_without_a_traceback_and_writes_nothing(launcher):
    recipe = launcher.recipe(REFUSED["alias bomb"][0])
    assert "error[too-large]" in launcher.text("--yaml", recipe, "--executor", "local", expect=2)
    assert [path.name for path in launcher.folder.iterdir()] == [recipe]


_TEXT = st.text("ab1.:#-'\" \n\té~<{,", max_size=6) | st.sampled_from(["no", "null", "1.10", "<<"])
_TREES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | _TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXT, inner, max_size=3),
    max_leaves=8,
)


@given(_TREES)
def test_what_is_written_reads_back_the_same(tree):
    node = parse_yaml(json.dumps({"a": tree}), Place("one"), [])
    again = parse_yaml(to_yaml(node), Place("two"), [])
    assert json.dumps(again.plain()) == json.dumps({"a": tree})
    assert again.plain(as_text=True) == node.plain(as_text=True)


@pytest.mark.parametrize("text", [EAGLE3, LISTS], ids=["mapping", "list"])
def test_a_merged_recipe_gives_the_same_plan(launcher, text):
    changes = [
        "pipeline.task_2.args.training.lr=1.10",
        "pipeline.task_1.args.max-seq-len=null",
        "pipeline.task_1.environment.A=no",
        "pipeline.task_3.slurm_config.gpus_per_node=null",
        "job_name=same",
    ]
    launcher.text("--yaml", launcher.recipe(text), *changes, "--to-yaml", "merged.yaml")
    direct = launcher.json("--yaml", "recipe.yaml", *changes, "--dryrun")
    assert launcher.json("--yaml", "merged.yaml", "--dryrun")["tasks"] == direct["tasks"]
