"""The text that sbatch gets for a job, from submitit. It needs no Slurm."""

import re

from submitit import SlurmExecutor

from .jobs import Job
from .seals import start_line
from .settings import SlurmConfig

# The directives whose SBATCH_* variable is not named after them.
_VARIABLES = {
    "time": "TIMELIMIT",
    "array": "ARRAY_INX",
    "mem": "MEM_PER_NODE",
    "segment": "SEGMENT_SIZE",
    "requeue": "NO_REQUEUE",
    "no-requeue": "REQUEUE",
}


class _ScriptExecutor(SlurmExecutor):
    """submitit's own jobs are pickles. These two private methods do the same for a script."""

    @classmethod
    def affinity(cls) -> int:
        """submitit would look for srun here, but the cluster may be elsewhere."""
        return 1

    def text(self, command: str) -> str:
        return self._make_submission_file_text(command, uid="")


def job_id_in(sbatch_output: str) -> str:
    return _ScriptExecutor._get_job_id_from_submission_command(sbatch_output)


def sbatch_command(job: Job) -> list[str]:
    """sbatch lets its input variables override a script, so unset those that would."""
    directives = re.findall(r"^#SBATCH --([\w-]+)", sbatch_text(job), re.MULTILINE)
    names = (_VARIABLES.get(name, name.upper().replace("-", "_")) for name in directives)
    return ["env", *(word for name in names for word in ("-u", f"SBATCH_{name}")), "sbatch"]


def _mail(config: SlurmConfig) -> dict[str, str]:
    events = config.mail_type or (config.mail_user and "END,FAIL")
    wanted = {"mail-user": config.mail_user, "mail-type": events and events.upper()}
    return {name: value for name, value in wanted.items() if value}


def sbatch_text(job: Job) -> str:
    """The batch script. Dependencies go on sbatch's command line, once their ids are known."""
    config = job.config
    directives: dict[str, object] = {
        "array": str(job.elements),
        "output": f"{job.folder.replace('%', '%%')}/{job.paths.log('%a')}",
        "chdir": job.folder,
        "export": "ALL",
        "kill-on-invalid-dep": "yes",
        # To the batch shell only: the signal would kill torchrun and servers.
        "signal": f"B:USR2@{config.warning}",
    }
    if config.requeue:
        directives["requeue"] = True
    else:
        directives["no-requeue"] = True
    if config.segment:
        directives["segment"] = config.segment
    directives |= _mail(config)
    # submitit writes True as a bare flag.
    directives |= {name: value == "true" or value for name, value in config.sbatch_args.items()}
    executor = _ScriptExecutor("/")
    executor.update_parameters(
        job_name=job.title,
        nodes=config.nodes,
        ntasks_per_node=job.processes_per_node,
        gpus_per_node=config.gpus_per_node or None,
        cpus_per_task=config.cpus_per_task,
        time=config.time,
        mem=config.mem,
        account=config.account,
        partition=config.partition,
        qos=config.qos,
        constraint=config.constraint,
        wckey=None,
        use_srun=False,
        stderr_to_stdout=True,
        additional_parameters=directives,
    )
    return executor.text(f"{start_line(job)} --slurm")
