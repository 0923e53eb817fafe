#!/usr/bin/env bash
# Regenerate assistant turns with vLLM. Options: --help.
# shellcheck source=common/step.sh
source "$(dirname -- "$0")/../step.sh"
run_step common/vllm/query.sh "$@"
