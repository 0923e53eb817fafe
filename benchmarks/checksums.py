"""What checking its states costs training's feed: one dump, read with and without checksums.

The states are 4096 wide, as those of an 8B model, and lie in the page cache, which is the worst
case: from a disk the feed takes longer, and the check does not. Prints one line of JSON.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from common.formats.conversations import Tokens
from common.formats.manifest import Manifest
from common.formats.names import FINAL, layer_name
from common.formats.parts import PartFolder
from common.samples import stored
from common.samples.batch import Batch

STATES = [*map(layer_name, (2, 18, 33)), FINAL]
SAMPLES_IN_A_BATCH = 4


def random_dump(root: Path, samples: int, tokens: int, hidden: int) -> stored.StoredSamples:
    manifest = Manifest("hidden-states", {}, [0], {"rows": samples, "part_size": samples})
    folder = PartFolder.create(root, manifest)
    states = {name: torch.randn(tokens, hidden).bfloat16() for name in STATES}
    with folder.publishing(0, {}) as path, path.open("wb") as stream:
        sample = Tokens([0] * tokens, [1] * tokens)
        writer = stored.PartWriter(stream, [sample] * samples, range(samples))
        for number in range(samples):
            writer.write(number, states)
    return stored.StoredSamples(folder, [0], STATES, tokens)


def seconds_to_feed(source: stored.StoredSamples) -> float:
    numbers, began = range(len(source.index.lengths)), time.perf_counter()
    for first in numbers[::SAMPLES_IN_A_BATCH]:
        batch = Batch.of(source.read(numbers[first : first + SAMPLES_IN_A_BATCH]))
        if torch.cuda.is_available():
            batch.to(torch.device("cuda"))
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=15)
    given, rounds = parser.parse_args(), []
    # The feed has one thread.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        source = random_dump(Path(folder), given.samples, given.tokens, given.hidden)
        for _ in range(given.rounds):
            checked = seconds_to_feed(source)
            with mock.patch.object(stored, "_check_rows", return_value=None):
                rounds.append((checked, seconds_to_feed(source)))
    gigabytes = given.samples * given.tokens * given.hidden * len(STATES) * 2 / 1e9
    shares = [1 - plain / checked for checked, plain in rounds]
    figures = {
        "gb_per_s": gigabytes / statistics.median(checked for checked, _ in rounds),
        "share_of_feed": statistics.median(shares),
        "least_share": min(shares),
        "most_share": max(shares),
    }
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
