"""The CPUs and the memory that a job asks for, where neither the task nor the profile says.

Left alone, Slurm gives a job one CPU, on which a server, its workers and the step would take turns.
So a job asks for the same share of a node's CPUs and memory as of its GPUs.
"""

from .settings import Profile, SlurmConfig

# For a node of unknown size. Common nodes have more than this for each GPU.
_CPUS_PER_GPU = 8
_GB_PER_GPU = 48
_USUAL_GPUS_PER_NODE = 8
ALL_MEMORY = "0"


def is_in_profiles_partition(config: SlurmConfig, profile: Profile) -> bool:
    """Whether what the profile says of nodes and limits holds for this task."""
    return None in (config.partition, profile.partition) or config.partition == profile.partition


def _share_of(total: float | None, gpus: int, node_gpus: int | None, per_gpu: int) -> int:
    if total and node_gpus:
        return max(int(total * min(gpus / node_gpus, 1)), 1)
    if total:
        return max(min(int(total), gpus * per_gpu), 1)
    return gpus * per_gpu


def with_share(config: SlurmConfig, profile: Profile, processes: int) -> SlurmConfig:
    """`config`, with `mem` and `cpus_per_task` settled for that many processes on each node."""
    if not is_in_profiles_partition(config, profile):
        profile = Profile()
    given = config.sbatch_args
    is_exclusive = profile.whole_nodes or given.get("exclusive") == "true"
    node_gpus = profile.gpus_per_node
    if config.gpus_per_node is None:
        # It asks for no GRES, and takes all the GPUs that it finds.
        gpus, is_whole = node_gpus or 1, True
    else:
        # A task without GPUs gets the share of one.
        gpus = max(config.gpus_per_node, 1)
        is_whole = is_exclusive or gpus >= (node_gpus or _USUAL_GPUS_PER_NODE)

    update: dict[str, object] = {}
    if profile.whole_nodes:
        update["sbatch_args"] = {"exclusive": "true"} | given
    if config.mem is None and not given.keys() & {"mem-per-cpu", "mem-per-gpu"}:
        update["mem"] = ALL_MEMORY
        if not is_whole:
            update["mem"] = f"{_share_of(profile.mem_gb_per_node, gpus, node_gpus, _GB_PER_GPU)}G"
    if config.cpus_per_task is None and not given.keys() & {"cpus-per-gpu", "cpus-per-task"}:
        cpus = _share_of(profile.cpus_per_node, gpus, node_gpus, _CPUS_PER_GPU)
        if is_whole and profile.cpus_per_node:
            cpus = profile.cpus_per_node
        # An exclusive job has all of a node's CPUs without knowing their number.
        if profile.cpus_per_node or not is_exclusive:
            update["cpus_per_task"] = max(cpus // processes, 1)
    return config.model_copy(update=update)
