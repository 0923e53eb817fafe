"""TRIAGE.md and its record. tests/pipelines/checks/test_reference.py holds that it is current."""

import json
import re

import pytest
from markdown_it import MarkdownIt

from common.failures.catalogue import modes
from pipelines.findings import CommandError
from pipelines.triage.outcomes import Outcomes, StageOutcome, read_outcomes
from pipelines.triage.page import render_page
from tests.support.commands import ROOT
from tests.support.recipes import EAGLE3


def outcome(level, cause=None, date="2026-01-01", model="acme/model", **facts):
    named = {"model": model, "algorithm": "eagle3", "stage": "bench", "run": "1"}
    return StageOutcome(level=level, cause=cause, date=date, **named, **facts)


def row(folder, *outcomes):
    page = render_page(folder, Outcomes().with_added(list(outcomes)))
    return next(line for line in page.splitlines() if "| eagle3 |" in line).split(" | ")[2:]


def test_a_cell_shows_its_best_evidence(tmp_path):
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/m.yaml").write_text(EAGLE3)
    rehearsed, failed = outcome("rehearsal"), outcome("run", "cuda-oom", "2026-02-01")
    ran = outcome("run", engine="vLLM", hardware="H100", acceptance_length=2.5)
    assert row(tmp_path) == ["checked"] * 3 + ["checked |"]
    assert row(tmp_path, rehearsed)[3] == "rehearsed |"
    assert row(tmp_path, failed, rehearsed)[3] == "**failed**: [cuda-oom](#cuda-oom) |"
    assert row(tmp_path, ran, failed)[3] == "**run** (vLLM, H100), acceptance length 2.50 |"
    assert "- **Has hit:** acme/model" in render_page(tmp_path, Outcomes(ours=[ran, failed]))
    (tmp_path / "examples/m.yaml").write_text(EAGLE3 + "    epochs: many\n")
    assert row(tmp_path) == ["-"] * 3 + ["- |"]


def test_a_models_name_stays_text(tmp_path):
    name = "a|b <img src=x> *c* _d_ [e](f) `g` \\ &amp;\n# h"
    page = render_page(tmp_path, Outcomes(ours=[outcome("run", "cuda-oom", model=name)]))
    tokens = MarkdownIt().enable("table").parse(page)
    texts = [child.content for token in tokens for child in token.children or ()]
    assert [text.strip() for text in texts].count(name) == 2, "in the matrix and under its mode"


def test_every_mode_has_an_entry_and_a_place_in_a_chart_and_every_link_leads_somewhere():
    page = (ROOT / "TRIAGE.md").read_text("utf-8")
    anchors = {title.lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", page)}
    charts = "".join(re.findall(r"(?s)```mermaid(.*?)```", page))
    assert set(modes()) <= anchors & set(re.findall(r"[\w-]+", charts))
    for target in re.findall(r"\]\((?!http)([^)]*)\)", page):
        assert target[1:] in anchors or (ROOT / target).exists()
    recorded = read_outcomes(ROOT / "docs/outcomes.json")
    assert {entry.cause for entry in recorded.ours + recorded.reported} <= {None, *modes()}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2}', "format version 2"),
        ('{"version": 1,\n<<<<<<< HEAD', "outcomes.json:2"),
        ('{"version": 1, "ours": [{"model": "m", "stage": "fit"}]}', "ours.0.stage"),
    ],
)
def test_a_record_that_is_not_understood_is_refused(tmp_path, text, message):
    (tmp_path / "outcomes.json").write_text(text)
    with pytest.raises(CommandError, match=message):
        read_outcomes(tmp_path / "outcomes.json")


def test_recording_a_failure_fills_one_cell_once_and_tells_no_path(launcher):
    recipe = EAGLE3.replace("acme/model", f"{launcher.folder}/owl")
    launcher.local(launcher.recipe(recipe), "pipeline.task_3.skip=true", "--force", expect=1)
    for _ in range(2):
        launcher.text("triage", "--record", "--into", "team")
    stored = (launcher.folder / "team/docs/outcomes.json").read_text()
    [entry] = json.loads(stored)["ours"]
    assert (entry["model"], entry["stage"], entry["cause"]) == ("owl", "query", "model-not-found")
    assert str(launcher.folder) not in stored
    cells = "| owl | eagle3 | **failed**: [model-not-found](#model-not-found) (transformers) | - |"
    assert cells in (launcher.folder / "team/TRIAGE.md").read_text()
