"""`triage` on a huge, dirty log: its time against one plain pass over the lines, and its memory.

The log has colour codes, progress bars, invalid bytes and request ids that never repeat, and one
failure in its middle. Prints one line of JSON.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import ROOT
from benchmarks.measured import measured

FAILURE = b"[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"


def healthy_lines(draw: random.Random) -> bytes:
    step, request = draw.randrange(10**6), draw.randbytes(16).hex()
    bar = "".join(f"\r{n:3}%|{'█' * (n // 10):10}| {n}/100 [00:{n:02}<?]" for n in range(0, 99, 9))
    text = (
        f"\x1b[1;36m(Engine pid={step})\x1b[0m INFO Added request cmpl-{request}\n"
        f'INFO: 127.0.0.1:{step % 60000} - "POST /v1/completions HTTP/1.1" 200 OK\n'
        f"{{'step': {step}, 'loss': {1 + draw.random():.4f}}}\n"
        f"WARNING no tuned config for shape {step}; this is not an error\n{bar}\n"
    )
    return text.encode() + b"token bytes: \xff\xfe\xc3\x28\n"


def write_log(path: Path, size: int) -> None:
    draw = random.Random(0)
    with path.open("wb") as log:
        for end, after in ((size // 2, FAILURE), (size, b"")):
            while log.tell() < end:
                log.write(b"".join(healthy_lines(draw) for _ in range(500)))
            log.write(after)


def measure(path: Path) -> dict[str, float | str]:
    began = time.perf_counter()
    with path.open(errors="replace") as log:
        sum("error" in line.lower() for line in log)
    plain = time.perf_counter() - began
    ran = measured([sys.executable, ROOT / "launch.py", "triage", path, "--json"])
    cause = json.loads(ran.output)["cause"]
    figures = {"seconds": ran.seconds, "ratio": ran.seconds / plain, "peak_mb": ran.peak_mb}
    return {"cause": cause, **{name: round(value, 2) for name, value in figures.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[10, 1000])
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for size in parser.parse_args().megabytes:
            write_log(Path(folder, "job.log"), size * 10**6)
            results[f"{size} MB"] = measure(Path(folder, "job.log"))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
