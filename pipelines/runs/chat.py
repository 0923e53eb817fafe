"""The settings with which `chat` runs a run's target and draft."""

from .outcome import Serving

_SHARED_SETTINGS = (
    "lora",
    "temperature",
    "top_p",
    "top_k",
    "chat_template",
    "chat_template_kwargs",
    "output_length",
    "max_seq_len",
)


def worker_options(serving: Serving) -> dict[str, object]:
    """As the run measured, but on transformers, whatever its own engine was."""
    settings = serving.settings
    shared = {name: settings[name] for name in _SHARED_SETTINGS if name in settings}
    if settings.get("engine") == "hf":
        shared["tree"] = {"top_k": settings["eagle_topk"], "tokens": settings["num_draft_tokens"]}
    return shared | {
        "model": serving.model,
        "trust_remote_code": "--trust-remote-code" in serving.engine_flags,
        "draft": serving.draft.name,
        "algorithm": serving.draft.method,
        "draft_length": serving.draft.length,
    }
