#!/usr/bin/env bash
# Regenerate assistant turns with SGLang. Options: --help.
# shellcheck source=common/step.sh
source "$(dirname -- "$0")/../step.sh"
run_step common/sglang/query.sh "$@"
