"""The job that prepares prompts, on ten shards of each size: its time and its peak memory.

It keeps every row, which is its most costly case: once as a single source, and once as a mix of two
halves. Rows have 40 words. Prints one line of JSON.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from benchmarks import ROOT
from benchmarks.measured import measured
from common.formats.prepared import VARIABLE, PreparedFolder
from common.steps.table import PREPARE_SCRIPT

SHARDS, WORDS = 10, 40


def write_shards(folder: Path, rows: int) -> None:
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghij", k=draw.randint(2, 8))) for _ in range(5000)]
    for shard in range(SHARDS):
        path = folder / f"half-{shard % 2}" / f"train-{shard}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w") as stream:
            for _ in range(rows // SHARDS):
                message = {"role": "user", "content": " ".join(draw.choices(words, k=WORDS))}
                stream.write(json.dumps({"messages": [message]}) + "\n")


def measure(model: str, data: str, folder: Path) -> dict[str, float]:
    query = [
        "common/hf/query.sh",
        "--model",
        model,
        "--",
        "--data",
        data,
        "--save",
        folder / "data",
    ]
    environment = {"DRAFTLINE_PYTHON": sys.executable, VARIABLE: str(folder / "prepared")}
    ran = measured(["bash", ROOT / PREPARE_SCRIPT, *query], environment)
    kept = PreparedFolder(folder / "prepared").rows
    return {"kept": kept, "seconds": round(ran.seconds, 1), "peak_mb": round(ran.peak_mb)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[10, 200_000, 2_000_000])
    given, results = parser.parse_args(), {}
    for rows in given.rows:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_shards(folder / "shards", rows)
            mix = json.dumps([str(half) for half in sorted((folder / "shards").iterdir())])
            results[rows] = {
                "source": measure(given.model, str(folder / "shards"), folder),
                "mix": measure(given.model, mix, folder),
            }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
