# A cluster profile. Every key is optional. Save yours as ~/.config/draftline/clusters/NAME.yaml,
# and launch with --cluster NAME.

# Leave these two out when you launch on the login node itself.
host: login.example.com
login_setup: module load slurm

account: research
partition: batch
cpus_per_task: 64

# All nodes must see both.
job_dir: /shared/draftline/runs
hf_local: /shared/models

container_runtime: pyxis
mounts: [/shared/datasets]

# If the nodes have no network, and if teammates should be able to resume your runs.
# offline: true
# group_writable: true

# The dry run holds recipes to these.
gpu_type: b200
gpu_memory_gb: 192
gpus_per_node: 4
