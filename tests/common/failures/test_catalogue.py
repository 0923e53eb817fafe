"""The catalogue is whole, and agrees with the code and with real failures."""

import ast
import json
import re

import pytest

from common.failures.catalogue import STAGES, mode_of_code, modes, modes_and_variants
from pipelines.checks.codes import READING, SILENCEABLE
from pipelines.triage.fixes.table import FIXES
from tests.support.commands import ROOT
from tests.support.logs import buried, verdict_of


def raised_codes():
    """The first argument of every error that carries a code, and the codes that are spelt out."""
    for path in ROOT.glob("common/**/*.py"):
        text = path.read_text("utf-8")
        yield from re.findall(r"\berror\[([a-z-]+)\]: ", text)
        for node in ast.walk(ast.parse(text)):
            is_call = isinstance(node, ast.Call) and node.args
            if is_call and ast.unparse(node.func).endswith(("Error", "__init__")):
                yield from re.findall(r"^'([a-z]+(?:-[a-z]+)+)'$", ast.unparse(node.args[0]))
    for path in ROOT.glob("slurm_factory/on_node/*.*"):
        yield from re.findall(r"(?:  problem |\| problem |\berror\[)([a-z-]+)", path.read_text())


def test_every_error_of_a_step_has_a_mode():
    codes = set(raised_codes())
    assert {"disk-full", "stalled", "missing-mount", "acceptance-too-low"} <= codes
    unknown = sorted(code for code in codes if not mode_of_code(code))
    assert not unknown, "add each to the `codes` of a mode in common/failures/catalogue.toml"


@pytest.mark.parametrize("mode", modes_and_variants(), ids=lambda mode: f"{mode.id} {mode.variant}")
def test_a_mode_is_found_by_its_example_and_names_only_what_exists(mode):
    assert verdict_of(mode.example).mode == mode
    assert set(mode.checks) <= {*READING, *SILENCEABLE}
    assert set(mode.stages) <= set(STAGES)
    assert set(mode.yields_to) <= set(modes())
    assert mode.proposal in ("", *FIXES)
    for pattern in (p for value in vars(mode).values() if type(value) is tuple for p in value):
        assert not re.search(r"(?<!\\)[A-Z]", pattern.pattern), "lines are matched in lower case"
        assert not pattern.search("")


def cases(shared, name):
    return [json.loads(line) for line in (shared / "failures" / name).read_text().splitlines()]


@pytest.mark.shared
def test_real_failures_get_their_cause_alone_and_among_thousands_of_healthy_lines(shared):
    for case in cases(shared, "logs.jsonl"):
        for log in (case["log"], buried(case["log"])):
            verdict = verdict_of(log)
            assert verdict.cause == case["cause"], case["source"]
            first = verdict.clues[0].line
            assert first.text in case["log"]
            assert first.text == log.split("\n")[first.number - 1].strip()
        assert (verdict.mode.retry != "never") == case["retry_helps"]
        assert case["stage"] in (verdict.mode.stages or [*STAGES, "any"])


@pytest.mark.shared
def test_real_failures_on_gpus_get_their_cause(shared):
    for case in cases(shared, "more-logs.jsonl"):
        for log in (case["log"], buried(case["log"])):
            assert verdict_of(log).cause == case["cause"], case["source"]
