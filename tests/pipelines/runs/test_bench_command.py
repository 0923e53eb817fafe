"""`bench MODEL DRAFT...` is a run like any other, with no recipe."""

import json
import shlex
from pathlib import Path

import pytest
import yaml

from tests.support.commands import ROOT

pytestmark = pytest.mark.xdist_group("trained")

SMALL = ["num_requests=4", "max_tokens=24", "search=false"]


@pytest.mark.slow
@pytest.mark.usefixtures("warm")
def test_it_ranks_drafts_of_three_algorithms_and_offers_the_fastest(trained, launcher):
    drafts = [str(trained.draft(name)) for name in ("eagle3", "dspark", "dflash2")]
    words = ["bench", trained.model, *drafts, f"data={trained.prompts}", *SMALL]
    run = Path(launcher.json(*words, "--executor", "local")["run"])
    results = json.loads((run / "scratch/bench/results.json").read_text())
    measured = results["drafts"]
    assert [each["algorithm"] for each in measured.values()] == ["eagle3", "dspark", "dflash2"]
    methods = results["methods"]
    assert methods.keys() == {"none", "ngram", *measured}
    assert {each["identical_to_target"] for each in methods.values()} == {1}
    assert min(methods[name]["acceptance_length"] for name in measured) > 1.05

    said = launcher.text("status")
    fastest = max(
        measured, key=lambda m: (methods[m]["speedup"] or 0, methods[m]["acceptance_length"])
    )
    serve = shlex.split(next(line for line in said.splitlines() if "vllm serve" in line))
    config = json.loads(serve[-1])
    assert config["model"] == measured[fastest]["name"]
    assert config["method"] == measured[fastest]["algorithm"].removesuffix("2")
    report = (run / "report.html").read_text()
    assert all(draft in said and draft in report for draft in drafts)
    compared = launcher.json("compare", run)
    assert compared["acceptance_length"] == methods[fastest]["acceptance_length"]


def test_on_a_cluster_it_plans_one_job_on_vllm_that_fits_the_model(launcher, tiny_model):
    words = ["bench", tiny_model, "org/one", "/cluster/two: [x]", "draft_length=3,7"]
    launcher.text(*words, "--executor", "slurm", "--to-yaml", "merged.yaml")
    variables = yaml.safe_load((launcher.folder / "merged.yaml").read_text())["pipeline"][
        "global_vars"
    ]
    assert (variables["draft"], variables["draft_2"]) == ("org/one", "/cluster/two: [x]")
    assert (variables["engine"], variables["tensor_parallel"]) == ("vllm", 1)
    assert variables["container"].startswith("vllm/")
    said = launcher.text("--yaml", "merged.yaml", "--dryrun", "--verbose")
    assert "quick_check.sh" in said
    assert "3,7" in said


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "1 to 8 drafts"),
        ([f"org/{n}" for n in range(9)], "1 to 8 drafts"),
        (["org/one", "org/one"], "named twice"),
        (["/nowhere"], "neither a folder nor a Hub id"),
        ([ROOT / "docs"], "holds no draft"),
        (["org/one", "num_request=4"], "did you mean num_requests?"),
        (["org/one", "data=missing.jsonl"], "missing.jsonl does not exist"),
    ],
)
def test_a_mistake_is_named_and_starts_no_run(launcher, tiny_model, words, said):
    assert said in launcher.text("bench", tiny_model, *words, "--executor", "local", expect=2)
    assert not (launcher.folder / "runs").exists()
