#!/usr/bin/env python3
"""draftline's command line: `uv run launch.py --help`."""

from pipelines.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
