"""No edit of a recipe ends in a traceback, as text or as JSON."""

import io
import os

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from common.engines.table import ENGINES
from common.options.declaration import options_of
from common.steps.table import SCRIPTS
from pipelines.bundled import CODE_ROOT
from pipelines.checks.review import destination_of, obstacles, review_file
from pipelines.cli.output import Output
from pipelines.cli.render.review import review_json, show_review
from pipelines.recipe.schema import ModelFacts, Pipeline, Task, Top
from slurm_factory.settings import SlurmConfig
from tests.support.recipes import EAGLE3, LISTS, checkpoint, profile

EXAMPLES = int(os.environ.get("DRAFTLINE_TEST_EDITS", "150"))
DEEPSEEK = (CODE_ROOT / "examples/deepseek-ai/DeepSeek-V3.2.yaml").read_text()
RECIPES = st.sampled_from([EAGLE3, LISTS, DEEPSEEK, LISTS + "  task_4: {inline: echo $((1))}\n"])
WORDS = st.sampled_from(
    [
        *("", " ", "0", "-1", "3", "9" * 30, "9" * 400, "1e99", "1e308", "nan", ".inf", "true"),
        *("null", "~", "~nobody/x", "/", ".", "..", "a/b", "a/" + "x" * 5000, "/" + "x" * 300),
        *("--", "--tp", "-", "=", "a=b", "'", '"', "\\", "\n", "\t", "é\u2028", "\ud800", "%", ":"),
        *("[]", "{}", "[[a]]", "[{a: b}]", "{a: {b: [c]}}", "{0: null}", "*a", "&a", "!x", "#"),
        *("<<global_vars.data>>", "<<global_vars.x", "<<env.HF_TOKEN>>", "<<env.PATH>>", "<<"),
        *("/scratchspace", "/scratchspace/export", "/hf-local", "dflash", "1,2", "0-3", "vllm"),
        *SCRIPTS,
    ]
)
_MODELS = [*(s.options for s in SCRIPTS.values()), *(e.options for e in ENGINES.values())]
_OPTIONS = sorted({option.name for model in _MODELS for option in options_of(model)})
_TEMPLATE = yaml.safe_load((CODE_ROOT / "pipelines/templates/eagle3.yaml").read_text())
_TASKS = st.sampled_from([f"pipeline.task_{number}." for number in range(5)])


def _under(prefix, names):
    return st.tuples(prefix, st.sampled_from(list(names))).map("".join)


KEYS = st.one_of(
    _under(st.just(""), [*Top.model_fields, "model.weights.gb", "model.weights.format"]),
    _under(st.just("model."), ModelFacts.model_fields),
    _under(st.just("pipeline."), Pipeline.model_fields),
    _under(st.just("pipeline.global_vars."), [*_TEMPLATE["pipeline"]["global_vars"], "target"]),
    _under(_TASKS, [*Task.model_fields, "args.0", "args.9", "environment.HF_MODEL_CKPT"]),
    _under(_TASKS, [f"slurm_config.{key}" for key in SlurmConfig.model_fields]),
    _under(_TASKS, [f"args.{name}" for name in _OPTIONS]),
    _under(_TASKS, [f"engine_args.{name}" for name in _OPTIONS]),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edits")
    checkpoint(folder / "mirror/acme/owl-7b")
    profile(folder, gpu_type="h100", hf_local=str(folder / "mirror"), job_dir=str(folder))
    return folder


def survives(folder, text, overrides, executor):
    (folder / "r.yaml").write_bytes(text.encode(errors="surrogatepass"))
    file, site = str(folder / "r.yaml"), str(folder / "cluster.yaml")
    review = review_file(file, overrides, site, lambda recipe: destination_of(recipe, executor))
    output = Output(as_json=False)
    output.stream = io.StringIO()
    show_review(review, output, chain=True)
    review_json(review)
    assert review.plan or not review.ok
    for finding in review.findings + (obstacles(review.plan) if review.plan else []):
        assert not finding.at.built_in
        assert finding.at.line >= 1
        assert finding.fix


@st.composite
def edited(draw):
    lines = draw(RECIPES).splitlines()
    for _ in range(draw(st.integers(1, 3))):
        at, word = draw(st.integers(0, len(lines) - 1)), draw(WORDS)
        line = lines[at]
        cut = draw(st.integers(0, len(line)))
        lines[at : at + 1] = draw(
            st.sampled_from(
                [
                    [""],
                    [line, line],
                    [line[2:]],
                    ["  " + line],
                    [line[:cut] + line[cut + 1 :]],
                    [line[:cut] + word + line[cut:]],
                    [f"{line.rpartition(' ')[0]} {word}"],
                    [f"{line.partition(':')[0]}: {word}"],
                ]
            )
        )
    return "\n".join(lines)


@settings(max_examples=EXAMPLES)
@given(edited(), st.sampled_from(["slurm", "local"]))
def test_no_edit_of_the_text_ends_in_a_traceback(folder, text, executor):
    survives(folder, text, [], executor)


@settings(max_examples=EXAMPLES)
@given(RECIPES, st.dictionaries(KEYS, WORDS, min_size=1, max_size=4), st.booleans())
@example(LISTS, {"pipeline.task_0.args.tp": "9" * 400}, False)
@example(LISTS, {"pipeline.task_0.args.data": "a/" + "x" * 5000}, False)
def test_no_value_of_any_key_ends_in_a_traceback(folder, text, values, local):
    overrides = [f"{key}={value}" for key, value in values.items()]
    survives(folder, text, overrides, "local" if local else "slurm")
