"""Run the launcher as a user does, and the steps in this process, where torch is loaded once."""

import json
import os
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
QUERY = "common/hf/query.sh"
DUMP = "common/eagle3/dump_offline_data_hf.sh"
TRAIN = "common/eagle3/train_eagle.sh"
BENCH = "common/specdec_bench/quick_check.sh"


def run_step(name, *words, job=None, environment=None):
    from common.options.parser import parse_or_fail
    from common.runtime.context import JobContext
    from common.steps.table import SCRIPTS, choose_engine

    script = SCRIPTS[name]
    options = parse_or_fail(script.options, [str(word) for word in words], environment or {})
    options, engine = choose_engine(script, options)
    import_module(f"common.{options.module}").run(options, job or JobContext(), engine)


def wait_for(condition, what, seconds=240, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return found


def conversations(folder):
    parts = sorted(Path(folder).glob("part-*.jsonl"))
    return [json.loads(line) for part in parts for line in part.read_text().splitlines()]


def states(said):
    return [task["state"] for task in said["tasks"]]


class Launcher:
    def __init__(self, folder):
        self.folder = folder
        self.environment = os.environ | {
            "XDG_STATE_HOME": str(folder / ".state"),
            "XDG_CONFIG_HOME": str(folder / ".config"),
        }

    def start(self, *words, **settings):
        return subprocess.Popen(
            [sys.executable, ROOT / "launch.py", *map(str, words)],
            cwd=self.folder,
            env=self.environment,
            text=True,
            **{"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            | settings,
        )

    def text(self, *words, expect=0, answer=""):
        out, errors = self._finish(words, expect, answer)
        return out + errors

    def json(self, *words, expect=0):
        return json.loads(self._finish([*words, "--json"], expect, "")[0])

    def _finish(self, words, expect, answer):
        process = self.start(*words)
        out, errors = process.communicate(answer, timeout=1500)
        assert expect in (None, process.returncode), out + errors
        assert "Traceback" not in errors or expect == 1, errors
        return out, errors

    def recipe(self, text, name="recipe.yaml"):
        (self.folder / name).write_text(text)
        return name

    def local(self, recipe, *words, expect=0):
        return self.json("--yaml", recipe, "--executor", "local", *words, expect=expect)

    def run_folder(self):
        return wait_for(lambda: list(self.folder.glob("runs/*/*/run.json")), "a run")[0].parent

    def close(self):
        """Leave no job behind, even when a test fails."""
        for record in self.folder.glob("runs/*/*/run.json"):
            if not list(record.parent.glob("report.html")):
                self.text("cancel", record.parent, expect=None)
