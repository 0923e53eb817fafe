"""What a job finds in a stock container, on real Slurm and Apptainer."""

import json
import os
from pathlib import Path

import pytest

from tests.support.cluster import bare_root, shadow
from tests.support.commands import states, wait_for
from tests.support.registry import registry

pytestmark = pytest.mark.slurm

INSIDE = "pipeline: {task_0: {inline: test -e /inside-the-image, slurm_config: {array: 0-2}}}"


def launch(cluster, profile, text, *words, expect=0):
    site = cluster.recipe(json.dumps(profile), "site.yaml")
    recipe = cluster.recipe(text)
    return cluster.json("--yaml", recipe, "--cluster", site, "--yes", *words, expect=expect)


def variables_seen(cluster, profile, code="true"):
    task = {"inline": f"{code}; env -0 > /scratchspace/variables"}
    said = launch(cluster, profile, json.dumps({"pipeline": {"task_0": task}}))
    listed = Path(said["folder"], "scratch/variables").read_text().split("\0")[:-1]
    return dict(entry.split("=", 1) for entry in listed)


def test_a_read_only_container_gets_a_home_and_caches_that_outlast_the_run(cluster, image):
    home = cluster.folder / "home"
    (home / ".cache/huggingface").mkdir(parents=True)
    (home / ".cache/huggingface/token").write_text("from-the-login\n")
    for name in ("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN"):
        cluster.environment.pop(name, None)
    unmounted = dict.fromkeys(("PYTHONPATH", "CC", "XDG_CACHE_HOME"), f"{home}/.cache")
    cluster.environment |= unmounted | {"HOME": str(home), "TMPDIR": str(home)}
    write = """! touch /root-is-writable; mktemp; mkdir -p "$HF_HOME" "$TRITON_CACHE_DIR"
        for folder in ~ ~/.cache "$HF_HOME" "$TRITON_CACHE_DIR"; do echo >> "$folder/runs"; done"""
    for _ in range(2):
        seen = variables_seen(cluster, image, write)
    cache = cluster.folder / f"runs/.cache/uid-{os.getuid()}"
    assert [file.read_text() for file in cache.rglob("runs")] == ["\n\n"] * 4
    assert cache.stat().st_mode & 0o077 == 0
    assert (seen["HF_TOKEN"], seen["PYTHONNOUSERSITE"]) == ("from-the-login", "1")
    assert not [name for name, value in seen.items() if value.startswith(str(home))]


def test_a_mounted_home_stays_and_the_login_shells_hub_cache_is_mounted(cluster, image):
    home, hub, cache = (cluster.folder / name for name in ("home", "not-yet/hub", "cache"))
    home.mkdir()
    cluster.environment |= {"HF_HOME": str(hub)}
    site = {"container_args": ["--userns", "--no-mount", "tmp,cwd", "--home", str(home)]}
    site |= {"cache_dir": str(cache), "environment": {"FROM_THE_SITE": "a b"}}
    cluster.environment["HOME"] = str(home)
    seen = variables_seen(cluster, image | site, 'touch "$HF_HOME/weights"')
    assert (seen["HOME"], seen["FROM_THE_SITE"]) == (str(home), "a b")
    assert (hub / "weights").exists()
    assert seen["XDG_CACHE_HOME"].startswith(f"{cache}/")


def test_a_cache_that_cannot_be_written_fails_the_preflight(cluster, image):
    said = launch(cluster, image, INSIDE, "pipeline.environment.XDG_CACHE_HOME=/opt/x", expect=1)
    assert states(said) == ["cancelled"]
    assert "cannot write to /opt/x" in cluster.text("status", expect=1)


def test_an_image_is_imported_once_after_a_registrys_429(cluster, image, tmp_path_factory):
    cluster.environment["APPTAINER_NOHTTPS"] = "true"
    with registry(bare_root(tmp_path_factory.mktemp("root"))) as server:
        server.status = 429
        site = image | {"container": f"{server.address}/library/python:3.12"}
        run = Path(launch(cluster, site, INSIDE, "detach=true")["folder"])
        log = run / "logs/preflight_0.1.0.log"
        wait_for(
            lambda: log.exists() and "draftline: " in log.read_text().partition("FATAL")[2], "429"
        )
        server.status = 200
        assert states(cluster.json("status", "--watch")) == ["succeeded"]
        assert "retry 1 of 3" in log.read_text()
        asked = server.manifest_requests
        assert states(launch(cluster, site, INSIDE)) == ["succeeded"]
        assert server.manifest_requests == asked


def test_pyxis_is_given_the_kept_image_and_one_list_of_mounts(cluster):
    """With stubs for pyxis and enroot, so this shows only what they are asked."""
    asked, hub = cluster.folder / "asked", cluster.folder / "hub"
    cluster.environment |= {"HF_HOME": str(hub)}
    shadow(cluster, "enroot", f'echo "$4" >> {asked}; touch "$3"')
    drop = 'for word; do [[ $word == --*container* ]] || kept+=("$word"); done'
    shadow(cluster, "srun", f'printf "%s\\n" "$@" >> {asked}; {drop}; exec $real "${{kept[@]}}"')
    text = INSIDE.replace("test -e /inside-the-image", "'true'")

    def images(name):
        asked.write_text("")
        run = launch(cluster, {"container": name}, text)["folder"]
        lines = asked.read_text().splitlines()
        mounts = [line for line in lines if line.startswith("--container-mounts=")]
        assert len(mounts) == 4
        assert all(f",{hub}:{hub}" in line for line in mounts)
        [used] = {line.partition("=")[2] for line in lines if line.startswith("--container-image")}
        return [line for line in lines if line.startswith("docker://")], Path(used), run

    imports, first, _ = images("vllm/vllm-openai:v0.33.0")
    assert (imports, first.exists()) == (["docker://vllm/vllm-openai:v0.33.0"], True)
    assert images("vllm/vllm-openai:v0.33.0")[:2] == ([], first)
    # A team's own tag may be pushed again, so it is kept for the run alone.
    imports, own, run = images("example.com/team/train:v2")
    assert (imports, own.is_relative_to(run)) == (["docker://example.com#team/train:v2"], True)
    cluster.text("fetch", "recipe.yaml", "--cluster", "site.yaml")
    staged = cluster.folder / "runs/.staged/images" / own.name
    assert images("example.com/team/train:v2")[:2] == ([], staged)
