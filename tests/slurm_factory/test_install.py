"""`reqs`, with the real pip and uv, on wheels of the test's own."""

import shutil
import subprocess
import sys
import zipfile
from base64 import b64encode
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from slurm_factory import paths
from slurm_factory.scripts import library_files
from slurm_factory.sites import LocalSite
from tests.support.loopback import serving

WHEELS = {
    ("base", "1"): "",
    ("base", "2"): "",
    ("addon", "1"): "base>=1",
    ("addon", "2"): "base>=2",
    ("eager", "1"): "base>=2",
    ("engine", "1"): "base==1",
    ("engine", "2"): "base==2",
}


def write_wheel(folder, name, version, requires):
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    if requires:
        metadata += f"Requires-Dist: {requires}\n"
    files = {
        f"{name}.py": f"def main():\n    print('{name} {version}')\n",
        f"{info}/METADATA": metadata,
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for inner, text in files.items():
            wheel.writestr(inner, text)
    return path


@pytest.fixture(params=["pip", "uv"])
def run(request, launcher):
    """Runs a task with these `reqs` in an environment that has base 1 and engine 1."""
    if request.param == "uv" and not shutil.which("uv"):
        pytest.skip("needs uv on PATH")
    wheels, image = launcher.folder / "wheels", launcher.folder / "image"
    wheels.mkdir()
    built = {key: write_wheel(wheels, *key, requires) for key, requires in WHEELS.items()}
    contents = [built["base", "1"], built["engine", "1"]]
    if request.param == "pip":
        contents += Path(sys.base_prefix).glob("lib/python3*/ensurepip/_bundled/pip-*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", image], check=True)
    [packages] = image.glob("lib/*/site-packages")
    for wheel in contents:
        shutil.unpack_archive(wheel, packages, "zip")
    before = sorted(packages.glob("*"))

    def run(reqs, code, expect=0):
        """A local run uses the launcher's Python, so its script is pointed at the image's."""
        task = f"{{reqs: '{reqs} --no-index --find-links={wheels}', inline: '{code}'}}"
        text = f"pipeline: {{slurm_config: {{array: 0-2}}, task_0: {task}}}"
        planned = launcher.json("--yaml", launcher.recipe(text), "--dryrun", "--executor", "local")
        folder = launcher.folder / "runs/recipe/RUN_ID"
        LocalSite().write(str(folder), library_files(), paths.FOLDERS)
        script = planned["tasks"][0]["job_script"].replace(sys.executable, f"{image}/bin/python")
        (folder / "job.sh").write_text(script)
        elements = [
            subprocess.Popen(
                ["bash", folder / "job.sh", str(index)],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for index in range(1 if expect else 3)
        ]
        outputs, logs = zip(*(element.communicate() for element in elements), strict=True)
        assert {element.returncode for element in elements} == {expect}, logs
        assert [path for path in sorted(packages.glob("*")) if path.name != "__pycache__"] == before
        [output] = set(outputs)
        return output.splitlines(), logs, folder / paths.PACKAGES

    return run


BASE = 'python -c "import base; base.main()"'


def test_reqs_are_installed_once_in_a_release_that_fits_the_environment(run):
    printed, logs, packages = run("addon", f"addon; {BASE}")
    assert printed == ["addon 1", "base 1"]
    assert sum("addon" in log for log in logs) == 1
    assert [path.name for path in packages.glob("*/lib/python*/site-packages/*.py")] == ["addon.py"]


def test_reqs_that_would_replace_a_package_are_refused_with_the_way_round(run):
    _, [log], packages = run("eager", "true", expect=1)
    assert "reqs would replace base 1 by 2. To allow that, add to reqs: base" in log
    assert not [path for path in packages.iterdir() if path.is_dir()]
    assert run("eager base", BASE)[0] == ["base 2"]


def test_another_release_of_a_package_that_reqs_name_brings_what_it_needs(run):
    printed, logs, _ = run("engine==2", f"engine; {BASE}")
    assert printed == ["engine 2", "base 2"]
    assert "reqs replace base 1 by 2, engine 1 by 2" in "".join(logs)


def test_a_secret_in_reqs_reaches_the_index_and_no_command_line(run, launcher, monkeypatch):
    secret, seen = "made-up-4711", []

    class Index(SimpleHTTPRequestHandler):
        def do_GET(self):
            lines = subprocess.check_output(["ps", "-eww", "-o", "args"], text=True)
            seen.append((self.headers["Authorization"], secret in lines))
            super().do_GET()

    monkeypatch.setenv("INDEX_TOKEN", secret)
    wheel = write_wheel(launcher.folder, "private", "1", "")
    handler = partial(Index, directory=launcher.folder)
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), handler)) as server:
        run(f"http://me:<<env.INDEX_TOKEN>>@127.0.0.1:{server.server_port}/{wheel.name}", "private")
    assert (f"Basic {b64encode(f'me:{secret}'.encode()).decode()}", False) in seen
    assert not any(is_shown for _, is_shown in seen)
