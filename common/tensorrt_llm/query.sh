#!/usr/bin/env bash
# Regenerate assistant turns with TensorRT-LLM. Options: --help.
# shellcheck source=common/step.sh
source "$(dirname -- "$0")/../step.sh"
run_step common/tensorrt_llm/query.sh "$@"
