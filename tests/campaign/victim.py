"""One seed of the campaign: a run, a few faults with a resume after each, and what it ends with."""

import hashlib
import json
import random
import shutil
import subprocess
import time

from safetensors import safe_open

from tests.campaign.faults import WEIGHTS
from tests.support.commands import Launcher, conversations

PROMPTS, PARTS = 24, 12
RECIPE = """\
extends: eagle3
pipeline:
  global_vars:
    {{engine: hf, hf_model: {model}, data: {data}, max_tokens: 16, max_seq_len: 128, array: 0-1,
    learning_rate: 3e-3, draft_vocab_size: 128, draft_length: 2}}
  slurm_config: {{mem: 4G, cpus_per_task: 1, gpus_per_node: null}}
  task_0: {{args: {{part-size: 2, batch-size: 2}}}}
  task_2:
    args: {{data.held_out_share: 0.2, training.max_steps: 24, training.save_steps: 6}}
  task_3: {{args: {{output-length: 8, search: false, baselines: false, concurrency: 1}}}}
"""
_MOST_FAULTS, _MOST_RESUMES = 3, 6
_SECONDS_OF_AN_ATTEMPT = 600
# A fault strikes once this many files match. The first two come while jobs are being submitted.
_MOMENTS = {
    "state/.submit*": 1,
    "run.json": 1,
    "scratch/prompts/*/summary-*": 1,
    "scratch/data/part-*": PARTS,
    "scratch/offline_hidden_states/part-*": PARTS,
    "scratch/eagle3/checkpoints/step-*": 2,
    "scratch/export": 1,
    "scratch/bench/part-*": 2,
    "report.html": 1,
}


class Victim:
    def __init__(self, seed, cluster, disk):
        self.cluster, self.disk, self.draw = cluster, disk, random.Random(seed)
        self.launcher = Launcher(cluster.folder / f"seed-{seed}")
        self.launcher.folder.mkdir()
        self.launcher.environment |= cluster.environment
        self.log = self.launcher.folder / "launcher.log"
        self.process, self.faults, self.resumes = None, [], 0

    def slurm(self, *command):
        settings = {"env": self.launcher.environment, "capture_output": True, "text": True}
        return subprocess.run(command, check=False, **settings).stdout

    def name_of(self, file):
        return "/".join(file.relative_to(self.disk).parts[3:])

    @property
    def run(self):
        return next((record.parent for record in self.disk.glob("*/*/run.json")), None)

    def _start(self):
        """Launch the run, or resume it if it exists."""
        words = ["--yaml", self.cluster.recipe, "--executor", "slurm", f"job_dir={self.disk}"]
        if self.run:
            self.resumes += 1
            words = ["resume", self.run, "--complete"]
            (self.run / "report.html").unlink(missing_ok=True)
        with self.log.open("a") as log:
            print("\n$", *words, file=log, flush=True)
            self.process = self.launcher.start(*words, "--yes", stdout=log, stderr=log)

    def _await_moment(self):
        pattern = self.draw.choice(list(_MOMENTS))
        count = self.draw.randint(1, _MOMENTS[pattern])
        deadline = time.monotonic() + _SECONDS_OF_AN_ATTEMPT
        while self.process.poll() is None and time.monotonic() < deadline:
            if len(list(self.disk.glob(f"*/*/{pattern}"))) >= count:
                break
            time.sleep(0.02)
        # Before a resume, the files of the earlier attempts are there already.
        time.sleep(self.draw.uniform(0, 0.1 + 4 * bool(self.resumes)))
        return f"{pattern} x{count}"

    def _await_end(self):
        """Gives the launcher's exit status, once no job of the run is left."""
        self.process.communicate(timeout=_SECONDS_OF_AN_ATTEMPT)
        deadline = time.monotonic() + _SECONDS_OF_AN_ATTEMPT
        while self.process.returncode and f"{self.disk}/" in self._queue():
            assert time.monotonic() < deadline, "its jobs do not end"
            time.sleep(1)
        return self.process.returncode

    def _queue(self):
        return self.slurm("sh", "-c", f"squeue --noheader --format=%Z || echo {self.disk}/")

    def suffer(self):
        for _ in range(self.draw.randint(1, _MOST_FAULTS)):
            self._start()
            moment = self._await_moment()
            [fault] = self.draw.choices(list(WEIGHTS), list(WEIGHTS.values()))
            self.faults.append(f"{fault(self)}, at {moment}")
            self._await_end()

    def finish(self):
        """More than one resume is needed only if another seed's outage strikes it."""
        for _ in range(_MOST_RESUMES):
            self._start()
            if self._await_end() == 0:
                return
        raise AssertionError(f"it has not succeeded after {_MOST_RESUMES} resumes with no fault")

    def _said(self, command):
        while True:
            said = self.launcher.json(command, self.run, expect=None)
            if "cannot reach Slurm" not in said.get("error", ""):
                return said

    def outcome(self):
        """All that must equal that of an undisturbed run."""
        scratch, states = self.run / "scratch", hashlib.sha256()
        keys = []
        for part in sorted(scratch.glob("offline_hidden_states/part-*")):
            keys += safe_open(part, "numpy").get_tensor("keys").tolist()
            states.update(part.read_bytes())
        trained = json.loads((scratch / "eagle3/manifest.json").read_text())
        weights = (scratch / "export/model.safetensors").read_bytes()
        assert "Traceback" not in self.log.read_text(), "the launcher printed a traceback"
        return {
            "state": self._said("status").get("state"),
            "damaged": self._said("verify").get("damaged"),
            "conversations": conversations(scratch / "data"),
            "dumped keys": keys,
            "states": states.hexdigest(),
            "parts trained on": trained["settings"]["parts_used"],
            "weights": hashlib.sha256(weights).hexdigest(),
        }

    def clear(self, keep):
        """Empty the disk for the next seed. With `keep`, the run goes beside the launcher's log."""
        if self.process:
            self.process.kill()
            self.process.communicate()
        if keep and self.run:
            self.launcher.text("cancel", self.run, expect=None)
            shutil.copytree(self.run, self.launcher.folder / "run", symlinks=True)
        for folder in self.disk.iterdir():
            shutil.rmtree(folder)
