"""Try a run's weights on the Hub before any work starts: `python -m common.steps.reach`.

It exits with 0, with 75 after a failure that may pass, or with 1 and the cause.
"""

import argparse
import os
import sys
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError

from ..errors import StepError
from ..hub import lasting_reason, raise_if_transient
from ..runtime.context import JobContext
from ..runtime.lifecycle import exit_status_of
from ..targets.download import download_adapter
from ..targets.revisions import pinned


def reach_model(name: str) -> None:
    """Fetch `config.json`, which is private or gated whenever the weights are."""
    if Path(name).exists():
        return

    def commit_of(revision: str | None) -> str:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name

    try:
        commit_of(pinned(name, commit_of))
    except RemoteEntryNotFoundError:
        raise StepError("model-not-found", f"{name} has no config.json on the Hub") from None
    # The client's errors have no common base.
    except Exception as error:
        raise_if_transient(error, name)
        raise StepError(
            "model-not-loaded",
            f"{name} is no folder, and the Hub did not give it: {lasting_reason(error)}",
        ) from None
    print(f"the model {name} can be read")


def _reach_all(models: list[str], adapters: list[str]) -> None:
    for name in models:
        reach_model(name)
    for name in adapters:
        download_adapter(name)
        print(f"the adapter {name} can be read")


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", default=[], metavar="HUB_ID")
    parser.add_argument("--adapter", action="append", default=[], metavar="HUB_ID")
    given = parser.parse_args(words)
    job = JobContext.from_environment(os.environ)
    return exit_status_of(job, partial(_reach_all, given.model, given.adapter))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
