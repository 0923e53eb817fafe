"""Commands of the three serving engines, each of which starts the stand-in server."""

import json
import os
import sys

import pytest

from tests.support.commands import ROOT
from tests.support.processes import kill, processes_of


class StandIns:
    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch
        self.programs = folder / "programs"
        for engine, name in {
            "vllm": "vllm",
            "trtllm": "trtllm-serve",
            "sglang": "sglang/launch_server.py",
        }.items():
            self.add(name, f"from tests.support.stand_in_server import main\nmain({engine!r})")
        monkeypatch.setenv("PATH", f"{self.programs}:{os.environ['PATH']}")
        monkeypatch.setenv("PYTHONPATH", f"{self.programs}:{ROOT}")
        monkeypatch.setenv("DRAFTLINE_PYTHON", sys.executable)
        monkeypatch.setenv("STAND_IN_NOTES", str(folder / "notes"))
        monkeypatch.syspath_prepend(self.programs)

    def add(self, name, code):
        file = self.programs / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!{sys.executable}\n{code}\n")
        file.chmod(0o755)

    def misbehave(self, **faults):
        self._monkeypatch.setenv("STAND_IN_FAULTS", json.dumps(faults))

    def noted(self, key):
        notes = self.folder / "notes"
        lines = map(json.loads, notes.read_text().splitlines() if notes.exists() else ())
        return [line[key] for line in lines if key in line]

    @property
    def commands(self):
        return [" ".join(words) for words in self.noted("words")]

    @property
    def processes(self):
        return processes_of(self.folder / "notes")


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    stand_ins = StandIns(tmp_path, monkeypatch)
    yield stand_ins
    kill(stand_ins.processes)
