"""The twin: what is in reach of the real target and data in, a rehearsal's inputs out."""

import itertools
import json
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import huggingface_hub

from ...data.atomic import write_json
from ...data.prompts import Prompt, PromptSet, Rejects
from ...data.sources import is_hub_name
from ...targets.target import Target
from ...targets.twin import Twin, build_twin
from ..job import Job
from .options import MAX_LENGTH, MODEL, NOTES, PROMPTS, TwinOptions

_ROWS = 16
_SEARCHED_ROWS = 500
_HUB_SECONDS = 5
_MAX_BROKEN_SHARE = 0.5


def _hub_answers(ask: Callable[[], object]) -> bool:
    """One quick question: the Hub's own clients retry for minutes where there is no network."""
    try:
        ask()
    except Exception:  # Offline, gated, unknown or slow: all mean out of reach.
        return False
    return True


def _reachable_model(name: str) -> str | None:
    if name.startswith(("/", ".", "~")):
        return name if os.path.isfile(f"{name}/config.json") else None

    def ask() -> object:
        url = huggingface_hub.hf_hub_url(name, "config.json")
        return huggingface_hub.get_hf_file_metadata(url, timeout=_HUB_SECONDS)

    if _hub_answers(ask):
        return name
    cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
    return os.path.dirname(cached) if isinstance(cached, str) else None


def _is_in_reach(data: str) -> bool:
    if not is_hub_name(data):
        return os.path.exists(data)
    repository = "/".join(data.split(":")[0].split("/")[:2])
    return _hub_answers(lambda: huggingface_hub.dataset_info(repository, timeout=_HUB_SECONDS))


def _first_prompts(data: str, split: str | None, twin: Target) -> list[Prompt]:
    """Those short enough for the twin. They are never cut."""
    rejects, chosen, read = Rejects(), {}, 0
    for prompt in itertools.islice(PromptSet(data, split).read(rejects), _SEARCHED_ROWS):
        asked = "\n".join(m["content"] for m in prompt.messages if m["role"] != "assistant")
        read += 1
        if len(twin.tokenizer.encode(asked, verbose=False)) < MAX_LENGTH // 2:
            chosen[prompt.key] = prompt
        if len(chosen) == _ROWS:
            break
    rejects.enforce(read, _MAX_BROKEN_SHARE)
    return list(chosen.values())


def _prompts(options: TwinOptions, model: Target, twin: Twin) -> list[Prompt]:
    reached = options.data is not None and _is_in_reach(options.data)
    prompts = _first_prompts(str(options.data), options.data_split, model) if reached else []
    # Training holds one out.
    if len(prompts) >= 2:
        twin.real.append(f"prompts: {len(prompts)} rows of {options.data}")
        return prompts
    why = "has too few short rows" if reached else "is out of reach"
    twin.stand_ins.append(f"our own prompts, as {options.data or 'the data'} {why}")
    return _first_prompts(options.spare_data, None, model)


def run(options: TwinOptions, job: Job, _: str) -> None:
    folder, name = Path(options.save), _reachable_model(options.model)
    target = Target(name, options.trust_remote_code) if name else None
    twin = build_twin(folder / MODEL, target, options.model_type)
    prompts = _prompts(options, Target(str(folder / MODEL), options.trust_remote_code), twin)
    # A dump that reads the prompts directly needs answers; a query replaces them.
    rows = ([m | {"content": m["content"] or "Yes."} for m in p.messages] for p in prompts)
    (folder / PROMPTS).write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    write_json(folder / NOTES, {"version": 1} | asdict(twin))
    print(f"built a {twin.model_class} of {twin.parameters:,} parameters")
