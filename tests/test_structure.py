"""What the architecture promises beyond its import contracts."""

import ast
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from common.steps.table import SCRIPTS
from pipelines.checks.review import destination_of, review_file
from tests.support.commands import ROOT
from tests.support.recipes import EAGLE3


def nodes_of(*packages):
    for file in (file for package in packages for file in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            yield file.relative_to(ROOT), node


def texts_in(node):
    return {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}


def test_the_launcher_compares_nothing_with_the_name_of_a_step():
    steps = {script.options.step for script in SCRIPTS.values()}
    found = [
        f"{file}:{node.lineno}"
        for file, node in nodes_of("pipelines")
        if isinstance(node, ast.Compare) and texts_in(node) & steps
    ]
    assert found == []


def test_no_two_classes_share_a_name():
    classes = nodes_of("common", "pipelines", "slurm_factory")
    names = Counter(node.name for _, node in classes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def test_asking_a_task_for_an_option_that_nothing_declares_is_an_error(tmp_path):
    (tmp_path / "a.yaml").write_text(EAGLE3)
    plan = review_file(
        str(tmp_path / "a.yaml"), (), None, lambda r: destination_of(r, "local")
    ).plan
    assert plan.tasks[0].value("max_tokens") == 2048
    with pytest.raises(KeyError, match="max_token"):
        plan.tasks[0].value("max_token")


def test_the_launcher_finds_a_new_algorithm_by_its_folder_and_its_template(tmp_path):
    for package in ("common", "pipelines", "slurm_factory"):
        shutil.copytree(ROOT / package, tmp_path / package)
    shutil.copy(ROOT / "launch.py", tmp_path)
    options = (
        shutil.copytree(ROOT / "common/drafts/dflash", tmp_path / "common/drafts/owl")
        / "options.py"
    )
    template = (ROOT / "pipelines/templates/dflash.yaml").read_text()
    for file, text in (
        (options, options.read_text()),
        (tmp_path / "pipelines/templates/owl.yaml", template),
    ):
        own_script = text.replace("common/dflash/train_dflash.sh", "common/drafts/owl/train.sh")
        file.write_text(re.sub(r"\bdflash\b", "owl", own_script))
    (tmp_path / "a.yaml").write_text(EAGLE3.replace("eagle3", "owl"))
    words = [sys.executable, "launch.py", "--yaml", "a.yaml", "--dryrun", "--strict"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "owl.dflash_block_size=8" in done.stdout
