# shellcheck shell=bash disable=SC2154
# What a stock container lacks: a kept image, a writable home, and caches that outlast the job.
# `prepare_container` runs on the batch host, and `enter_container` inside.

# The login shell's values of these name things that a container needs, so they are mounted.
readonly HUB_FOLDERS=(HF_HOME HF_HUB_CACHE)
readonly CERTIFICATES=(SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE PIP_CERT)
# Each of these is dropped inside the container, unless it names a writable folder there.
readonly WRITABLE_FOLDERS=(
    TMPDIR TMP TEMP XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME XDG_STATE_HOME XDG_RUNTIME_DIR
    HF_DATASETS_CACHE HF_MODULES_CACHE HF_XET_CACHE TORCH_HOME TORCH_EXTENSIONS_DIR
    TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR VLLM_CACHE_ROOT FLASHINFER_WORKSPACE_BASE
    CUDA_CACHE_PATH PIP_CACHE_DIR UV_CACHE_DIR
)

is_writable_folder() { [[ -d $1 && -w $1 ]]; }

# Each user has a closed folder in cache_dir, because it holds compiled code and gated weights.
make_cache() {
    export DRAFTLINE_CACHE=$cache_dir/uid-$UID
    if [[ ! -d $cache_dir ]] && mkdir -p "$cache_dir"; then
        # Whoever may keep runs beside it may keep a cache in it.
        chmod --reference="$cache_dir/.." "$cache_dir" || true
    fi
    if ! (umask 077 && mkdir -p "$DRAFTLINE_CACHE/home"); then
        echo "error[missing-mount]: cannot write to $cache_dir; set cache_dir in the profile" >&2
        end_element 1
    fi
    if [[ ${shared:-} ]]; then require_own "$DRAFTLINE_CACHE"; fi
}

# Whether the container already has something at this path.
is_mounted() {
    local target
    for target in "${mount_targets[@]}"; do
        if [[ $1/ == "${target%/}"/* ]]; then return 0; fi
    done
    return 1
}

# Whether a path can be added as a mount. The runtimes split at, or expand, other characters.
can_be_mounted() { [[ $1 =~ ^/[[:alnum:]_./+=@-]+$ ]] && ! is_mounted "$1"; }

# add_mount PATH [:ro]. Slurm hands pyxis only the last --container-mounts, so that one grows.
add_mount() {
    local mount=$1:$1${2:-} at
    mount_targets+=("$1")
    if [[ $runtime == apptainer ]]; then
        container=("${container[@]:0:${#container[@]}-1}" "--bind=$mount" "${container[-1]}")
        return
    fi
    for at in "${!srun_flags[@]}"; do
        if [[ ${srun_flags[at]} == --container-mounts=* ]]; then srun_flags[at]+=,$mount; fi
    done
}

# A folder may lie on a disk of each node's own, and a mount's source must exist on all of them.
make_on_all_nodes() {
    mkdir -p "$1" 2>/dev/null || return 1
    if ((DRAFTLINE_NODES > 1)); then
        srun --ntasks="$DRAFTLINE_NODES" --ntasks-per-node=1 mkdir -p "$1"
    fi
}

mount_named_paths() {
    local name path
    for name in "${HUB_FOLDERS[@]}"; do hub_folders+=("${!name:-}"); done
    for path in "${hub_folders[@]}"; do
        if can_be_mounted "$path" && make_on_all_nodes "$path"; then add_mount "$path"; fi
    done
    for name in "${CERTIFICATES[@]}"; do
        path=${!name:-}
        if [[ -f $path ]] && can_be_mounted "$path"; then add_mount "$path" :ro; fi
    done
}

# `hf auth login` leaves the token in the user's home, where a container does not look.
pass_on_hub_token() {
    local cache=${XDG_CACHE_HOME:-${HOME:-}/.cache}
    local file=${HF_TOKEN_PATH:-${HF_HOME:-$cache/huggingface}/token}
    if [[ -z ${HF_TOKEN:-} && -r $file ]]; then
        HF_TOKEN=$(<"$file")
        export HF_TOKEN
    fi
}

# Gives the same for one folder, whether the host or a container looks at it.
folder_identity() { stat --dereference --format=%d:%i "$1" 2>/dev/null || true; }

prepare_container() {
    make_cache
    mount_named_paths
    pass_on_hub_token
    DRAFTLINE_HOST_HOME=$(folder_identity "${HOME:-}")
    export DRAFTLINE_HOST_HOME
    unset ${host_variables[@]+"${host_variables[@]}"}
}

# The first of the image's copies that exists: the one that `fetch` staged, or the preflight's.
find_image_copy() {
    if [[ -f $staged_image && -r $staged_image ]]; then
        echo "$staged_image"
    elif has_kept_image; then
        kept_image_path
    fi
}

# In a shared run, another user may have put a file there.
has_kept_image() {
    local file
    file=$(kept_image_path)
    [[ -f $file && -r $file ]] && [[ -O $file || ! ${shared:-} ]]
}

kept_image_path() {
    if [[ $kept_image == /* ]]; then
        echo "$kept_image"
    else
        echo "$DRAFTLINE_CACHE/$kept_image"
    fi
}

# Import the image into a file, unless another job has done so while this one waited for the lock.
import_image() (
    file=$(kept_image_path)
    mkdir -p "${file%/*}" || exit
    exec 9>"$file.lock" || exit
    # Some shared file systems have no locks. Two jobs then import, and the last rename wins.
    if flock 9 2>/dev/null; then rm -f "$file".*.partial; fi
    if has_kept_image; then exit 0; fi
    umask go-w
    partial=$file.$HOSTNAME.$$.partial
    say "importing $image_uri into $file"
    # Both programs keep the layers, by default in the user's home. enroot retries nothing.
    export XDG_CACHE_HOME=$DRAFTLINE_CACHE/home/.cache
    export APPTAINER_CACHEDIR=${APPTAINER_CACHEDIR:-$XDG_CACHE_HOME/apptainer}
    export ENROOT_TRANSFER_RETRIES=${ENROOT_TRANSFER_RETRIES:-5}
    # The login node's runtime folder does not exist on a compute node.
    if ! is_writable_folder "${XDG_RUNTIME_DIR:-}"; then
        export XDG_RUNTIME_DIR=$DRAFTLINE_CACHE/run
    fi
    trap 'rm -f "$partial"' EXIT
    if [[ $runtime == apptainer ]]; then
        apptainer pull "$partial" "$image_uri" || exit
    else
        enroot import --output "$partial" "$image_uri" || exit
    fi
    mv -f "$partial" "$file"
)

use_image() {
    local at
    if [[ $runtime == apptainer ]]; then
        container[-1]=$1
        return
    fi
    for at in "${!srun_flags[@]}"; do
        if [[ ${srun_flags[at]} == --container-image=* ]]; then
            srun_flags[at]=--container-image=$1
            return
        fi
    done
}

# Start the container from a copy of its image, if there is one. Fails if an import fails.
choose_image() {
    local file
    if [[ -z $image_uri ]]; then return 0; fi
    file=$(find_image_copy)
    if [[ -z $file && $imports_image ]]; then
        import_image || return
        file=$(find_image_copy)
    fi
    if [[ $file ]]; then use_image "$file"; fi
}

choose_temporary_folder() {
    local folder
    if [[ ${TMPDIR:-} ]] || is_writable_folder /tmp; then return; fi
    # A short path comes first, since vLLM puts sockets there.
    for folder in /var/tmp /dev/shm "$DRAFTLINE_CACHE/home"; do
        if is_writable_folder "$folder"; then
            export TMPDIR=$folder
            return
        fi
    done
}

# The task's own `environment` is exported after this, and so has the last word.
enter_container() {
    local name home=$DRAFTLINE_CACHE/home
    for name in "${WRITABLE_FOLDERS[@]}"; do
        if ! is_writable_folder "${!name:-}"; then unset "$name"; fi
    done
    # A Hub cache may be read-only, and an image may bring its own.
    for name in "${HUB_FOLDERS[@]}"; do
        if is_mounted "${!name:-none}"; then mkdir -p "${!name}" 2>/dev/null || true; fi
        if [[ ! -d ${!name:-} ]]; then unset "$name"; fi
    done
    choose_temporary_folder
    # Where the site mounts the user's home it stays, with pip's settings and W&B's login in it.
    if [[ $(folder_identity "${HOME:-}") != "$DRAFTLINE_HOST_HOME" || ! -w ${HOME:-} ]]; then
        export HOME=$home
    fi
    export XDG_CACHE_HOME=${XDG_CACHE_HOME:-$home/.cache}
    export HF_HOME=${HF_HOME:-$DRAFTLINE_CACHE/huggingface}
    # These three look in the home, whatever XDG_CACHE_HOME says.
    export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$XDG_CACHE_HOME/triton}
    export CUDA_CACHE_PATH=${CUDA_CACHE_PATH:-$XDG_CACHE_HOME/cuda}
    export FLASHINFER_WORKSPACE_BASE=${FLASHINFER_WORKSPACE_BASE:-$home}
    # Or packages in ~/.local would come before the image's.
    export PYTHONNOUSERSITE=1
}
