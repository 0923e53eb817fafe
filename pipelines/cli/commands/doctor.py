"""`doctor MODEL DRAFT`: why a draft's acceptance is low, and what brings it back."""

import json
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from common.doctor.options import DoctorOptions
from slurm_factory.settings import Profile

from ...bundled import CODE_ROOT
from ...findings import CommandError
from ...plan.destination import MIRROR
from ...recipe.starter import NamedModel
from ...runs.worker import worker_for
from ..naming import named_draft, named_model, profile_of
from ..output import Output

_USUAL_DATA = CODE_ROOT / "examples/prompts/bench.jsonl"
_PASSED_ON = (
    *("data", "column", "chat_template", "engine", "prompts", "max_tokens", "context"),
    *("trained_for", "files_only", "trust_remote_code"),
)


def _on_this_machine(model: NamedModel, profile: Profile) -> str:
    """The cluster's copy of a model from the Hub, if it has one."""
    if model.hub_id is None:
        return model.path
    mirrored = Path(profile.hf_local or MIRROR, model.hub_id)
    if (mirrored / "config.json").is_file():
        return str(mirrored)
    return model.hub_id


def _options(arguments: Namespace, output: Output) -> dict[str, Any]:
    if len(arguments.words) < 2:
        raise CommandError("name a model and a draft: doctor MODEL DRAFT")
    profile, draft = profile_of(arguments.cluster, output), named_draft(arguments.words[1])
    model = named_model(arguments.words[0], profile)
    options: dict[str, Any] = {"model": _on_this_machine(model, profile), **model.of_adapter}
    options |= {"draft": draft, "data": str(_USUAL_DATA)}
    options |= {name: getattr(arguments, name) for name in _PASSED_ON if getattr(arguments, name)}
    if arguments.chat_template and not os.path.isfile(arguments.chat_template):
        raise CommandError(f"--chat-template: {arguments.chat_template} is no file")
    try:
        options["chat_template_kwargs"] = json.loads(arguments.chat_template_kwargs or "{}")
    except (ValueError, RecursionError) as error:
        raise CommandError(f"--chat-template-kwargs is no JSON: {error}") from None
    try:
        DoctorOptions.model_validate(options)
    except ValidationError as failure:
        first = failure.errors()[0]
        raise CommandError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg']}") from None
    return options


def _show_diagnosis(found: dict[str, Any], output: Output) -> None:
    title, colour = "cause", "bold red"
    if found["is_note"]:
        title, colour = "note", "yellow"
    output.say(f"\n{title} [{found['cause']}]: {found['text'].rstrip('.')}.", colour)
    if found["acceptance_after"]:
        before, after = found["acceptance_before"], found["acceptance_after"]
        output.say(f"  In the trial, the acceptance length went from {before:.2f} to {after:.2f}.")
    output.say(f"  Fix: {found['fix']}.")


def _show(examination: dict[str, Any], has_cause: bool, output: Output) -> None:
    if examination["acceptance_length"]:
        said = (
            "\nThe {algorithm} draft has an acceptance length of {acceptance_length:.2f} on "
            "{prompts} greedy answers, with {draft_length} drafted tokens."
        ).format(**examination)
        if examination["in_training"]:
            said += f" On its training's held-out answers it had {examination['in_training']:.2f}."
        output.say(said)
    for found in sorted(examination["found"], key=lambda each: each["is_note"]):
        _show_diagnosis(found, output)
    if has_cause:
        return
    verdict = "No fault was found in the files. No trial ran."
    if examination["acceptance_length"]:
        verdict = (
            "No fault was found: no trial did better. If the acceptance is still too low for you, "
            "train the draft further on your own prompts, with start_from."
        )
    output.say(f"\n{verdict}", "green")


def run(arguments: Namespace, output: Output) -> int:
    with worker_for("doctor", _options(arguments, output), {}) as worker:
        event = worker.next_event()
        while event.pop("event") == "progress":
            output.say(f"{event['text']}...", "dim")
            event = worker.next_event()
    has_cause = any(not found["is_note"] for found in event["found"])
    _show(event, has_cause, output)
    output.data(event)
    return int(has_cause)
