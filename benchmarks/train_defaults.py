"""Held-out acceptance of a draft under other settings, one change at a time.

Each variant is a whole training run on the same dump. The interval is for its difference from the
first variant, from a bootstrap over the held-out prompts. Prints one line of JSON per variant.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common.formats.held_out import HeldOut, acceptance_length, read_held_out

TRAIN = Path(__file__).resolve().parents[1] / "common/eagle3/train_eagle.sh"
DRAFT_LENGTH, DRAWS = 3, 2000


def trained(words: list[str]) -> list[HeldOut]:
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"training.{name}_dir={folder}/{name}" for name in ("output", "export")]
        only_at_the_end = "training.ar_validate_steps=0"
        command = ["bash", str(TRAIN), *outputs, only_at_the_end, *words]
        python = os.environ | {"DRAFTLINE_PYTHON": sys.executable}
        subprocess.run(command, env=python, check=True, stdout=subprocess.DEVNULL)
        return read_held_out(Path(folder) / "output/held_out.json")


def gain_interval(first: list[HeldOut], other: list[HeldOut]) -> list[float]:
    """On the stretches of answers that both runs hold. Rounded states may end some elsewhere."""
    by_text = {(*each.prompt, each.answer_tokens): each for each in other}
    first = [each for each in first if (*each.prompt, each.answer_tokens) in by_text]
    other = [by_text[*each.prompt, each.answer_tokens] for each in first]
    draw, gains = random.Random(0), []
    for _ in range(DRAWS):
        chosen = draw.choices(range(len(first)), k=len(first))
        a, b = (acceptance_length([run[n] for n in chosen], DRAFT_LENGTH) for run in (first, other))
        gains.append(b - a)
    gains.sort()
    return [round(gains[int(DRAWS * share)], 3) for share in (0.025, 0.975)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="training's arguments, as one word with spaces")
    parser.add_argument("variants", nargs="*", help="each some arguments that replace the base's")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    options = parser.parse_args()
    first: list[HeldOut] = []
    variants = ["", *options.variants]
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = pool.map(trained, ([*options.base.split(), *each.split()] for each in variants))
        for variant, samples in zip(variants, runs, strict=True):
            first = first or samples
            figures = {
                "variant": variant,
                "acceptance_length": round(acceptance_length(samples, DRAFT_LENGTH), 3),
                "gain_ci95": gain_interval(first, samples),
            }
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
