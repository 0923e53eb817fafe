#!/usr/bin/env bash
# Train and export a DFlash draft. Options: --help.
# shellcheck source=common/step.sh
source "$(dirname -- "$0")/../step.sh"
run_step common/dflash/train_dflash.sh "$@"
