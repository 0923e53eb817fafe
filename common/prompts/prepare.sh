#!/usr/bin/env bash
# Prepare the prompts of a task. Arguments: that task's script, and then its own.
# shellcheck source=common/step.sh
source "$(dirname -- "$0")/../step.sh"
run_step common/prompts/prepare.sh "$@"
