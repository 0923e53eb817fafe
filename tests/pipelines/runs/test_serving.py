"""A run measures what its recipe says, and the command that it prints serves what was measured."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import Launcher
from tests.support.tiny import TEMPLATE, tiny_recipe
from tests.support.vllm import ON_A_CPU

pytestmark = pytest.mark.xdist_group("serving")

REVISION = "ab" * 20
PARSE = """
import json, sys
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
given = vars(make_arg_parser(FlexibleArgumentParser()).parse_args(sys.argv[1:]))
print(json.dumps(given, default=str))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model, warm_environment):
    launcher = Launcher(tmp_path_factory.mktemp("serving"))
    launcher.environment |= warm_environment
    (launcher.folder / "own.jinja").write_text(TEMPLATE)
    said = launcher.local(
        tiny_recipe(launcher.folder, tiny_model, 12),
        "pipeline.global_vars={temperature: 0.7, max_tokens: 10, chat_template: own.jinja}",
        "pipeline.global_vars.chat_template_kwargs={enable_thinking: false}",
        "pipeline.task_0.args.top-p=0.9",
        "pipeline.task_2.args.training.max_steps=2",
        "pipeline.task_3.args.output-length=null",
    )
    return launcher, Path(said["run"])


def serve_words(launcher, *run):
    lines = launcher.text("status", *run).splitlines()
    return shlex.split(next(line for line in lines if "vllm serve" in line))


@pytest.fixture
def of_a_hub_model(run, tmp_path):
    """The same run, as if its target were a Hub id whose commit it keeps to."""
    subprocess.run(["cp", "-r", run[1], tmp_path / "run"], check=True)
    record = json.loads((tmp_path / "run/run.json").read_text())
    for task in record["tasks"]:
        task["models"] = ["org/model"]
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    (tmp_path / "run/scratch/revisions").mkdir(exist_ok=True)
    (tmp_path / "run/scratch/revisions/org--model").write_text(REVISION)
    return tmp_path / "run"


def test_the_recipes_sampling_and_lengths_reach_the_benchmark(run):
    settings = json.loads((run[1] / "scratch/bench/manifest.json").read_text())["settings"]
    names = ("temperature", "top_p", "output_length", "max_seq_len")
    assert [settings[name] for name in names] == [0.7, 0.9, 10, 128]


def test_the_serve_command_has_the_template_its_arguments_and_the_revision(run, of_a_hub_model):
    words = serve_words(run[0], of_a_hub_model)
    flags = dict(zip(words[3::2], words[4::2], strict=True))
    assert (words[2], flags.get("--revision")) == ("org/model", REVISION)
    assert flags["--chat-template"] == str(run[0].folder / "own.jinja")
    assert json.loads(flags["--default-chat-template-kwargs"]) == {"enable_thinking": False}
    assert "where its speed has not been measured" in run[0].text("status")


@pytest.mark.vllm
def test_vllm_reads_the_serve_command_as_it_is_meant(run, of_a_hub_model, vllm):
    command = [vllm / "python", "-c", PARSE, *serve_words(run[0], of_a_hub_model)[2:]]
    said = subprocess.run(
        command, env=os.environ | ON_A_CPU, capture_output=True, text=True, check=True
    )
    given = json.loads(said.stdout.splitlines()[-1])
    assert (given["model_tag"], given["revision"]) == ("org/model", REVISION)
    assert given["default_chat_template_kwargs"] == {"enable_thinking": False}
    assert given["override_generation_config"] == {"temperature": 0.7, "top_p": 0.9}
    assert given["speculative_config"]["method"] == "eagle3"


def test_a_run_with_results_of_version_1_still_opens(run, of_a_hub_model):
    folder = of_a_hub_model / "scratch/bench"
    results = json.loads((folder / "results.json").read_text())
    for name in (
        "verdict",
        "revision",
        "top_p",
        "top_k",
        "prompts_are_unseen",
        "gates",
        "failure",
        "tree",
    ):
        del results[name]
    for point in (results, *results["sweep"]):
        for name, figures in point["methods"].items():
            for key in (
                "identical_or_near_tie",
                "speedup_withheld",
                "rounds_left_out",
                "cost_in_plain_steps",
            ):
                del figures[key]
            figures |= {"speedup": 0.57 if name == "draft" else 9, "speedup_ci95": None}
    (folder / "results.json").write_text(json.dumps(results | {"version": 1}))
    text = run[0].text("status", of_a_hub_model)
    assert "On transformers, the draft's speed-up is 0.57×, slower." in text
    assert "9.00×" not in text
    assert "never seen" not in (of_a_hub_model / "report.html").read_text()
    assert run[0].json("compare", of_a_hub_model)["speedup"] == 0.57
