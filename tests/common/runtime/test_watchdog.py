import os
import subprocess
import sys

import pytest

from tests.support.commands import QUERY, ROOT


def test_a_step_that_hangs_while_loading_prints_its_stacks_and_fails(tmp_path):
    os.mkfifo(tmp_path / "never.jsonl")
    words = ["--model", "m", "--", "--data", tmp_path / "never.jsonl", "--save", tmp_path / "out"]
    settings = {"DRAFTLINE_PYTHON": sys.executable, "DRAFTLINE_LOAD_MINUTES": "0.02"}
    done = subprocess.run(
        [ROOT / QUERY, *words], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "most recent call first" in done.stderr
    assert "error[stalled]" in done.stderr
    assert "load_minutes" in done.stderr


@pytest.mark.parametrize(("hang", "status"), [(0, 0), (30, 1)])
def test_progress_and_the_allowance_for_loading_keep_a_step_alive(hang, status):
    code = f"""
import time
from common.runtime.context import JobContext
progress = JobContext.from_environment({{"DRAFTLINE_STALL_MINUTES": "0.025"}}).progress
progress.watchdog.start()
time.sleep(2)
progress.begin("working")
for _ in range(20):
    time.sleep(0.1)
    progress.update()
print("worked", flush=True)
time.sleep({hang})
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("worked\n", status)
    assert ("stall_minutes" in done.stderr) == bool(status)
