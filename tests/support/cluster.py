"""Fixtures for the real test cluster, a real sshd on loopback, and a real Apptainer image."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.commands import ROOT, wait_for

LOCAL_SLURM = ROOT / "tests/cluster/local-slurm"


def slurm(*command):
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True
    ).stdout


@contextmanager
def own_cluster():
    """The slurm.conf of a further cluster, which may be stopped. Its commands give up in 3 s."""
    with tempfile.TemporaryDirectory(prefix="slurm.") as folder:
        os.chmod(folder, 0o755)
        subprocess.run(
            [LOCAL_SLURM, "up", folder], env=os.environ | {"MESSAGE_TIMEOUT": "3"}, check=True
        )
        try:
            yield Path(folder, "etc/slurm.conf")
        finally:
            subprocess.run([LOCAL_SLURM, "down", folder], check=True)


def shadow(cluster, command, code):
    """Put a shell script in front of one of Slurm's commands. It has the real one as $real."""
    path = cluster.folder / "bin" / command
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/bash\nreal={shutil.which(command)}\n{code}\n")
    path.chmod(0o755)
    cluster.environment["PATH"] = f"{path.parent}:{cluster.environment['PATH']}"


def program(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    return found or pytest.skip(f"needs {name} on PATH")


@pytest.fixture
def cluster(launcher):
    """A launcher on the test cluster, whose jobs are small enough to share a node."""
    if not os.environ.get("SLURM_CONF") or not os.environ.get("DRAFTLINE_TEST_SLURM"):
        pytest.skip("needs the test cluster: see docs/development.md")
    launcher.environment["SLURM_MEM"] = "8G"
    return launcher


@pytest.fixture
def login_node(cluster, tmp_path_factory):
    """The profile keys that reach an sshd of this test's own, and that server's log."""
    folder = tmp_path_factory.mktemp("sshd")
    for key in ("host", "user"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True
        )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {folder}/user.pub\nPasswordAuthentication no\nUsePAM yes\n"
    )
    # The system's ssh, with a list of known hosts that is the test's own.
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "ssh").write_text(
        f'#!/bin/sh\nexec {program("ssh")} -F none -o UserKnownHostsFile={folder}/known "$@"\n'
    )
    (folder / "ssh").chmod(0o755)
    Path("/run/sshd").mkdir(exist_ok=True)
    log = folder / "log"
    server = subprocess.Popen([program("sshd"), "-D", "-f", folder / "sshd_config", "-E", log])
    wait_for(lambda: log.exists() and "listening" in log.read_text(), "sshd", seconds=20)
    cluster.environment["PATH"] = f"{folder}:{cluster.environment['PATH']}"
    # From here on, only the login node knows the cluster.
    setup = f"echo Welcome; export SLURM_CONF={cluster.environment.pop('SLURM_CONF')}"
    profile = {"host": "127.0.0.1", "port": port, "user": getpass.getuser()}
    yield (
        profile | {"identity": f"{folder}/user", "login_setup": setup, "python": sys.executable},
        log,
    )
    cluster.close()
    control = f"ControlPath=/tmp/draftline-{os.getuid()}/%C"
    leave = ["-o", control, "-O", "exit", "-p", str(port), "127.0.0.1"]
    subprocess.run([folder / "ssh", *leave], capture_output=True, check=False)
    server.terminate()
    server.wait()


def bare_root(root):
    for name in ("etc", "tmp", "var/tmp", "proc", "sys", "dev", "usr", "root"):
        (root / name).mkdir(parents=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group"):
        shutil.copy(f"/etc/{name}", root / "etc")
    (root / "inside-the-image").touch()
    return root


@pytest.fixture
def image(cluster, tmp_path_factory):
    """Profile keys for a bare Apptainer image, which borrows the host's programs by mounts.

    As under stock enroot, its root is read-only and it has no home.
    """
    program("apptainer")
    root = bare_root(tmp_path_factory.mktemp("image"))
    return {
        "container": str(root),
        "container_runtime": "apptainer",
        "container_args": ["--userns", "--no-mount", "tmp,home,cwd"],
        "mounts": [
            f"{path}:{path}:ro" for path in dict.fromkeys(["/usr", sys.base_prefix, sys.prefix])
        ],
        "python": sys.executable,
    }
