"""What a bad day does to a run. Each fault takes a `Victim`, and says what it did."""

import shutil
import subprocess
import time
from contextlib import suppress


def _live_jobs(victim):
    listed = victim.slurm("squeue", "--noheader", "--states=RUNNING", "--format=%i %Z")
    return [line.split()[0] for line in listed.splitlines() if str(victim.disk) + "/" in line]


def _on_a_job(victim, *command):
    jobs = _live_jobs(victim)
    if not jobs:
        return kill_the_launcher(victim)
    victim.slurm(*command, victim.draw.choice(jobs))
    return " ".join(command)


def kill_a_step(victim):
    return _on_a_job(victim, "scancel", "--signal=KILL")


def kill_a_job(victim):
    return _on_a_job(victim, "scancel", "--full", "--signal=KILL")


def requeue_a_job(victim):
    return _on_a_job(victim, "scontrol", "requeue")


def cancel_the_run(victim):
    victim.launcher.text("cancel", expect=None)
    return "cancel"


def kill_the_launcher(victim):
    victim.process.kill()
    return "kill -9 the launcher"


def _stored_files(victim):
    files = victim.disk.glob("*/*/scratch/**/*")
    return sorted(file for file in files if file.is_file() and "/." not in str(file))


def _stored_file(victim):
    """Most files are small ones, so those with tensors get half of the hits."""
    files = _stored_files(victim)
    tensors = [file for file in files if file.suffix == ".safetensors"]
    if tensors and victim.draw.random() < 0.5:
        files = tensors
    return victim.draw.choice(files or [None])


def damage_a_file(victim):
    file, draw = _stored_file(victim), victim.draw
    how = draw.choice(["flip a bit of", "zero a stretch of", "truncate"])
    # A job may have replaced it since it was listed.
    with suppress(OSError, TypeError), open(file, "r+b") as stream:
        size = stream.seek(0, 2)
        at = stream.seek(draw.randrange(max(size, 1)))
        if how == "truncate":
            stream.truncate(at)
        elif how == "flip a bit of":
            byte = stream.read(1) or b"\0"
            stream.seek(at)
            stream.write(bytes([byte[0] ^ 1 << draw.randrange(8)]))
        else:
            stream.write(bytes(min(4096, size - at)))
        return f"{how} {victim.name_of(file)}"
    return kill_the_launcher(victim)


def delete_a_file(victim):
    file = _stored_file(victim)
    if file is None:
        return kill_the_launcher(victim)
    file.unlink(missing_ok=True)
    return f"delete {victim.name_of(file)}"


def purge(victim):
    """As a purge by age does, it takes the oldest files, whichever they are."""
    ages = {}
    for file in _stored_files(victim):
        with suppress(OSError):
            ages[file] = file.stat().st_mtime
    oldest = sorted(ages, key=ages.get)[: int(len(ages) * victim.draw.uniform(0.1, 0.9))]
    for file in oldest:
        file.unlink(missing_ok=True)
    return f"purge {len(oldest)} of {len(ages)} files"


def fill_the_disk(victim):
    filler, seconds = victim.disk / "filler", victim.draw.uniform(1, 4)
    with suppress(OSError), open("/dev/zero", "rb") as zeros, filler.open("wb", 0) as stream:
        shutil.copyfileobj(zeros, stream, 4096)
    time.sleep(seconds)
    filler.unlink(missing_ok=True)
    return f"fill the disk for {seconds:.0f} s"


def stop_the_controller(victim):
    """It also strikes the runs beside this one."""
    seconds = victim.draw.uniform(3, 7)
    with victim.cluster.outage:
        subprocess.run(victim.cluster.command("pause"), check=True)
        try:
            time.sleep(seconds)
        finally:
            subprocess.run(victim.cluster.command("continue"), check=True)
    return f"stop the controller for {seconds:.0f} s"


WEIGHTS = {
    kill_a_step: 2,
    kill_a_job: 2,
    requeue_a_job: 1,
    cancel_the_run: 1,
    kill_the_launcher: 1,
    damage_a_file: 6,
    delete_a_file: 3,
    purge: 2,
    fill_the_disk: 3,
    stop_the_controller: 1.5,
}
