"""Run many seeds side by side, on a cluster of their own and each on a small disk of its own."""

import queue
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.campaign.victim import PARTS, PROMPTS, RECIPE, Victim
from tests.support.cluster import LOCAL_SLURM, own_cluster
from tests.support.tiny import save_tiny_model, write_prompts
from tests.support.warm_steps import warm_steps


@dataclass
class Testbed:
    folder: Path
    slurm_folder: Path
    recipe: Path
    environment: dict
    disks: queue.SimpleQueue
    outage: threading.Lock = field(default_factory=threading.Lock)

    def command(self, verb):
        return [LOCAL_SLURM, verb, self.slurm_folder]


@contextmanager
def _testbed(folder, workers):
    disks = queue.SimpleQueue()
    with ExitStack() as stack:
        environment = stack.enter_context(warm_steps())
        # The nodes see no mount that comes after their start.
        for disk in (folder / f"disk-{number}" for number in range(workers)):
            disk.mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", disk], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
            disks.put(disk)
        conf = stack.enter_context(own_cluster())
        model, data = save_tiny_model(folder / "model"), write_prompts(folder / "p.jsonl", PROMPTS)
        (folder / "tiny.yaml").write_text(RECIPE.format(model=model, data=data))
        environment |= {"SLURM_CONF": str(conf), "OMP_NUM_THREADS": "1"}
        yield Testbed(folder, conf.parents[1], folder / "tiny.yaml", environment, disks)


def _undisturbed(testbed):
    disk = testbed.disks.get()
    victim = Victim("none", testbed, disk)
    victim.finish()
    outcome = victim.outcome()
    victim.clear(keep=False)
    testbed.disks.put(disk)
    assert (outcome["state"], outcome["damaged"]) == ("succeeded", [])
    assert [each["id"] for each in outcome["conversations"]] == list(range(PROMPTS))
    assert outcome["dumped keys"] == [each["key"] for each in outcome["conversations"]]
    assert outcome["parts trained on"] == list(range(PARTS))
    return outcome


def _try_seed(testbed, expected, seed):
    disk = testbed.disks.get()
    victim = Victim(seed, testbed, disk)
    try:
        victim.suffer()
        victim.finish()
        found = victim.outcome()
        wrong = [f"other {name}" for name in expected if found[name] != expected[name]]
    except Exception as error:
        wrong = [f"{error!r:.300}"]
    victim.clear(keep=bool(wrong))
    testbed.disks.put(disk)
    return {"seed": seed, "wrong": wrong, "resumes": victim.resumes, "faults": victim.faults}


def campaign(folder, seeds, workers):
    """Yield what became of each seed. The run of one that went wrong stays in `folder`."""
    with _testbed(folder, workers) as testbed, ThreadPoolExecutor(workers) as threads:
        expected = _undisturbed(testbed)
        yield from threads.map(lambda seed: _try_seed(testbed, expected, seed), seeds)
