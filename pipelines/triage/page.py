"""TRIAGE.md, from the catalogue, the recipes under `examples/` and the recorded outcomes."""

import re
import textwrap
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, StrictUndefined

from common.failures.catalogue import STAGES, modes

from .matrix import rows
from .outcomes import Outcomes

FILE = "TRIAGE.md"
QUESTIONS = {
    "start": "Never started?",
    "outside": "Ended from outside?",
    "machine": "An error of the node?",
    "load": "Failed while loading?",
    "work": "Failed while working?",
    "check": "Refused by a check?",
}
_WIDTH = 100


def _as_text(text: str) -> str:
    """Neither Markdown nor HTML can find anything of its own in it."""
    return re.sub(
        r"[^\w ./×,:+@-]|(?<![^\W_])_|_(?![^\W_])|:(?=/)", lambda m: f"&#{ord(m[0])};", text
    )


def _wrapped(text: str, indent: str = "") -> str:
    """A code span is never broken."""
    kept = re.sub(r"`[^`]*`", lambda span: span[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(
        kept, _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(lines).replace("\0", " ")


def _chart(stage: str | None) -> dict[str, list[str]]:
    """The ids of the modes, under the question that leads to them. None: those of every stage."""
    chosen = [m for m in modes().values() if (stage in m.stages if stage else not m.stages)]
    by_question = {q: [m.id for m in chosen if m.when == when] for when, q in QUESTIONS.items()}
    return {question: ids for question, ids in by_question.items() if ids}


def render_page(root: Path, outcomes: Outcomes) -> str:
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {
        "text": _as_text,
        "wrapped": _wrapped,
        "url": lambda address: quote(address, safe="/:#?=&%"),
    }
    template = environment.from_string(Path(__file__).with_name(f"{FILE}.j2").read_text("utf-8"))
    return template.render(
        modes=modes(),
        stages=STAGES,
        charts={stage: _chart(stage) for stage in (None, *STAGES)},
        rows=rows(root, outcomes.ours),
        outcomes=outcomes,
    )
