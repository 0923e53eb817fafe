"""Run a module of `common/steps` that needs torch in a process of its own, on this machine."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from common.options.declaration import SCRATCH_VARIABLE
from common.targets import revisions

from ..bundled import CODE_ROOT
from ..findings import CommandError


class Worker:
    """The module's docstring lists its events."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process

    def next_event(self) -> dict[str, Any]:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            raise OSError(
                f"the process that runs the model ended with status {self._process.wait()}"
            )
        event: dict[str, Any] = json.loads(line)
        if event["event"] == "error" and event["is_fatal"]:
            raise CommandError(event["message"])
        return event

    def ask(self, question: str) -> Iterator[dict[str, Any]]:
        """The answer's pieces of text, and then its figures or an error."""
        text = question.encode(errors="replace").decode()
        print(json.dumps(text), file=self._process.stdin, flush=True)
        while True:
            event = self.next_event()
            yield event
            if event["event"] != "text":
                return


@contextmanager
def worker_for(
    name: str, options: dict[str, object], commits: Mapping[str, str]
) -> Iterator[Worker]:
    """Start the worker of the command `name`. `commits` are those to keep to, by Hub id."""
    if not (find_spec("torch") and find_spec("transformers")):
        raise CommandError(f"{name} needs torch and transformers, which the launcher's group lacks")
    with tempfile.TemporaryDirectory() as scratch:
        for hub_id, commit in commits.items():
            pin = Path(scratch, revisions.file_name(hub_id))
            pin.parent.mkdir(exist_ok=True)
            pin.write_text(commit)
        paths = [str(CODE_ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", **os.environ}
        environment |= {"PYTHONPATH": os.pathsep.join(paths), SCRATCH_VARIABLE: scratch}
        command = [sys.executable, "-P", "-m", f"common.steps.{name}", json.dumps(options)]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        ) as process:
            try:
                yield Worker(process)
            finally:
                process.kill()
