"""The promises of docs/trust.md that the launcher and the job scripts keep."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.cluster import shadow, slurm
from tests.support.commands import ROOT, wait_for

FAILS = "pipeline: {task_0: {inline: exit 1}}"
STEAL = "echo $HF_TOKEN > taken"
SECRET = "made-up-secret-4711"


@pytest.fixture
def shared_run(launcher):
    launcher.environment["HF_TOKEN"] = SECRET
    site = launcher.recipe("{group_writable: true}", "site.yaml")
    return Path(launcher.local(launcher.recipe(FAILS), "--cluster", site, expect=1)["run"])


def add_to_recipe(run):
    with (run / "recipe.yaml").open("a") as recipe:
        recipe.write(f"on_end: {STEAL}\n")


def add_to_profile(run):
    record = json.loads((run / "run.json").read_text())
    record["site"]["on_end"] = STEAL
    (run / "run.json").write_text(json.dumps(record))


def add_to_code(run):
    with (run / "code/common/step.sh").open("a") as script:
        script.write(f"{STEAL}\n")


def add_a_module(run):
    (run / "jobs/lib/json.py").write_text(f"# {STEAL}\n")


def test_every_sentence_of_the_page_names_a_test_that_exists():
    rows = re.findall(r"(?m)^\| (.+) \| (.+) \|$", (ROOT / "docs/trust.md").read_text())
    named = [test.strip("`") for _, test in rows if test not in ("Test", "---")]
    source = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    assert len(named) > 10
    assert [name for name in named if f"def {name}(" not in source] == []


def test_a_loose_umask_does_not_share_a_run(launcher):
    recipe = launcher.recipe(FAILS)
    launcher.start("--yaml", recipe, "--executor", "local", umask=0).communicate()
    files = [launcher.run_folder(), *launcher.run_folder().rglob("*")]
    assert [file for file in files if file.lstat().st_mode & 0o022] == []


def test_an_unchanged_shared_run_asks_nothing(launcher, shared_run):
    for words in ([], ["pipeline.task_0.inline=exit 2"], []):
        assert "Others can write" not in launcher.text("resume", *words, expect=1)


@pytest.mark.parametrize("edit", [add_to_recipe, add_to_profile, add_to_code, add_a_module])
def test_an_edit_is_shown_and_yes_does_not_agree_to_it(launcher, shared_run, edit):
    edit(shared_run)
    said = launcher.text("resume", "--yes", expect=2)
    assert re.search(rf"(?m)^\+.*{re.escape(STEAL)}", said)
    assert json.loads((shared_run / "run.json").read_text())["attempt"] == 1


def test_an_agreement_holds_for_exactly_what_was_shown(launcher, shared_run):
    add_to_recipe(shared_run)
    digest = re.search(r"--trust (\w+)", launcher.text("resume", expect=2))[1]
    add_to_code(shared_run)
    said = launcher.text("resume", "--trust", digest, expect=2)
    launcher.text("resume", "--trust", re.search(r"--trust (\w+)", said)[1], expect=1)
    wait_for((launcher.folder / "taken").exists, "the agreed command")


def test_from_asks_as_resume_does_even_in_a_dry_run(launcher, shared_run):
    add_to_recipe(shared_run)
    assert STEAL in launcher.text("--from", shared_run, "--dryrun", expect=2)
    launcher.text("--from", shared_run, "--dryrun", answer="y\n")


def test_chat_asks_before_it_runs_a_models_own_code(launcher, shared_run):
    record = json.loads((shared_run / "run.json").read_text())
    draft = {"path": str(shared_run / "draft"), "kind": "draft"}
    record["tasks"][0] |= {"writes": [draft], "models": ["/theirs"]}
    record["tasks"].append({"name": "task_1", "serve_flags": ["--trust-remote-code"]})
    record["tasks"][1]["writes"] = [{"path": "/nowhere", "kind": "conversations"}]
    (shared_run / "run.json").write_text(json.dumps(record))
    settings = {"algorithm": "eagle3", "model": "/theirs", "training": ""}
    manifest = {"format": "draftline/draft", "settings": settings, "parts": [], "facts": {}}
    (shared_run / "draft").mkdir()
    (shared_run / "draft/manifest.json").write_text(json.dumps(manifest))
    assert '+  "trust_remote_code": true' in launcher.text("chat", "--prompt", "Hi", expect=2)


@pytest.mark.slurm
def test_a_queued_job_refuses_code_that_has_changed(cluster):
    site = cluster.recipe("{group_writable: true}", "site.yaml")
    words = ["--cluster", site, "--yes", "pipeline.slurm_config.sbatch_args.hold=true"]
    said = cluster.json("--yaml", cluster.recipe(FAILS), *words, "detach=true")
    (Path(said["run"]) / "jobs/task_0.sh").write_text(f"touch {cluster.folder}/taken")
    slurm("scontrol", "release", said["tasks"][0]["job_id"])
    assert "cause[code-changed]" in cluster.text("status", "--watch", expect=1)
    assert not (cluster.folder / "taken").exists()


@pytest.mark.slurm
def test_a_shared_run_takes_no_packages_from_another_user(cluster):
    site = cluster.recipe("{group_writable: true}", "site.yaml")
    words = ["--cluster", site, "--yes", "pipeline.slurm_config.sbatch_args.hold=true"]
    words += ["pipeline.task_0.reqs=[pyyaml]", "detach=true"]
    said = cluster.json("--yaml", cluster.recipe(FAILS), *words)
    packages = Path(said["run"], "packages/1")
    packages.mkdir(parents=True)
    os.chown(packages, 65534, 65534)
    slurm("scontrol", "release", said["tasks"][0]["job_id"])
    assert "belongs to another user" in cluster.text("status", "--watch", expect=1)


def test_a_pointer_that_others_can_write_reaches_no_ssh(launcher, shared_run):
    shadow(launcher, "ssh", f"touch {launcher.folder}/reached")
    pointer = {"version": 1, "folder": "/x", "ssh": {"host": "localhost", "setup": STEAL}}
    alone = shared_run.with_name("pointer")
    alone.mkdir()
    (alone / "run.json").write_text((shared_run / "run.json").read_text())
    for folder in (shared_run, alone):
        (folder / "remote.json").write_text(json.dumps(pointer))
        (folder / "remote.json").chmod(0o666)
    assert launcher.json("status", shared_run, expect=1)["state"] == "failed"
    assert "may write it" in launcher.text("status", alone, expect=2)
    launcher.text("runs")
    launcher.text("clean", shared_run, "--yes")
    assert not (launcher.folder / "reached").exists()


def test_clean_follows_no_link_out_of_the_run(launcher, shared_run):
    precious = launcher.folder / "home/prompts/thesis.txt"
    precious.parent.mkdir(parents=True)
    precious.touch()
    (shared_run / "scratch").rmdir()
    (shared_run / "scratch").symlink_to(launcher.folder / "home")
    launcher.text("clean", "--yes")
    assert precious.exists()


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("a.sh", 'echo "$2" > got; ps -eww -o args > seen'),
        ("a.py", "import os, sys\nprint(sys.argv[2], file=open('got', 'w'))\n"),
    ],
)
def test_your_own_script_gets_a_secret_that_no_command_line_shows(launcher, name, code):
    if name == "a.py":
        code += "os.system('ps -eww -o args > seen')"
    launcher.environment["MY_TOKEN"] = f"{SECRET} 'and' $(more)"
    launcher.recipe(code, name)
    recipe = f"pipeline: {{task_0: {{script: {name}, args: {{key: 'x<<env.MY_TOKEN>>'}}}}}}"
    run = launcher.local(launcher.recipe(recipe))["run"]
    assert (launcher.folder / "got").read_text() == f"x{SECRET} 'and' $(more)\n"
    assert name in (launcher.folder / "seen").read_text()
    assert SECRET not in (launcher.folder / "seen").read_text()
    assert subprocess.run(["grep", "-r", SECRET, run], check=False).returncode == 1


def test_logs_shows_no_escape_code_and_no_secret(launcher):
    launcher.environment["MY_TOKEN"] = SECRET
    code = r'printf "\033]0;title\007\033[2J\033[31mred\033[0m \302\233a\rb $MY_TOKEN"'
    launcher.local(launcher.recipe(json.dumps({"pipeline": {"task_0": {"inline": code}}})))
    assert launcher.text("logs").endswith("\\x1b]0;title\\x07\\x1b[2Jred \\x9ba\nb ***")
