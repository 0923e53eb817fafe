"""Other targets and chat formats that a draft may have been trained for."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from ..drafts.folder import DraftFolder
from ..drafts.layouts import section
from ..errors import StepError
from ..formats.fingerprints import checkpoint_fingerprint
from ..targets.download import download
from ..targets.target import Target
from .diagnosis import DraftFault
from .options import DoctorOptions

OTHER_TARGET_FIX = "Serve it with that target, or train it further on this one, with start_from"
_TEMPLATE = "chat_template.jinja"
# The variables by which templates turn reasoning on and off, each with its values.
_THINKING: dict[str, tuple[object, ...]] = {
    "enable_thinking": (True, False),
    "thinking": (True, False),
    "reasoning_effort": ("low", "medium", "high"),
}


@dataclass(frozen=True)
class ChatFormat:
    """A way to render prompts, as a possible cause."""

    cause: str
    text: str
    fix: str
    template_file: str | None
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Original:
    """A model other than the target, for which the draft was or may have been made."""

    name: str
    folder: Path


def _named(name: str) -> Path:
    """The folder of `MODEL` or `MODEL@REVISION`, fetched if it is on the Hub."""
    if Path(name).is_dir():
        return Path(name)
    hub_id, _, revision = name.partition("@")
    try:
        return download(hub_id, revision or None)
    except (OSError, ValueError) as error:
        raise StepError("model-not-found", f"cannot fetch {name}: {error}") from None


def _recorded(draft: DraftFolder) -> tuple[str, str | None]:
    """The target that the draft's files name, if any, and its commit."""
    if draft.export:
        kind, _, value = draft.export.fingerprints.get("model", "").partition(":")
        if kind == "commit":
            return draft.export.model, value
        return draft.export.model, None
    verifier = section(section(draft.config, "speculators_config"), "verifier")
    return str(verifier.get("name_or_path", "")), None


def original_target(options: DoctorOptions, draft: DraftFolder, target: Target) -> Original | None:
    """The model that the draft was made for, unless that is the target or is not at hand.

    Only a model that the user has named is downloaded.
    """
    (name, commit), folder = _recorded(draft), None
    if options.trained_for:
        name, folder = options.trained_for, _named(options.trained_for)
    elif name and Path(name).is_dir():
        folder = Path(name)
    elif name:
        with suppress(OSError, ValueError):
            folder = Path(snapshot_download(name, revision=commit, local_files_only=True))
        name = "@".join(filter(None, (name, commit)))
    if folder is None:
        return None
    if checkpoint_fingerprint(folder) in (None, checkpoint_fingerprint(target.folder())):
        return None
    return Original(name, folder)


def other_weights(draft: DraftFolder, target: Target) -> Iterator[DraftFault]:
    """Whether an export of ours records other weights than the target has."""
    if draft.export is None:
        return
    recorded, own = draft.export.fingerprints, target.fingerprints
    was, now = recorded.get("model", ""), own.get("model", "")
    # A commit and a hash of the weights cannot be compared.
    if was != now and was.partition(":")[0] == now.partition(":")[0]:
        text = f"it was trained for {draft.export.model} with {was}, and this target has {now}"
        yield DraftFault("target", text, OTHER_TARGET_FIX)
    elif recorded and recorded.get("lora") != own.get("lora"):
        text = "it was trained with another adapter than this target has"
        yield DraftFault("target", text, OTHER_TARGET_FIX)


def chat_formats(
    options: DoctorOptions, draft: DraftFolder, target: Target, original: Original | None
) -> Iterator[ChatFormat]:
    """Those that differ from the one that the user serves with."""
    given, file = options.chat_template_kwargs, options.chat_template
    source = str(target.chat_template)
    if file:
        source = Path(file).read_text("utf-8-sig")
    for name, values in _THINKING.items():
        # As a variable, and not as part of a marker or as a field of a message.
        if not re.search(rf"(?<![\w.<|/'\"]){name}(?![\w>|'\"])", source):
            continue
        for value in values:
            setting = json.dumps({name: value})
            yield ChatFormat(
                "thinking",
                f"it was trained on answers like those that {setting} gives",
                f"Serve with the chat template's arguments {setting}, or train it further on "
                "answers with yours",
                file,
                given | {name: value},
            )
    retrain = "or train it further on answers with yours"
    if file and target.chat_template:
        text = "it fits the target's own chat template better than yours"
        yield ChatFormat("template", text, f"Serve without --chat-template, {retrain}", None, given)
    folders = [draft.path]
    if original:
        folders.append(original.folder)
    for folder in folders:
        if (folder / _TEMPLATE).is_file():
            other = str(folder / _TEMPLATE)
            text, fix = f"it fits the chat template {other} better", f"Serve with that, {retrain}"
            yield ChatFormat("template", text, fix, other, given)
