"""What a training run leaves behind."""

import json


def metrics(folder, name):
    lines = map(json.loads, (folder / "train/metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[name] for line in lines if name in line}
