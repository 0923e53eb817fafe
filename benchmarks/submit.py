"""Time a launch with 1,000-element arrays against one with single elements, on a real Slurm.

The jobs are submitted held, and are cancelled after each launch. Prints one line of JSON.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAUNCH = [sys.executable, str(Path(__file__).resolve().parents[1] / "launch.py")]
# Cancelled elements count against Slurm's MaxJobCount, 10,000 by default, for some minutes.
ROUNDS = 3
RECIPE = """\
extends: eagle3
pipeline:
  global_vars: {engine: hf, hf_model: acme/model, data: acme/prompts}
  slurm_config: {sbatch_args: {hold: true}}
"""


def seconds_to_submit(folder: Path, array: str) -> float:
    words = ["--yaml", "recipe.yaml", "--executor", "slurm", "--yes", "--json", "detach=true"]
    began = time.perf_counter()
    said = subprocess.check_output(
        [*LAUNCH, *words, f"pipeline.global_vars.array={array}"], cwd=folder, stderr=subprocess.PIPE
    )
    seconds = time.perf_counter() - began
    subprocess.run([*LAUNCH, "cancel", json.loads(said)["run"]], check=True, capture_output=True)
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name)
        (folder / "recipe.yaml").write_text(RECIPE)
        pairs = [
            [seconds_to_submit(folder, array) for array in ("0", "0-999")] for _ in range(ROUNDS)
        ]
    one, many = map(statistics.median, zip(*pairs, strict=True))
    figures = {"one_element_s": one, "thousand_elements_s": many, "ratio": many / one}
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
