"""One EAGLE3 training step, forward and backward: ours against that of speculators 0.9.0.

Both get the same weights and batch, train the head, and must agree on the loss and a gradient.
They take turns. On a CPU: fp32, one thread, process CPU time. On a GPU: bf16, wall time.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import venv
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

# So that it also runs by its path, with a Python in which draftline is not installed.
sys.path.append(str(Path(__file__).resolve().parents[1]))

from benchmarks import ROOT
from benchmarks.targets import DEFAULT, TARGETS

PEER = "speculators==0.9.0"
PEER_NEEDS = "transformers<=5.19 pydantic pydantic-settings loguru openai datasets psutil aiohttp"
SHAPES = ["1024,512,8192", "4096,512,8192", "4096,4096,8192", "4096,512,49152"]

Shape = tuple[int, int, int]
Figures = dict[str, float]


def peer_python(folder: Path) -> Path:
    """The peer pins other versions than ours, so it gets an environment of its own."""
    python, ready = folder / "bin/python", folder / "ready"
    if not ready.exists():
        print(f"installing {PEER} in {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True)
        install = [str(python), "-m", "pip", "install", "--quiet", "--no-compile"]
        same_torch = f"torch=={version('torch').partition('+')[0]}"
        for words in ([same_torch, *PEER_NEEDS.split()], ["--no-deps", PEER, "hs-connectors"]):
            subprocess.run([*install, *words], check=True, stdout=sys.stderr)
        ready.touch()
    return python


@contextmanager
def side(python: Path, name: str, *case: object) -> Iterator[Callable[[str], Figures]]:
    command = [str(python), "-m", "benchmarks.step_sides", name, *map(str, case)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stdin=pipe, stdout=pipe, text=True
    ) as process:

        def ask(word: str) -> Figures:
            assert process.stdin
            assert process.stdout
            print(word, file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith("{"):
                    return dict(json.loads(line))
            sys.exit(f"{name} ended with status {process.wait()}; -9 often means out of memory")

        yield ask


def compare(target: str, shape: Shape, python: Path, rounds: int) -> Figures:
    with (
        tempfile.TemporaryDirectory() as folder,
        side(Path(sys.executable), "ours", folder, target, *shape) as ours,
    ):
        first = ours("step")
        with side(python, "peer", folder, target, *shape) as peer:
            theirs = peer("step")
            for name in ("loss", "gradient"):
                if not math.isclose(first[name], theirs[name], rel_tol=0.01):
                    sys.exit(f"the two differ in their {name}: {first[name]} and {theirs[name]}")
            pairs = [(ours("step"), peer("step")) for _ in range(rounds)]
        turns = [(ours("step")["seconds"], ours("matmul")["rate"]) for _ in range(rounds)]
        operations = ours("count")["operations"]
    own_mb, peer_mb = (step["mb"] for step in pairs[-1])
    speedups = [other["seconds"] / own["seconds"] for own, other in pairs]
    figures = {
        "speedup": statistics.median(speedups),
        "speedup_least": min(speedups),
        "speedup_most": max(speedups),
        "memory_ratio": peer_mb / own_mb,
        "share_of_matmul_peak": statistics.median(operations / s / rate for s, rate in turns),
        "tokens_per_second": statistics.median(shape[0] / own["seconds"] for own, _ in pairs),
        "step_mb": own_mb,
        "peer_step_mb": peer_mb,
    }
    differences = {
        f"{name}_difference": float(f"{abs(first[name] / theirs[name] - 1):.1e}")
        for name in ("loss", "gradient")
    }
    named = dict(zip(("seq", "doc_len", "draft_vocab"), shape, strict=True))
    return named | {name: round(value, 2) for name, value in figures.items()} | differences


def shape_of(text: str) -> Shape:
    seq, doc_len, draft_vocab = map(int, text.split(","))
    if doc_len < 16 or seq % doc_len:
        raise argparse.ArgumentTypeError("DOC_LEN must divide SEQ, and be at least 16")
    return seq, doc_len, draft_vocab


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="one line of JSON per shape")
    parser.add_argument(
        "--shape",
        type=shape_of,
        action="append",
        metavar="SEQ,DOC_LEN,DRAFT_VOCAB",
        help=f"default: {' '.join(SHAPES)}. For the last, the peer needs 12 GB",
    )
    parser.add_argument("--target", choices=TARGETS, default=DEFAULT, help="the draft's shape")
    parser.add_argument("--rounds", type=int, default=3, help="timed steps, after one to warm up")
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    parser.add_argument("--peer-env", type=Path, default=cache / "draftline/speculators-0.9.0")
    parser.add_argument("--peer-python", type=Path, help="a Python that has the peer already")
    options = parser.parse_args()
    python = options.peer_python or peer_python(options.peer_env.absolute())
    for shape in options.shape or map(shape_of, SHAPES):
        figures = compare(options.target, shape, python, max(options.rounds, 1))
        text = ", ".join(f"{name} {value:g}" for name, value in figures.items())
        print(json.dumps(figures) if options.json else text, flush=True)


if __name__ == "__main__":
    main()
