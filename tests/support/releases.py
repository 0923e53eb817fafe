"""Ask the source of an engine's release, which tests/cluster/engine-sources has unpacked."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import ROOT

FOLDER = os.environ.get("DRAFTLINE_TEST_RELEASES")


def releases(engine):
    """Parameters for a fixture: the folder of each release. Its tests stay on one worker."""
    found = sorted(Path(FOLDER).glob(f"{engine}-*")) if FOLDER else []
    if not found:
        skip = pytest.mark.skip(reason=f"needs the source of {engine}: see docs/development.md")
        return [pytest.param(None, id="none", marks=skip)]
    return [
        pytest.param(path, id=path.name, marks=pytest.mark.xdist_group(path.name)) for path in found
    ]


def version_of(release):
    return tuple(int(number) for number in release.name.partition("-")[2].split(".")[:2])


def probe(script, release, cases, programs, folder):
    """Run a script of tests/contracts/probes on the release, and give its answer to each case."""
    (folder / "cases.json").write_text(json.dumps(cases))
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    environment["PYTHONPATH"] = f"{release}:{release.parent / 'packages'}"
    script = ROOT / "tests/contracts/probes" / script
    command = [programs / "python", script, "cases.json", "answers.json"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "answers.json").read_text())
