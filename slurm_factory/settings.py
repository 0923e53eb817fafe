"""What a task asks of Slurm (`slurm_config`), and what a site says about itself (a profile)."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from .arrays import Array

_TIME = re.compile(r"(?:([0-9]{1,4})-)?([0-9]{1,7})(?::([0-9]{1,2}))?(?::([0-9]{1,2}))?")


def seconds_of(time: str) -> int | None:
    """A Slurm time limit in seconds; None if it is unlimited."""
    if time.upper() in ("UNLIMITED", "INFINITE"):
        return None
    match = _TIME.fullmatch(time)
    if not match:
        raise ValueError("write minutes, HH:MM:SS or DAYS-HH:MM:SS, such as 04:00:00")
    days, first, second, third = (int(number or 0) for number in match.groups())
    if match[1] or match[4]:
        return ((days * 24 + first) * 60 + second) * 60 + third or None
    return first * 60 + second or None


def _accepted_by(parse: Callable[[str], object]) -> AfterValidator:
    def check(text: str) -> str:
        parse(text)
        return text

    return AfterValidator(check)


def _like(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


def _split_at(separator: str | None) -> BeforeValidator:
    """Let one string stand for a list."""

    def split(value: object) -> object:
        if isinstance(value, str):
            return value.split(separator)
        return value

    return BeforeValidator(split)


def _joined_by_commas(value: object) -> object:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return value


# sbatch reads directives line by line, and takes a backslash for an escape.
Directive = Annotated[
    str,
    _like(r"[^\x00-\x1f\x7f\\]+", "Slurm cannot carry line breaks, tabs, backslashes or nothing"),
]
Name = Annotated[str, _like(r"[\w.,@+-]+", "use only letters, digits and . , @ + - _")]
Host = Annotated[str, _like(r"\w[\w.:@-]*", "write a host's name or address, or an ssh alias")]
Memory = Annotated[
    str, _like(r"(?i)[0-9]+([KMGT]B?)?", "write a whole number with K, M, G or T, such as 200G")
]
Mount = Annotated[
    str, _like(r"/[^:,\n]*(:/[^:,\n]*(:[\w+]+)?)?", "write /source:/target, or /source:/target:ro")
]
Mounts = Annotated[list[Mount], _split_at(",")]
_MAIL_EVENT = (
    "NONE|BEGIN|END|FAIL|REQUEUE|ALL|INVALID_DEPEND|STAGE_OUT|ARRAY_TASKS|TIME_LIMIT(_[589]0)?"
)
MailType = Annotated[
    str,
    BeforeValidator(_joined_by_commas),
    _like(rf"(?i)({_MAIL_EVENT})(,({_MAIL_EVENT}))*", "write Slurm's events, such as END,FAIL"),
]
Absolute = Annotated[str, _like(r"/[^:,\n]*", "write an absolute path, without : or ,")]
Words = Annotated[list[str], _split_at(None)]
Time = Annotated[str, _accepted_by(seconds_of)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)


class SiteSettings(Settings):
    """What a profile gives every task, and a task's `slurm_config` may replace."""

    host: Host | None = Field(None, description="Submit over ssh, on this login node.")
    port: int | None = Field(None, ge=1, le=65535, description="Its ssh port.")
    account: Name | None = Field(None, description="The account to charge.")
    partition: Name | None = Field(None, description="The partition.")
    qos: Name | None = Field(None, description="The quality of service.")
    constraint: Directive | None = Field(None, description="Features that a node must have.")
    mem: Memory | None = Field(
        None, description="Memory on each node. 0 is all of it. Default: its GPUs' share."
    )
    cpus_per_task: int | None = Field(
        None, ge=1, description="CPUs of each process that srun starts. Default: its GPUs' share."
    )
    container: Directive | None = Field(None, description="The image to run in.")
    srun_args: Words = Field([], description="More arguments for srun.")
    mail_user: Name | None = Field(None, description="The address for Slurm's mail.")
    mail_type: MailType | None = Field(
        None, description="When each job mails. Default with `mail_user`: `END,FAIL`."
    )
    sbatch_args: dict[Name, Directive] = Field(
        {}, description="More sbatch options, by name. `true` gives a bare flag."
    )


class SlurmConfig(SiteSettings):
    factory: Literal["slurm_factory"] = Field(
        "slurm_factory", alias="_factory_", description="Always `slurm_factory`."
    )
    nodes: int = Field(1, ge=1, description="Nodes of each array element.")
    gpus_per_node: int | None = Field(
        1, ge=0, description="GPUs on each node. `null` asks for none."
    )
    ntasks_per_node: int = Field(
        1, ge=1, description="Copies of your own script on each node; training ranks without GPUs."
    )
    time: Time = Field("04:00:00", description="The time limit of each element, in Slurm's forms.")
    array: Annotated[str, _accepted_by(Array.parse)] = Field(
        "0", description="The array's indices."
    )
    segment: int | None = Field(None, ge=1, description="Nodes in one NVLink segment.")
    container_mounts: Mounts = Field([], description="Mounts beside those of the profile.")
    requeue: bool = Field(
        True, description="Go on after a time limit, a preemption or a transient failure."
    )
    max_requeues: int = Field(20, ge=0, description="How often an element may start again.")
    max_retries: int = Field(
        3,
        ge=0,
        description="How many of these may follow a transient failure, such as a port in use.",
    )
    warning_seconds: int | None = Field(
        None,
        ge=20,
        le=65535,
        description="Tell the step to save its work this long before the limit. "
        "Default: a tenth of the limit, from 30 to 600.",
    )
    stall_minutes: float = Field(
        30, ge=0, le=1e6, description="Fail a step that makes no progress this long. 0 never does."
    )
    load_minutes: float = Field(120, ge=0, le=1e6, description="The same while a step is loading.")
    modelopt_install_path: str | None = Field(None, description="No effect.")
    docker_user: str | None = Field(None, description="No effect.")
    local: bool | None = Field(None, description="No effect.")

    @property
    def gpus(self) -> int:
        return self.nodes * (self.gpus_per_node or 0)

    @property
    def warning(self) -> int:
        return self.warning_seconds or min(600, max(30, (seconds_of(self.time) or 6000) // 10))


class HelperSettings(Settings):
    """What a helper job asks of Slurm, in place of what would follow from its task."""

    partition: Name | None = Field(None, description="Default: `cpu_partition`, or the task's.")
    account: Name | None = Field(None, description="Default: the task's.")
    qos: Name | None = Field(None, description="Default: the task's.")
    constraint: Directive | None = Field(None, description="Default: none on `cpu_partition`.")
    time: Time | None = Field(None, description="Default: the task's.")
    mem: Memory | None = Field(None, description="Default: 8G, or the task's if that is less.")
    gpus_per_node: int | None = Field(None, ge=0, description="Default: 0.")


class Profile(SiteSettings):
    user: Name | None = Field(None, description="The ssh user.")
    identity: str | None = Field(None, description="The ssh key file.")
    login_setup: str = Field(
        "", description="Shell code to run on `host` first, such as `module load slurm`."
    )
    job_dir: str | None = Field(None, description="Where run folders go. All nodes must see it.")
    hf_local: str | None = Field(None, description="The model mirror that jobs see as `/hf-local`.")
    python: str | None = Field(
        None,
        description="The Python that runs the steps. Default: `python3` in a container or over "
        "ssh, else the launcher's own.",
    )
    container_runtime: Literal["pyxis", "apptainer", "none"] = Field(
        "pyxis", description="`pyxis`, `apptainer`, or `none` to ignore `container`."
    )
    container_args: Words = Field(
        [], description="More arguments for the runtime, such as `--userns`."
    )
    mounts: Mounts = Field([], description="Mounts for every container.")
    cache_dir: Absolute | None = Field(
        None,
        description="Where containers keep their home, weights, images and compiled kernels. "
        "Default: `.cache` in `job_dir`.",
    )
    environment: Any = Field(None, description="Variables for every task, under the recipe's own.")
    offline: bool = Field(False, description="Jobs have no network, and use what `fetch` staged.")
    staging_dir: Absolute | None = Field(
        None, description="Where `fetch` puts that. Default: `.staged` in `job_dir`."
    )
    group_writable: bool = Field(False, description="Let the group write runs, and so resume them.")
    group: Name | None = Field(None, description="That group. Default: the one that new files get.")
    on_end: str | None = Field(None, description="As the recipe's, for all runs.")
    cpu_partition: Name | None = Field(
        None, description="A partition without GPUs, for `on_end` and for preparing prompts."
    )
    prepare: HelperSettings | None = Field(None, description="As the recipe's, for all runs.")
    quota_gb: float | None = Field(
        None, gt=0, description="For checks: the disk that a run may take."
    )
    quota_files: int | None = Field(
        None, ge=1, description="For checks: the files that it may make."
    )
    gpu_type: str | None = Field(None, description="For checks: `a100`, `h100`, `b200` and so on.")
    gpu_memory_gb: float | None = Field(None, gt=0, description="For checks: memory of one GPU.")
    gpus_per_node: int | None = Field(None, ge=0, description="GPUs in a node.")
    cpus_per_node: int | None = Field(None, ge=1, description="CPUs in a node that jobs can have.")
    mem_gb_per_node: float | None = Field(
        None, gt=0, le=1e9, description="Its memory that jobs can have, in Slurm's G."
    )
    whole_nodes: bool = Field(False, description="Every job takes its nodes whole (`--exclusive`).")
    max_time: Time | None = Field(
        None, description="The partition's longest time limit. A longer `time` is an error."
    )


# Each variable, and the profile's key that it replaces.
VARIABLES = {
    f"SLURM_{key.upper()}": key
    for key in ("host", "user", "account", "partition", "qos", "mem", "job_dir", "hf_local")
}
