"""The part of the preflight that needs Python: packages, their versions, and the GPU."""

import argparse
import re
import sys
import traceback
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

_NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")
_AMD_DRIVER = Path("/dev/kfd")
# By CUDA's major release: the first series of NVIDIA's driver that runs it.
_FIRST_DRIVER = {12: 525, 13: 580}


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version.partition("+")[0])[:3])


def package_problems(requirement: str) -> Iterator[str]:
    """`requirement` is a module's name, or `NAME>=VERSION`."""
    name, _, oldest = requirement.partition(">=")
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        missing = (error.name or name).partition(".")[0]
        yield f"error[missing-package]: the container lacks {missing}; name it in the task's reqs"
        return
    # A package that does not fit the others may raise anything.
    except Exception:
        traceback.print_exc()
        yield f"error[missing-package]: the container lacks {name} in a form that can be imported"
        return
    version = str(getattr(module, "__version__", ""))
    print(f"{name} {version}")
    # A build from source without its tags calls itself 0.0 or 0.1.
    if oldest and (0, 2) <= _release(version) < _release(oldest):
        yield (
            f"error[package-version]: the container has {name} {version}, and draftline needs "
            f"{oldest} or newer; use a newer image"
        )


def _driver_version() -> str:
    if not _NVIDIA_DRIVER.exists():
        return ""
    found = re.search(r"\b\d{3,}\.\d+(\.\d+)?\b", _NVIDIA_DRIVER.read_text())
    if found:
        return found[0]
    return ""


def _why_unusable(torch: Any, error: Exception) -> str:
    driver, cuda = _driver_version(), torch.version.cuda
    reason = str(error).strip().partition("\n")[0]
    if driver and cuda:
        needed = _FIRST_DRIVER.get(_release(cuda)[0], 0)
        if _release(driver)[0] < needed:
            return (
                f"error[driver-too-old]: the node's driver is {driver}, and the container's "
                f"CUDA {cuda} needs {needed} or newer: {reason}"
            )
    return f"error[gpu-unusable]: the job has a GPU, which the container cannot use: {reason}"


def gpu_problems(torch: Any) -> Iterator[str]:
    """Run a kernel. Only that shows that the driver, the image and the card go together."""
    if not (torch.version.cuda or torch.version.hip):
        if _NVIDIA_DRIVER.exists() or _AMD_DRIVER.exists():
            yield "error[gpu-unusable]: the job has a GPU, and the container's torch is a CPU build"
        else:
            print("the node has no GPU driver and torch is a CPU build, so steps run on the CPU")
        return
    try:
        ones = torch.ones(64, 64, device="cuda")
        (ones @ ones).sum().item()
    except Exception as error:
        yield _why_unusable(torch, error)
        return
    card = torch.cuda.get_device_name()
    print(f"{card} works, with the driver {_driver_version()} and CUDA {torch.version.cuda}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", help="NAME or NAME>=VERSION, in the order to import")
    parser.add_argument("--gpu", action="store_true", help="the tasks will use a GPU")
    arguments = parser.parse_args()
    problems = [problem for each in arguments.packages for problem in package_problems(each)]
    if arguments.gpu and "torch" in sys.modules:
        problems += gpu_problems(sys.modules["torch"])
    for problem in dict.fromkeys(problems):
        print(problem, file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
