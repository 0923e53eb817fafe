"""Container images, and the vocabulary files of tiktoken."""

import http.client
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

from common.data.atomic import publishing, remove_leftovers
from slurm_factory.containers import apptainer_name, enroot_name

TIKTOKEN_URL = "https://openaipublic.blob.core.windows.net/encodings"
_ENCODINGS = ("o200k_base.tiktoken", "cl100k_base.tiktoken")
_SILENT_SECONDS = 60


def fetch_vocabulary(mark: Path) -> None:
    for name in (name for name in _ENCODINGS if not mark.with_name(name).exists()):
        try:
            with urllib.request.urlopen(f"{TIKTOKEN_URL}/{name}", timeout=_SILENT_SECONDS) as reply:
                content = reply.read()
        except (OSError, http.client.HTTPException) as error:
            raise OSError(f"cannot fetch {TIKTOKEN_URL}/{name}: {error}") from None
        with publishing(mark.with_name(name)) as temporary:
            temporary.write_bytes(content)
    mark.touch()


def fetch_image(image: str, runtime: str | None, file: Path) -> None:
    """Both programs show progress, and keep the layers that they have."""
    remove_leftovers(file)
    with publishing(file) as temporary:
        command = ["apptainer", "pull", str(temporary), apptainer_name(image)]
        if runtime == "pyxis":
            command = ["enroot", "import", "-o", str(temporary), f"docker://{enroot_name(image)}"]
        if not shutil.which(command[0]):
            raise OSError(f"cannot fetch {image}: {command[0]} is not on PATH here")
        if status := subprocess.call(command, stdout=sys.stderr):
            raise OSError(f"cannot fetch {image}: {command[0]} exited with status {status}")
