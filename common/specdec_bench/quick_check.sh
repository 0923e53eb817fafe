#!/usr/bin/env bash
# Benchmark a draft. Options: --help.
# shellcheck source=common/step.sh
source "$(dirname -- "$0")/../step.sh"
run_step common/specdec_bench/quick_check.sh "$@"
