"""Strike runs on a real Slurm with random faults, resume them, and compare them with a sound run.

It needs root, for its cluster and its disks. It prints a line of JSON for each seed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from tests.campaign.campaign import campaign

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=200)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--workers", type=int, default=8, help="runs side by side")
given = parser.parse_args()
folder, wrong = Path(tempfile.mkdtemp(prefix="draftline-campaign.")), []
print(f"each seed's log is in {folder}", file=sys.stderr)
for result in campaign(folder, range(given.first, given.first + given.seeds), given.workers):
    print(json.dumps(result), flush=True)
    if result["wrong"]:
        wrong.append(result["seed"])
print(f"{given.seeds - len(wrong)} of {given.seeds} seeds end as an undisturbed run does")
sys.exit(bool(wrong))
