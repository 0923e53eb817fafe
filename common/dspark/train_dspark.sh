#!/usr/bin/env bash
# Train and export a DSpark draft. Options: --help.
# shellcheck source=common/step.sh
source "$(dirname -- "$0")/../step.sh"
run_step common/dspark/train_dspark.sh "$@"
