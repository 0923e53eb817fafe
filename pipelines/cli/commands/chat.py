"""`chat`: answers from a run's target, streamed with the help of its draft."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from common.benchmark.options import MOST_DRAFTED

from ...findings import CommandError
from ...runs.chat import worker_options
from ...runs.outcome import Serving, read_outcome, revisions_of
from ...runs.run import Run, find_run
from ...runs.worker import Worker, worker_for
from ..agreeing import agreed_content
from ..output import Output

_ACCEPTED = "green"


def _questions(output: Output) -> Iterator[str]:
    """One on each line, up to the end of the input."""
    while True:
        if sys.stdin.isatty():
            output.write("> ", "bold")
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.strip()


def _figures(answer: dict[str, Any], has_draft: bool) -> str:
    said = "{tokens} tokens at {tokens_per_s:.1f} tokens/s on {engine} ({hardware})".format(
        **answer
    )
    if not has_draft:
        return f"{said}, with no draft"
    said += "; {accepted_tokens} came from the draft".format(**answer)
    return f"{said}, acceptance length {answer['acceptance_length']:.2f}"


def _answer(worker: Worker, question: str, has_draft: bool, output: Output) -> bool:
    """Whether the question could be answered."""
    for event in worker.ask(question):
        kind = event["event"]
        if kind == "error":
            output.error(event["message"])
            return False
        if kind == "text":
            output.write(event["text"], _ACCEPTED if event["accepted"] else "")
        else:
            output.say()
            output.say(f"[{_figures(event, has_draft)}]", "dim")
            output.data({"prompt": question} | {k: v for k, v in event.items() if k != "event"})
    return True


def _serving_of(found: Run) -> Serving:
    if found.ssh:
        raise CommandError(f"the draft lies on {found.ssh.host}. Run chat there, on {found.folder}")
    if found.record.mode != "run":
        raise CommandError(f"{found.home} is a {found.record.mode}, whose draft is of no use")
    serving = read_outcome(found).serving
    if serving is None:
        raise CommandError(f"{found.home} has no draft. Its training has not ended, or is skipped")
    return serving


def run(arguments: Namespace, output: Output) -> int:
    found = find_run(next(iter(arguments.words), None))
    serving = _serving_of(found)
    if (arguments.draft_length or 0) > MOST_DRAFTED:
        raise CommandError(f"--draft-length can be at most {MOST_DRAFTED}")
    options = worker_options(serving)
    if options["trust_remote_code"]:
        agreed_content(found, arguments, output, with_code=False)
    given = {"draft_length": arguments.draft_length, "output_length": arguments.max_tokens}
    options |= {name: value for name, value in given.items() if value}
    if arguments.plain:
        options["draft"] = None

    commits, model = revisions_of(found), serving.model
    if serving.revision:
        commits[model] = serving.revision
    if options.get("lora"):
        model += f" with the adapter {options['lora']}"

    with worker_for("chat", options, commits) as worker:
        ready = worker.next_event()
        said = "{model} on {engine}, in {dtype}".format(model=model, **ready)
        if not arguments.plain:
            said += f", with {ready['drafted']}"
            if output.is_terminal:
                said += ". Those that it accepts are green"
        output.say(f"{said}.", "dim")
        if arguments.prompt is None:
            questions = _questions(output)
        else:
            questions = iter([arguments.prompt])
        answered = [_answer(worker, each, not arguments.plain, output) for each in questions]
    if all(answered):
        return 0
    return 2
