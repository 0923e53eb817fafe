"""The preflight's checks of packages and of the GPU. A stub plays a CUDA build of torch."""

from types import SimpleNamespace

import pytest

from slurm_factory.on_node import preflight
from tests.support.logs import verdict_of
from tests.support.recipes import EAGLE3, dry_run

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020).\nPlease update"


def failing_torch(cuda, message):
    def ones(*_, device):
        raise RuntimeError(message)

    return SimpleNamespace(version=SimpleNamespace(cuda=cuda, hip=None), ones=ones)


@pytest.mark.parametrize(
    ("driver", "cuda", "message", "expected"),
    [
        (
            "535.104.05",
            "13.0",
            TOO_OLD,
            "driver is 535.104.05, and the container's CUDA 13.0 needs 580",
        ),
        ("580.65.06", "13.0", "no kernel image is available", "cannot use: no kernel image"),
        ("580.65.06", None, "", "torch is a CPU build"),
        (None, "13.0", "Found no NVIDIA driver", "cannot use: Found no NVIDIA driver"),
    ],
)
def test_a_gpu_that_cannot_run_a_kernel_is_explained(
    tmp_path, monkeypatch, driver, cuda, message, expected
):
    monkeypatch.setattr(preflight, "_NVIDIA_DRIVER", tmp_path / "version")
    if driver:
        text = f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {driver}  Release Build"
        (tmp_path / "version").write_text(f"{text}\nGCC version:  gcc version 11.4.0\n")
    [problem] = preflight.gpu_problems(failing_torch(cuda, message))
    assert expected in problem
    assert verdict_of(problem).cause != "unknown"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("__version__ = '0.32.0+cu130'", ""),
        ("__version__ = '0.100.1rc2.dev5'", ""),
        ("__version__ = '0.1.dev9+g12'", ""),
        ("__version__ = '0.9.2'", "has engine 0.9.2, and draftline needs 0.32 or newer"),
        ("import its_dependency", "lacks its_dependency"),
        ("raise OSError('undefined symbol')", "lacks engine in a form that can be imported"),
    ],
)
def test_a_package_must_import_and_be_new_enough(tmp_path, monkeypatch, code, expected):
    (tmp_path / "engine.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    problems = "".join(preflight.package_problems("engine>=0.32"))
    preflight.sys.modules.pop("engine", None)
    assert bool(problems) == bool(expected)
    assert expected in problems


def test_the_preflight_is_told_the_engines_release_the_gpu_and_the_hubs_adapter(tmp_path):
    settings = {"container": "team/image:1", "engine": "vllm", "lora": "acme/support"}
    words = [f"pipeline.global_vars.{name}={value}" for name, value in settings.items()]
    [job] = dry_run(tmp_path, EAGLE3, *words)["preflight"]
    for word in ("'vllm>=0.32'", "--gpu \\", "--adapter acme/support"):
        assert word in job["job_script"]
    [job] = dry_run(tmp_path, EAGLE3, *words, "silence=container-version")["preflight"]
    assert ">=" not in job["job_script"]
