"""Run a user's Python script with secrets in its arguments: with_secrets.py SCRIPT ARGUMENT...

They are filled in here, within the process, where `ps` does not show them.
"""

import os
import runpy
import sys


def filled_in(word: str) -> str:
    """`word`, with the value of each secret that it names as `<<env.NAME>>`."""
    for name in os.environ.get("DRAFTLINE_SECRETS", "").split():
        word = word.replace(f"<<env.{name}>>", os.environ[name])
    return word


if __name__ == "__main__":
    sys.argv = list(map(filled_in, sys.argv[1:]))
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
