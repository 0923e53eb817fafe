"""The words that put a job's processes in its container."""

import re

from .jobs import Job

_URI = re.compile(r"[a-z-]+://")


def is_file(image: str) -> bool:
    return image.startswith(("/", "./")) or image.endswith((".sif", ".sqsh"))


def enroot_name(image: str) -> str:
    """pyxis writes `REGISTRY#IMAGE` where Docker writes `REGISTRY/IMAGE`."""
    image = image.removeprefix("docker://")
    registry, slash, rest = image.partition("/")
    if slash and re.search(r"[.:]", registry) and "#" not in image and not is_file(image):
        return f"{registry}#{rest}"
    return image


def apptainer_name(image: str) -> str:
    return image if is_file(image) or _URI.match(image) else "docker://" + image.replace("#", "/")


def srun_flags(job: Job) -> list[str]:
    container = job.container
    if container is None or container.runtime != "pyxis":
        return []
    return [
        f"--container-image={enroot_name(container.image)}",
        f"--container-mounts={','.join(container.mounts)}",
        # A serving image's entry point starts a server.
        "--no-container-entrypoint",
        *container.arguments,
    ]


def command_prefix(job: Job) -> list[str]:
    container = job.container
    if container is None or container.runtime != "apptainer":
        return []
    image = apptainer_name(container.image)
    binds = [f"--bind={mount}" for mount in container.mounts]
    gpus = ["--nv"] if job.config.gpus else []
    # Without --no-eval, Apptainer runs any $(…) that it finds in the environment.
    return ["apptainer", "exec", "--no-eval", *gpus, *container.arguments, *binds, image]
