"""The query's rate on a vLLM server, against vLLM's offline batch on the same prompts.

Run it with a Python that has vLLM. Neither rate counts loading; the query's counts its rendering,
HTTP and publishing. Prints one line of JSON.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LENGTH = 1024


def query_rate(given: argparse.Namespace, folder: Path) -> tuple[float, list[list[int]]]:
    """Tokens a second, and the token ids of the prompts. They must have one turn each."""
    flags = ["--dtype", given.dtype, "--max-num-seqs", given.at_once]
    own = ["--data", given.data, "--save", folder / "data", "--num-samples", given.prompts]
    own += ["--max-tokens", given.max_tokens, "--max-total-length", LENGTH]
    eager = ["--enforce-eager"] if given.eager else []
    words = ["--model", given.model, *flags, *eager, "--", *own]
    job = {"DRAFTLINE_PYTHON": sys.executable, "DRAFTLINE_PROGRESS_FILE": str(folder / "progress")}
    script = ["bash", str(ROOT / "common/vllm/query.sh")]
    subprocess.run([*script, *map(str, words)], env=os.environ | job, stdout=sys.stderr, check=True)
    parts = sorted(folder.glob("data/part-*"))
    samples = [
        json.loads(line)["samples"][0] for p in parts for line in p.read_bytes().splitlines()
    ]
    seconds = json.loads((folder / "progress").read_bytes())["working_seconds"]
    prompts = [sample["input_ids"][: sample["loss_mask"].index(1)] for sample in samples]
    return sum(sum(sample["loss_mask"]) for sample in samples) / seconds, prompts


def offline_rate(given: argparse.Namespace, prompts: list[list[int]]) -> float:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    from vllm import LLM, SamplingParams

    engine = LLM(
        given.model,
        dtype=given.dtype,
        max_num_seqs=given.at_once,
        max_model_len=LENGTH,
        enforce_eager=given.eager,
    )
    sampling = SamplingParams(temperature=0, max_tokens=given.max_tokens)
    began = time.perf_counter()
    answers = engine.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
    seconds = time.perf_counter() - began
    # A pool's worker runs no exit handlers, and would wait for the engine's process for ever.
    engine.llm_engine.engine_core.shutdown()
    return sum(len(each.outputs[0].token_ids) for each in answers) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", default=str(ROOT / "examples/prompts/train.jsonl"))
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--eager", action="store_true", help="compile nothing")
    for name, default in {"prompts": 256, "max-tokens": 96, "at-once": 64, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    rates = []
    for _ in range(given.rounds):
        with tempfile.TemporaryDirectory() as folder:
            ours, prompts = query_rate(given, Path(folder))
        # In a process of its own, which gives the GPU back.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rates.append((ours, pool.submit(offline_rate, given, prompts).result()))
    ratios = [round(ours / offline, 3) for ours, offline in rates]
    print(json.dumps({"ratio": statistics.median(ratios), "rounds": ratios, "tokens_per_s": rates}))


if __name__ == "__main__":
    main()
