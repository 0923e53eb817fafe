# shellcheck shell=bash disable=SC2154
# The life of one array element. Each job script sets a few variables, defines `work`, and
# sources this. It is shell because a batch host may have no Python outside the container.
#
#   SCRIPT [INDEX]   run the element on this machine
#   SCRIPT --slurm   the batch shell: start srun, pass on the warning, requeue
#   SCRIPT --node    one process, inside the container
#   SCRIPT --judge   print the cause of the element's failure, if a retry can help

readonly RETRY_STATUS=75
# How long an element waits for a controller that does not take its requeue.
readonly REQUEUE_SECONDS=1800

# shellcheck source-path=SCRIPTDIR source=container.sh
source "$run/jobs/lib/container.sh"

say() { echo "draftline: $*" >&2; }

# A folder of code in a shared place, which another user may have made first.
require_own() {
    if [[ ! -O $1 ]]; then
        echo "error[code-changed]: $1 belongs to another user" >&2
        exit 1
    fi
}

use_python() {
    export DRAFTLINE_PYTHON=$1
    [[ $1 != */* ]] || export PATH=${1%/*}:$PATH
}

# require_secrets NAME...: those that the command names in its arguments, and fills in itself.
require_secrets() {
    local name
    for name in "$@"; do
        [[ ${!name:-} ]] || { say "$name: is not set" && exit 1; }
    done
    export DRAFTLINE_SECRETS=$*
}

# The first job to ask for these installs them. In a container, that is the preflight.
install_requirements() {
    local installed folder=$run/packages
    if [[ ${shared:-} ]]; then
        mkdir -p "$folder"
        folder+=/$attempt
        (umask go-w && mkdir -p "$folder")
        require_own "$folder"
    fi
    installed=$(umask go-w && "$DRAFTLINE_PYTHON" "$run/jobs/lib/install.py" "$folder" "$attempt" "$@")
    export PYTHONPATH=$installed/lib${PYTHONPATH:+:$PYTHONPATH} PATH=$installed/scripts:$PATH
}

# Steps share out work by an element's place in the whole array, whatever its indices are.
begin_element() {
    local place=0
    while [[ ${indices[place]} != "$1" ]]; do
        ((++place < ${#indices[@]})) || { say "$task has no element $1"; exit 2; }
    done
    state=$run/state/$task.$attempt.$1
    export DRAFTLINE_INDEX=$1 DRAFTLINE_ELEMENT=$place DRAFTLINE_ELEMENTS=${#indices[@]}
    export DRAFTLINE_STOP_FILE=$state.stop DRAFTLINE_SAVED_FILE=$state.saved
    export DRAFTLINE_RETRY_FILE=$state.retry DRAFTLINE_PROGRESS_FILE=$state.progress
    log=$run/logs/$task.$attempt.$1.log
    rm -f "$state".{stop,saved,retry,exit,ended}
    note_time start
    trap 'note_time end' EXIT
    # By this, the element's nodes know each other, and its server knows its client.
    DRAFTLINE_JOB_KEY=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
    export DRAFTLINE_JOB_KEY
}

# For the run's GPU hours. A full disk must not keep the element from saying so.
note_time() { echo "$1 $(date +%s)" 2>/dev/null >>"$state.started" || true; }

# end_element STATUS [REASON]
end_element() {
    echo "${EPOCHREALTIME:-$(date +%s)}" >"$state.ended"
    echo "$*" >"$state.exit.tmp"
    mv "$state.exit.tmp" "$state.exit"
    exit "$1"
}

# Below the range that the kernel hands out, and not in use on this, the head node.
free_port() {
    local port
    while port=$((10000 + RANDOM % 10000)); do
        grep -qsi "$(printf ':%04X ' "$port")" /proc/net/tcp /proc/net/tcp6 || break
    done
    echo "$port"
}

# judge PYTHON: fails if that is no Python of 3.11 or later.
judge() {
    PYTHONPATH=$run/code "$1" -P -m common.failures \
        "$run/logs/$task.$attempt.$DRAFTLINE_INDEX.log" 2>/dev/null
}

# Why the failed step deserves another start, or nothing. The container is the last resort.
transient_failure() {
    ((max_retries)) || return 0
    # torchrun hides its ranks' exit statuses, so a step also asks for a retry by a file.
    if [[ $status == "$RETRY_STATUS" || -e $state.retry ]]; then
        echo "retry requested"
    elif ! judge "$python" && ! judge python3 && [[ ${DRAFTLINE_UNDER_SRUN:-} ]]; then
        srun "${srun_flags[@]}" --nodes=1 --ntasks=1 --ntasks-per-node=1 \
            ${container[@]+"${container[@]}"} bash "$0" --judge 2>/dev/null || true
    fi
}

# count_retry FAULT: or give up, after max_retries.
count_retry() {
    retries=0
    [[ ! -e $state.retries ]] || retries=$(<"$state.retries")
    if ((retries >= max_retries)); then
        say "$1, and the element has used its $max_retries retries"
        end_element "$status"
    fi
    echo $((++retries)) >"$state.retries"
    say "$1 may pass; retry $retries of $max_retries"
}

run_here() {
    local status fault
    export DRAFTLINE_NODES=1 DRAFTLINE_NODE_RANK=0 DRAFTLINE_RANK=0 DRAFTLINE_HEAD=127.0.0.1
    while true; do
        begin_element "${1:-${indices[0]}}"
        DRAFTLINE_PORT=$(free_port) status=0 fault=''
        export DRAFTLINE_PORT
        if [[ ${runtime:-} ]]; then
            prepare_container
            choose_image || true
        fi
        ${container[@]+"${container[@]}"} bash "$0" --node || status=$?
        ((status < 128)) || say "$task was killed by signal $((status - 128))"
        # Run by hand, the element writes to a terminal, and its log is that of another start.
        [[ $status == 0 || -e $state.stop || ! $log -ef /dev/fd/2 ]] || fault=$(transient_failure)
        [[ $fault ]] || end_element "$status"
        count_retry "$fault"
        note_time end
        sleep $((retries * retries))
        say "$task starts again"
    done
}

run_node() {
    if [[ ${DRAFTLINE_UNDER_SRUN:-} ]]; then
        export DRAFTLINE_NODE_RANK=$SLURM_NODEID DRAFTLINE_RANK=$SLURM_PROCID
        export DRAFTLINE_PROCESSES=$SLURM_NTASKS
    fi
    work
}

# The step stops at its next finished part or step. If that comes too late, cut it off while a
# requeue is still possible, but only if this start saved something: else it may as well go on.
warn_step() {
    [[ ! $warned ]] || return 0
    warned='time limit'
    say "the time limit is near; telling the step to stop"
    : >"$state.stop"
    sleep $((warning_seconds - 15)) &
    timer=$!
}

await_step() {
    while kill -0 "$step" 2>/dev/null; do
        if [[ $timer ]] && ! kill -0 "$timer" 2>/dev/null && [[ -e $state.saved ]]; then
            timer='' cut=yes
            say "the step has not stopped in time; ending it"
            kill "$step" 2>/dev/null || true
        fi
        sleep 0.2 &
        wait $! || true
    done
    wait "$step" || status=$?
    [[ -z $timer ]] || kill "$timer" 2>/dev/null || true
}

# requeue REASON: or give up, after max_requeues.
requeue() {
    if ((restarts >= max_requeues)); then
        say "$1, and the element has used its $max_requeues requeues"
        end_element "$status" "$1"
    fi
    say "$1; requeue $((restarts + 1)) of $max_requeues"
    local said pause=1 deadline=$((SECONDS + REQUEUE_SECONDS))
    # TERM means that Slurm has taken a requeue after all, or that the job was cancelled.
    until said=$(scontrol requeue "$element" 2>&1) || [[ $ended ]]; do
        say "the requeue failed: $said"
        if ((SECONDS > deadline)) || [[ $said =~ disabled|denied|Invalid\ job|Only\ batch ]]; then
            end_element "$status" "$1"
        fi
        sleep "$pause" &
        wait $! || true
        pause=$((pause < 16 ? pause * 2 : 30))
    done
    exit "$RETRY_STATUS"
}

retry_or_end() {
    local fault
    fault=$(transient_failure)
    [[ $fault && ! $ended ]] || end_element "$status"
    count_retry "$fault"
    requeue "$fault"
}

# After a failed import that a retry cannot help, srun has its own try: the site may have given
# the runtime another way to import than the one that a job has.
start_container() {
    local fault
    prepare_container
    if choose_image; then return; fi
    status=1
    fault=$(judge "$python" || judge python3 || true)
    if [[ $fault && ! $ended ]] && ((max_retries)); then
        count_retry "$fault"
        requeue "$fault"
    fi
    status=0
    say "no copy of the image was kept, so each job imports it"
}

run_batch() {
    local status=0 step timer='' warned='' cut='' ended='' job='' restarts=${SLURM_RESTART_COUNT:-0}
    # Never SLURM_JOB_ID: for one element it is the array's id, and would requeue them all.
    local element=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    trap warn_step USR2
    trap 'ended=yes' TERM
    begin_element "$SLURM_ARRAY_TASK_ID"
    if [[ -e $run/state/withdrawn.$attempt ]]; then
        say "this submission was withdrawn"
        end_element 1 withdrawn
    fi
    # After a node's failure, Slurm itself requeues the element, and would for ever.
    if ((restarts > max_requeues)); then
        say "requeued by Slurm, and the element has used its $max_requeues requeues"
        end_element 1 requeued
    fi
    DRAFTLINE_HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    DRAFTLINE_PORT=$(free_port)
    export DRAFTLINE_HEAD DRAFTLINE_PORT DRAFTLINE_NODES=$SLURM_JOB_NUM_NODES DRAFTLINE_UNDER_SRUN=1
    say "job $element starts on $SLURM_JOB_NODELIST"
    if [[ ${runtime:-} ]]; then start_container; fi
    srun "${srun_flags[@]}" ${container[@]+"${container[@]}"} bash "$0" --node &
    step=$!
    await_step

    [[ $status == 0 || ! -e $state.retry ]] || status=$RETRY_STATUS
    [[ $status == 0 ]] || job=$(scontrol show job "$element" 2>/dev/null) || true
    # Slurm may end the step a moment before it tells this shell.
    if [[ $ended || $job =~ [[:space:]]JobState=(CANCELLED|COMPLETING) ]]; then
        end_element $((status ? status : 143)) "${warned:-cancelled}"
    elif [[ $job =~ [[:space:]]PreemptTime=[0-9] ]]; then
        requeue preempted
    elif [[ $status == 0 ]]; then
        end_element 0
    elif [[ ! $warned ]] || [[ $status != "$RETRY_STATUS" && ! $cut ]]; then
        retry_or_end
    elif [[ -e $state.saved ]]; then
        requeue "time limit"
    else
        say "time limit, with no work saved since the element started; raise slurm_config.time"
        end_element "$status" "time limit"
    fi
}

main() {
    case ${1:-} in
    --slurm) run_batch ;;
    --node) run_node ;;
    --judge) judge "$python" ;;
    *) run_here "$@" ;;
    esac
}
