#!/usr/bin/env bash
# Check a container before any task starts in it: preflight.sh PATH... -- CHECK... -- SOURCE...
# The paths must exist. The checks are preflight.py's arguments; with none, no Python is needed.
# The sources are what the tasks will read from the Hub.
set -euo pipefail

failed=0
problem() {
    echo "error[$1]: $2" >&2
    failed=1
}

# A folder's mode says nothing of a read-only mount or a full quota, so this writes a file.
can_write() {
    local file
    mkdir -p "$1" && file=$(mktemp -p "$1" .preflight.XXXXXX) && echo >"$file" && rm "$file"
}

for folder in "$DRAFTLINE_SCRATCH" "$HOME" "$XDG_CACHE_HOME" "$TRITON_CACHE_DIR" "${TMPDIR:-/tmp}"; do
    can_write "$folder" || problem missing-mount "cannot write to $folder"
done
# A read-only Hub cache that holds the model is enough.
for folder in "$HF_HOME" "${HF_HUB_CACHE:-$HF_HOME}"; do
    if can_write "$folder" 2>/dev/null; then
        continue
    elif [[ -d $folder ]]; then
        echo "warning: the Hub's cache $folder is read-only, so jobs can download nothing" >&2
    else
        problem missing-mount "cannot write to $folder"
    fi
done

while [[ $1 != -- ]]; do
    [[ -e $1 ]] || problem missing-mount "$1 does not exist in the container"
    shift
done
shift
checks=()
while [[ $1 != -- ]]; do
    checks+=("$1")
    shift
done
shift

if ((${#checks[@]})) && ! "$DRAFTLINE_PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    problem missing-package "the container has no Python 3.11 or newer as $DRAFTLINE_PYTHON"
fi
if ((failed)); then exit 1; fi
library=${BASH_SOURCE[0]%/*}
if ((${#checks[@]})); then "$DRAFTLINE_PYTHON" -P "$library/preflight.py" "${checks[@]}"; fi
# A resumed run keeps its own code, which may not have this module.
code=$library/../../code
if (($#)) && [[ -f $code/common/steps/reach.py ]]; then
    PYTHONPATH=$code${PYTHONPATH:+:$PYTHONPATH} "$DRAFTLINE_PYTHON" -P -m common.steps.reach "$@"
fi
echo "the container has all mounts and packages"
