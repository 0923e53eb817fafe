#!/usr/bin/env bash
# Check a container before any task starts in it: preflight.sh PATH... -- PACKAGE...
set -euo pipefail

failed=0
problem() {
    echo "error[$1]: $2" >&2
    failed=1
}

[[ -w $DRAFTLINE_SCRATCH ]] || problem missing-mount "cannot write to $DRAFTLINE_SCRATCH"
while [[ $1 != -- ]]; do
    [[ -e $1 ]] || problem missing-mount "$1 does not exist in the container"
    shift
done
shift

if (($#)); then
    if "$DRAFTLINE_PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        for package; do
            "$DRAFTLINE_PYTHON" -P -c "import $package" ||
                problem missing-package "the container lacks $package; name it in the task's reqs"
        done
    else
        problem missing-package "the container has no Python 3.11 or newer as $DRAFTLINE_PYTHON"
    fi
fi
((failed)) || echo "the container has all mounts and packages"
exit "$failed"
