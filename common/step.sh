# shellcheck shell=bash
# Sourced by every entry script: find the code, and hand over to Python.
set -euo pipefail

# run_step SCRIPT ARGUMENT...: SCRIPT is the caller's name in steps/table.py.
run_step() {
    local code
    code=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
    export PYTHONPATH=$code${PYTHONPATH:+:$PYTHONPATH}
    export PYTHONUNBUFFERED=1 PYTHONIOENCODING=utf-8:backslashreplace
    # -P keeps the working folder, which may hold another `common`, off the import path.
    exec "${DRAFTLINE_PYTHON:-python3}" -P -m common.steps "$@"
}
