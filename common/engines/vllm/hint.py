"""The command that serves a draft as it was measured. No heavy import: the launcher prints it."""

import json
import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import StepError
from ...formats.fingerprints import ADAPTER_CONFIG
from ...targets.adapter import Adapter, served_name
from ...targets.facts import cached_snapshot
from ..adapters import vllm_adapter_flags
from ..flags import Flags
from ..server_options import PLACEMENT

SPECULATION = ("speculative_config", "sc", "spec_method", "spec_model", "spec_tokens")
SECRETS = ("api_key", "hf_token")


@dataclass(frozen=True)
class ServedDraft:
    method: str
    name: str
    length: int
    is_whole_model: bool
    """It holds the target too, and is served in the target's place."""


def _adapter_flags(name: str, adapter: Adapter | None) -> Flags:
    folder = cached_snapshot(name, os.environ, ADAPTER_CONFIG) or Path(name)
    try:
        return vllm_adapter_flags(name, name, adapter or Adapter.read(name, folder))
    except StepError:
        # It lies on another machine, or is gone.
        return vllm_adapter_flags(name, name, None)


def model_to_ask_for(settings: Mapping[str, Any]) -> str:
    """A sentence for the clients of a server with an adapter. Empty if there is none."""
    if not settings.get("lora"):
        return ""
    name = served_name(settings["lora"])
    return f'Clients must ask for the model "{name}": any other name runs without the adapter.'


def measured_flags(settings: Mapping[str, Any], adapter: Adapter | None = None) -> Flags:
    """The flags that make a server render and sample as a step with these settings did.

    The step renders prompts itself and states the sampling in each request. A user's clients leave
    both to the server. `adapter` is the one that the settings name, if the caller has opened it.
    """
    sampling = {"temperature": settings.get("temperature", 0.0)}
    if sampling["temperature"]:
        sampling |= {name: settings[name] for name in ("top_p", "top_k") if settings.get(name)}
    loading = {name: settings.get(name) for name in ("dtype", "quantization", "tokenizer_mode")}
    flags, lora = Flags(), settings.get("lora")
    if lora:
        flags = _adapter_flags(lora, adapter)
    return flags | Flags.dashed(
        {
            **{name: value for name, value in loading.items() if value != "auto"},
            "chat_template": settings.get("chat_template"),
            "default_chat_template_kwargs": settings.get("chat_template_kwargs") or None,
            "mm_processor_kwargs": settings.get("mm_processor_kwargs"),
            # Else the checkpoint's own penalties and sampling would apply.
            "generation_config": "vllm",
            "override_generation_config": sampling,
        }
    )


def serve_command(model: str, revision: str | None, flags: Flags, draft: ServedDraft) -> str:
    config: dict[str, object] = {}
    if draft.is_whole_model:
        model = draft.name
    else:
        flags = Flags.of({"revision": revision}) | flags
        # Such as `draft_tensor_parallel_size`.
        with suppress(ValueError, TypeError):
            config = dict(json.loads(flags.value("speculative_config") or "{}"))
        config |= {"method": draft.method, "model": draft.name}
    config |= {"method": draft.method, "num_speculative_tokens": draft.length}
    words = flags.without([*SPECULATION, *PLACEMENT, *SECRETS]).words
    return shlex.join(["vllm", "serve", model, *words, "--speculative-config", json.dumps(config)])
