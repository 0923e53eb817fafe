"""Build a rehearsal's twin and prompts, from as much of the real model and data as is in reach."""

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path

import huggingface_hub

from ..formats.atomic import write_json
from ..prompts.content import kinds_in, media_in, plain_text
from ..prompts.media import MediaAccess
from ..prompts.mix import in_words, sources_of
from ..prompts.prompt_set import Prompt, PromptSet, Rejects
from ..prompts.sources import is_hub_name
from ..runtime.context import JobContext
from ..targets.target import Target
from ..targets.twin.build import build_twin
from ..targets.twin.options import MAX_LENGTH, MODEL, NOTES, PROMPTS, TwinOptions

_ROWS = 16
_MEDIA_IN_A_ROW = 3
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
        if os.path.isfile(f"{name}/config.json"):
            return name
        return None

    def ask() -> object:
        url = huggingface_hub.hf_hub_url(name, "config.json")
        return huggingface_hub.get_hf_file_metadata(url, timeout=_HUB_SECONDS)

    if _hub_answers(ask):
        return name
    cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
    if isinstance(cached, str):
        return os.path.dirname(cached)
    return None


def _is_in_reach(data: str) -> bool:
    if not is_hub_name(data):
        return os.path.exists(data)
    repository = "/".join(data.split(":")[0].split("/")[:2])
    return _hub_answers(lambda: huggingface_hub.dataset_info(repository, timeout=_HUB_SECONDS))


def _first_prompts(prompts: PromptSet) -> list[Prompt]:
    rejects = Rejects()
    found = list(itertools.islice(prompts.read(rejects), _SEARCHED_ROWS))
    rejects.enforce(len(found), _MAX_BROKEN_SHARE)
    return list({prompt.key: prompt for prompt in found}.values())


def _in_turn(groups: Iterable[list[Prompt]]) -> list[Prompt]:
    """The first of each group, then the second of each, and so on."""
    return list(filter(None, itertools.chain.from_iterable(itertools.zip_longest(*groups))))


def _chosen(prompts: list[Prompt], twin: Target) -> list[Prompt]:
    """Those short enough for the twin, and of each kind in turn. They are never cut."""
    by_kind: dict[str, list[Prompt]] = defaultdict(list)
    for prompt in prompts:
        alike = by_kind[str(kinds_in(prompt.messages))]
        asked = "\n".join(plain_text(m) for m in prompt.messages if m["role"] != "assistant")
        is_few = len(alike) < _ROWS and len(media_in(prompt.messages)) <= _MEDIA_IN_A_ROW
        if is_few and len(twin.tokenizer(asked, verbose=False)["input_ids"]) < MAX_LENGTH // 2:
            alike.append(prompt)
    return _in_turn(by_kind.values())[:_ROWS]


def _spare_prompts(options: TwinOptions, kinds: set[str]) -> list[Prompt]:
    spare = Path(options.spare_data)
    media = []
    if kinds:
        media = _first_prompts(PromptSet(str(spare / "media.jsonl")))
    text = _first_prompts(PromptSet(str(spare / "train.jsonl")))
    return text + [prompt for prompt in media if kinds.issuperset(kinds_in(prompt.messages))]


def run(options: TwinOptions, job: JobContext, _: str | None) -> None:
    folder, name = Path(options.save), _reachable_model(options.model)
    target = None
    if name:
        target = Target(name, options.trust_remote_code)
    access = MediaAccess(options.media_root, options.fetch_media, options.max_media_mb)
    sources = []
    if options.data:
        entries = sources_of(options.data, options.data_split, options.column)
        sources = [entry for entry in entries if _is_in_reach(entry.source)]
    reached = bool(sources)
    own = _in_turn(
        _first_prompts(PromptSet(each.source, each.split, access=access, column=each.column))
        for each in sources
    )
    kinds = {kind for prompt in own for kind in kinds_in(prompt.messages)}
    if not reached:
        kinds = set(filter(None, options.media.split(",")))
    data = in_words(options.data or "the data")
    twin = build_twin(folder / MODEL, target, options.model_type, bool(kinds))
    model = Target(str(folder / MODEL), options.trust_remote_code)
    # Training holds one out.
    prompts = _chosen(own, model)
    if len(prompts) >= 2:
        twin.real.append(f"prompts: {len(prompts)} rows of {data}")
    else:
        why = "is out of reach"
        if reached:
            why = "has too few short rows"
        which = ""
        if kinds:
            which = f" with {', '.join(sorted(kinds))}"
        twin.stand_ins.append(f"our own prompts{which}, as {data} {why}")
        prompts = _chosen(_spare_prompts(options, kinds), model)
    # A dump that reads the prompts directly needs answers; a query replaces them.
    rows = ([m | {"content": m["content"] or "Yes."} for m in p.messages] for p in prompts)
    (folder / PROMPTS).write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    write_json(folder / NOTES, {"version": 1} | asdict(twin))
    print(f"built a {twin.model_class} of {twin.parameters:,} parameters")
