# A cluster profile. Every key is optional. `launch.py site NAME` writes one for your own cluster,
# which you then name with --cluster NAME.

# Leave these two out when you launch on the login node itself.
host: login.example.com
login_setup: module load slurm

account: research
partition: batch
max_time: "24:00:00"

# A job asks for the same share of a node's CPUs and memory as of its GPUs.
gpus_per_node: 4
cpus_per_node: 144
mem_gb_per_node: 900

# The dry run checks that each engine fits these.
gpu_type: b200
gpu_memory_gb: 192

# All nodes must see both.
job_dir: /shared/draftline/runs
hf_local: /shared/models

container_runtime: pyxis
mounts: [/shared/datasets]

# Variables that every task needs on this cluster.
# environment: {NCCL_SOCKET_IFNAME: eth0}

# If the nodes have no network, and if teammates should be able to resume your runs.
# offline: true
# group_writable: true
