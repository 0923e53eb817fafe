#!/usr/bin/env bash
# Train and export an MTP head or a Gemma 4 assistant. Options: --help.
# shellcheck source=common/step.sh
source "$(dirname -- "$0")/../step.sh"
run_step common/mtp/train_mtp.sh "$@"
