#!/usr/bin/env bash
# Dump hidden states with TensorRT-LLM. Options: --help.
# shellcheck source=common/step.sh
source "$(dirname -- "$0")/../step.sh"
run_step common/eagle3/dump_offline_data.sh "$@"
