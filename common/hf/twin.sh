#!/usr/bin/env bash
# Build the twin for a rehearsal. Options: --help.
# shellcheck source=common/step.sh
source "$(dirname -- "$0")/../step.sh"
run_step common/hf/twin.sh "$@"
