"""The words that put a job's processes in its container, for pyxis and for Apptainer."""

import re

from .jobs import Job

_URI = re.compile(r"[a-z-]+://")
# In the login shell, these name the host's Python and compilers. In a container they would hide
# the image's own, or name nothing.
_HOST_VARIABLES = (
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "VIRTUAL_ENV", "CONDA_PREFIX"),
    *("CC", "CXX", "CUDA_HOME", "CUDA_PATH", "CPATH", "LIBRARY_PATH"),
)


def is_file(image: str) -> bool:
    return image.startswith(("/", "./")) or image.endswith((".sif", ".sqsh"))


def enroot_name(image: str) -> str:
    """The image as pyxis names it: `REGISTRY#IMAGE`, where Docker writes `REGISTRY/IMAGE`."""
    image = image.removeprefix("docker://")
    if is_file(image) or _URI.match(image) or "#" in image:
        return image
    registry, slash, rest = image.partition("/")
    if slash and re.search(r"[.:]", registry):
        return f"{registry}#{rest}"
    return image


def apptainer_name(image: str) -> str:
    if is_file(image) or _URI.match(image):
        return image
    return "docker://" + image.replace("#", "/")


def import_uri(image: str, runtime: str | None) -> str:
    """What `enroot import` or `apptainer pull` takes. Empty for an image that is a file already."""
    if is_file(image):
        return ""
    if runtime == "apptainer":
        return apptainer_name(image)
    name = enroot_name(image)
    if _URI.match(name):
        return name
    return f"docker://{name}"


def host_variables(job: Job) -> list[str]:
    """The variables to keep out of the container: not those that the recipe hands on."""
    return [name for name in _HOST_VARIABLES if name not in job.secrets]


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
    """Apptainer's command line, which ends with the image."""
    container = job.container
    if container is None or container.runtime != "apptainer":
        return []
    # Without --no-eval, Apptainer runs any $(…) that it finds in the environment.
    words = ["apptainer", "exec", "--no-eval"]
    if job.config.gpus_per_node != 0:
        words.append("--nv")
    binds = [f"--bind={mount}" for mount in container.mounts]
    return [*words, *container.arguments, *binds, apptainer_name(container.image)]
