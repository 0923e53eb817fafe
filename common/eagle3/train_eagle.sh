#!/usr/bin/env bash
# Train and export an EAGLE3 draft. Options: --help.
# shellcheck source=common/step.sh
source "$(dirname -- "$0")/../step.sh"
run_step common/eagle3/train_eagle.sh "$@"
