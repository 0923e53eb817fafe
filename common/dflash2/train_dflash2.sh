#!/usr/bin/env bash
# Train and export a DFlash 2 draft. Options: --help.
# shellcheck source=common/step.sh
source "$(dirname -- "$0")/../step.sh"
run_step common/dflash2/train_dflash2.sh "$@"
