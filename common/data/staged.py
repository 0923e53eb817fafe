"""Where `fetch` puts what a node without a network would lack. No heavy import."""

import hashlib
import re

VARIABLE = "DRAFTLINE_STAGED"


def staged_name(kind: str, name: str, suffix: str = "") -> str:
    """Relative to the staging folder: readable, and still one for each name."""
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", name).strip(".-")[-80:]
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{kind}/{readable}-{digest}{suffix}"


def prompts_name(source: str, split: str | None) -> str:
    return staged_name("prompts", f"{source} {split}" if split else source, ".jsonl")
