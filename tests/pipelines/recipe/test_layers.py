"""Extends, overrides, merging, and the places that findings point to."""

import pytest

from tests.support.recipes import EAGLE3, LISTS, dry_run, only_error, profile, task, value_after


def place(finding):
    return finding["file"].rpartition("/")[2], finding["line"]


def test_a_fault_is_reported_in_the_file_that_holds_it(tmp_path):
    (tmp_path / "base.yaml").write_text(EAGLE3 + "    epochs: many\n")
    child = "extends: base.yaml\npipeline:\n  global_vars:\n    max_tokens: 64\n"
    assert place(only_error(dry_run(tmp_path, child))) == ("base.yaml", 7)
    assert place(only_error(dry_run(tmp_path, child + "    epochs: -1\n"))) == ("recipe.yaml", 5)
    said = dry_run(tmp_path, child, "job_name=x", "pipeline.global_vars.epochs=0")
    assert place(only_error(said)) == ("command line", 2)


def test_a_variables_name_is_short_for_its_path(tmp_path):
    short, full = (
        dry_run(tmp_path, EAGLE3, f"{at}epochs=2") for at in ("", "pipeline.global_vars.")
    )
    assert short == full != dry_run(tmp_path, EAGLE3)
    assert "did you mean epochs?" in only_error(dry_run(tmp_path, EAGLE3, "epoch=2"))["fix"]


@pytest.mark.parametrize("line", ["engine: vlm", "nodes: 0", "array: 3-1", "tensor_parallel: 2"])
def test_a_variable_that_the_template_uses_is_blamed_at_its_own_line(tmp_path, line):
    said = dry_run(
        tmp_path, f"extends: eagle3\npipeline:\n global_vars:\n  hf_model: a/b\n  {line}"
    )
    assert {place(finding) for finding in said["findings"]} == {("recipe.yaml", 5)}


@pytest.mark.parametrize(
    ("entry", "line"),
    [("slurm_config: {node", 8), ("slurm_config: {nodes", 7), ("args: {tq", 8), ("args: {tp", 7)],
)
def test_a_wrong_key_is_blamed_on_its_line_and_a_wrong_value_on_its_variable(tmp_path, entry, line):
    text = f"{EAGLE3}    n: many\n  task_1: {{{entry}: <<global_vars.n>>}}}}\n"
    assert place(only_error(dry_run(tmp_path, text))) == ("recipe.yaml", line)


def test_a_missing_variable_of_the_template_is_one_finding(tmp_path):
    finding = only_error(dry_run(tmp_path, "extends: eagle3\n"))
    assert "hf_model" in finding["message"]
    assert place(finding) == ("recipe.yaml", 1)


def test_each_layer_wins_over_the_one_below(tmp_path, monkeypatch):
    def partition(text, *overrides):
        sbatch = task(dry_run(tmp_path, text, *overrides, cluster=site), 0)["sbatch"]
        return sbatch.partition("--partition=")[2].split()[0]

    site, own = profile(tmp_path, partition="site"), EAGLE3 + "  slurm_config: {partition: own}\n"
    assert partition(EAGLE3) == "site"
    monkeypatch.setenv("SLURM_PARTITION", "variable")
    assert partition(EAGLE3) == "variable"
    assert partition(own) == "own"
    assert partition(own, "pipeline.slurm_config.partition=null") == "variable"
    assert partition(EAGLE3 + "  slurm_config:\n    partition:\n") == "variable"
    assert partition(own, "pipeline.slurm_config.partition=typed") == "typed"


def test_mappings_merge_lists_replace_and_null_removes(tmp_path):
    (tmp_path / "base.yaml").write_text(LISTS)
    child = """\
extends: base.yaml
pipeline:
  slurm_config: {time: 30}
  task_0: {args: [--, --data a/b, --save /scratchspace/chats]}
  task_2: {slurm_config: {gpus_per_node: null}}
  task_3: null
"""
    said = dry_run(tmp_path, child)
    assert [each["name"] for each in said["tasks"]] == ["task_0", "task_1", "task_2"]
    assert task(said, 0)["argv"] == ["--", "--data", "a/b", "--save", "/scratchspace/chats"]
    assert "--gpus-per-node=4" in task(said, 0)["sbatch"]
    assert "--time=30" in task(said, 0)["sbatch"]
    assert "gpus" not in task(said, 2)["sbatch"]


@pytest.mark.parametrize("text", [EAGLE3, LISTS], ids=["mapping", "list"])
def test_an_override_changes_one_option_in_either_form_and_any_spelling(tmp_path, text):
    before = dry_run(tmp_path, text)
    after = dry_run(
        tmp_path,
        text,
        "pipeline.task_2.args.training.learning_rate=3e-4",
        "pipeline.task_1.args.max_seq_len=null",
        "pipeline.task_0.args.tp=1",
        "pipeline.task_3.environment.A=b c",
    )
    assert after["ok"]
    kept = set(task(before, 2)["argv"]) - {"training.lr=2e-4"}
    assert set(task(after, 2)["argv"]) == kept | {"training.learning_rate=3e-4"}
    assert "--max-seq-len" not in task(after, 1)["argv"]
    query = task(after, 0)["argv"]
    assert value_after(query[: query.index("--")], "--tp") == "1"
    assert "--tensor-parallel-size" not in query
    assert task(after, 3)["env"] == task(before, 3)["env"] | {"A": "b c"}


def test_engine_args_reach_the_three_engines_and_a_task_can_change_them(tmp_path):
    text = LISTS + "    engine_args: {max-num-seqs: 2, enforce-eager: null}\n"
    text += "  engine_args: {max-num-seqs: 8, enforce-eager: true}\n"
    argvs = [each["argv"] for each in dry_run(tmp_path, text)["tasks"]]
    assert [value_after(argvs[n], "--max-num-seqs") for n in (0, 1, 3)] == ["8", "8", "2"]
    assert ["--enforce-eager" in argv for argv in argvs] == [True, True, False, False]


def test_one_variable_gives_all_four_tasks_remote_code(tmp_path):
    for each in dry_run(tmp_path, EAGLE3 + "    trust_remote_code: true\n")["tasks"]:
        assert {"--trust-remote-code", "model.trust_remote_code=true"} & set(each["argv"])


def test_null_under_a_task_removes_what_the_pipeline_gives(tmp_path):
    said = dry_run(tmp_path, LISTS, "pipeline.task_2.slurm_config.container=null")
    contained = ["--container-image" in each["job_script"] for each in said["tasks"]]
    assert (contained, said["findings"]) == ([True, True, False, True], [])


def test_tasks_run_in_numeric_order(tmp_path):
    said = dry_run(tmp_path, "pipeline: {task_10: {inline: b}, task_9: {inline: a}}")
    assert [(t["name"], t["dependency"]) for t in said["tasks"]] == [
        ("task_9", None),
        ("task_10", "afterok:task_9"),
    ]
