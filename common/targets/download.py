"""A whole checkpoint from the Hub, at the commit that a job would load."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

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


def download(
    hub_id: str, revision: str | None, cache_dir: Path | None = None, local_dir: Path | None = None
) -> Path:
    """Jobs take the commit from `config.json`. A caching proxy's index may name another."""
    # Without that file the index decides, and a fault that lasts is raised below.
    with suppress(OSError):
        config = hf_hub_download(hub_id, "config.json", revision=revision, cache_dir=cache_dir)
        revision = Path(config).parent.name
    return Path(
        snapshot_download(
            hub_id,
            revision=revision,
            ignore_patterns=IGNORE_PATTERNS,
            cache_dir=cache_dir,
            local_dir=local_dir,
        )
    )
