"""Each step's time and peak memory with ten times the data, on a twin of SmolLM2.

`work_ratio` leaves out a step's start, which would flatter it. Prints one line of JSON per step.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks import ROOT
from benchmarks.measured import measured

SPARE = ROOT / "examples/prompts"


def step(folder: Path, script: str, *words: object) -> dict[str, float]:
    progress = folder / "progress"
    job = {"DRAFTLINE_PYTHON": sys.executable, "DRAFTLINE_PROGRESS_FILE": str(progress)}
    ran = measured(["bash", ROOT / "common" / script, *words], job)
    work = json.loads(progress.read_bytes())["working_seconds"]
    return {"time": ran.seconds, "work": work, "memory": ran.peak_mb}


def twin(folder: Path, model: str) -> Path:
    step(folder, "hf/twin.sh", "--model", model, "--spare-data", SPARE, "--save", folder / "twin")
    return folder / "twin/model"


def chain(folder: Path, model: Path, prompts: int) -> dict[str, dict[str, float]]:
    folder.mkdir()
    source, data, states = folder / "prompts.jsonl", folder / "data", folder / "states"
    rows = ({"prompt": f"Write down {n * 7919} {'again ' * (n % 9)}"} for n in range(prompts))
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    query = ["--model", model, "--", "--data", source, "--save", data, "--max-tokens", 32]
    dump = ["--model", model, "--input-data", data, "--output-dir", states, "--batch-tokens", 1024]
    train = [f"training.{name}_dir={folder / name}" for name in ("output", "export")]
    train += [f"data.offline_data_path={states}", "eagle.draft_vocab_size=256"]
    bench = ["--model", model, "--engine", "hf", "--draft-model-dir", folder / "export"]
    bench += ["--data", source, "--num-requests", 8, "--output-length", 16, "--concurrency", 8]
    bench += ["--search", "false"]
    return {
        "query": step(folder, "hf/query.sh", *query),
        "dump": step(folder, "eagle3/dump_offline_data_hf.sh", *dump),
        "train": step(folder, "eagle3/train_eagle.sh", *train),
        "bench": step(folder, "specdec_bench/quick_check.sh", *bench, "--save-dir", folder / "b"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=400, help="of the smaller run")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = twin(folder, given.model)
        small, large = (chain(folder / str(n), model, n * given.prompts) for n in (1, 10))
    for name, figures in small.items():
        ratios = {f"{k}_ratio": round(large[name][k] / value, 2) for k, value in figures.items()}
        print(json.dumps({"step": name} | ratios))


if __name__ == "__main__":
    main()
