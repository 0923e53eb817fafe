"""A whole checkpoint or an adapter from the Hub, at the commit that a job would load."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import (
    hf_hub_download,
    list_repo_files,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from ..errors import StepError
from ..formats.fingerprints import ADAPTER_CONFIG
from ..hub import lasting_reason, raise_if_transient
from .adapter import PICKLED_WEIGHTS, TEMPLATE, WEIGHTS
from .revisions import pinned

# What a repository holds beside the checkpoint that we load.
IGNORE_PATTERNS = [
    "*.pth",
    "*.gguf",
    "*.onnx",
    "*.msgpack",
    "*.h5",
    "original/*",
    "metal/*",
    "onnx/*",
    "runs/*",
]
# Files that transformers takes for absent when the Hub fails to answer for them.
OPTIONAL_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "model.safetensors.index.json",
)


def _has_weights(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        return (folder / "model.safetensors").is_file()
    shards = set(json.loads(index.read_bytes()).get("weight_map", {}).values())
    return all((folder / shard).is_file() for shard in shards)


def prefetch(hub_id: str, commit: str | None, names: Iterable[str]) -> None:
    """Bring files into the cache, or the fact that they are absent. Raise a transient failure.

    After a 429, transformers would go on without the chat template or the stop tokens. A cache
    that has the weights already is trusted, so that it serves a node without a network.
    """
    if not commit:
        return
    config = try_to_load_from_cache(hub_id, "config.json", revision=commit)
    if isinstance(config, str) and _has_weights(Path(config).parent):
        return
    for name in names:
        if try_to_load_from_cache(hub_id, name, revision=commit) is None:
            try:
                hf_hub_download(hub_id, name, revision=commit)
            except Exception as error:  # The loader that follows reports any lasting failure.
                raise_if_transient(error, f"{name} of {hub_id}")


def download(
    hub_id: str, revision: str | None, cache_dir: Path | None = None, local_dir: Path | None = None
) -> Path:
    """Jobs take the commit from `config.json`. A caching proxy's index may name another."""
    # Without that file the index decides, and a fault that lasts is raised below.
    with suppress(OSError):
        config = hf_hub_download(hub_id, "config.json", revision=revision, cache_dir=cache_dir)
        revision = Path(config).parent.name

    def snapshot() -> Path:
        places: dict[str, Any] = {"cache_dir": cache_dir, "local_dir": local_dir}
        return Path(
            snapshot_download(hub_id, revision=revision, ignore_patterns=IGNORE_PATTERNS, **places)
        )

    folder = snapshot()
    if _has_weights(folder):
        return folder
    # When the Hub fails to list the files, its client silently gives what the cache has.
    try:
        list_repo_files(hub_id, revision=revision)
    except Exception as error:  # After a lasting failure, the cache is all that there is.
        raise_if_transient(error, f"the files of {hub_id}")
        return folder
    return snapshot()


def _adapter_files(hub_id: str, cache_dir: Path | None) -> Path:
    def file(name: str, revision: str | None) -> Path:
        return Path(hf_hub_download(hub_id, name, revision=revision, cache_dir=cache_dir))

    commit = pinned(hub_id, lambda revision: file(ADAPTER_CONFIG, revision).parent.name)
    folder = file(ADAPTER_CONFIG, commit).parent
    for alternatives in ((TEMPLATE, "tokenizer_config.json"), (WEIGHTS, PICKLED_WEIGHTS)):
        for name in alternatives:
            try:
                file(name, folder.name)
                break
            except (EntryNotFoundError, LocalEntryNotFoundError) as error:
                raise_if_transient(error, f"{name} of {hub_id}")
    return folder


def download_adapter(hub_id: str, cache_dir: Path | None = None) -> Path:
    """An adapter's own files, at the commit that the run keeps to.

    Its repository often holds the checkpoints of its training too, which are left there.
    """
    try:
        return _adapter_files(hub_id, cache_dir)
    except StepError:
        raise
    # The client's errors have no common base.
    except Exception as error:
        raise_if_transient(error, hub_id)
        said = f"the adapter {hub_id} is no folder, and the Hub did not give its {ADAPTER_CONFIG}"
        raise StepError("model-not-found", f"{said}: {lasting_reason(error)}") from None
