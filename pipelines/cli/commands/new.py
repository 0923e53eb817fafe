"""`new MODEL`: write a short recipe from a Hub id or a folder."""

import json
import os
import re
import tempfile
import urllib.request
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from common.errors import StepError
from common.targets.facts import Facts, cached_snapshot, read_facts
from slurm_factory.settings import Profile

from ...checks.block import doubt_about
from ...checks.gpus import Gpu
from ...findings import CommandError, Finding, RecipeError
from ...plan.destination import MIRROR
from ...recipe.cluster import read_site
from ...recipe.starter import NodeSize, starter_recipe
from ...recipe.validation import validate
from ..output import Output, command_line
from ..render.review import show_findings

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_SECONDS = 20
_LARGEST_FILE = 2**26
# That of the recipes in examples/.
_USUAL_NODE = NodeSize(gpus=4, gpu_gb=192)


def _fetch(hub_id: str, name: str, folder: Path) -> None:
    """With urllib, so that a login node needs no more than the launcher's packages."""
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    request = urllib.request.Request(f"{endpoint}/{hub_id}/resolve/main/{name}")
    token = os.environ.get("HF_TOKEN")
    if token:
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    with urllib.request.urlopen(request, timeout=_HUB_SECONDS) as response:
        (folder / name).write_bytes(response.read(_LARGEST_FILE))


def _facts_in(folder: Path, complete: bool) -> Facts:
    """A config may leave its sizes to the defaults of its class. The type alone will do then."""
    try:
        return read_facts(folder, complete)
    except StepError as error:
        config = None
        if error.code != "bad-checkpoint":
            config = json.loads((folder / "config.json").read_bytes())
        if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
            raise CommandError(f"{folder / 'config.json'}: {error}") from None
        return Facts(type=config["model_type"])


def _hub_facts(hub_id: str) -> Facts:
    with tempfile.TemporaryDirectory() as name:
        try:
            if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
                raise OSError("HF_HUB_OFFLINE is set")
            _fetch(hub_id, "config.json", Path(name))
        except OSError as error:
            cached = cached_snapshot(hub_id, os.environ)
            if cached:
                return _facts_in(cached, complete=False)
            raise CommandError(
                f"{hub_id} is no folder, and the Hub did not give its config.json ({error}). "
                "For a gated model, set HF_TOKEN; or save that file in a folder, and name that"
            ) from None
        for optional in ("model.safetensors.index.json", "hf_quant_config.json"):
            with suppress(OSError):
                _fetch(hub_id, optional, Path(name))
        return _facts_in(Path(name), complete=False)


def _locate(model: str, profile: Profile) -> tuple[str, str | None, Facts]:
    """How the recipe names the model, its Hub id if it has one, and its facts."""
    path = Path(os.path.abspath(os.path.expanduser(model)))
    if path.name == "config.json":
        path = path.parent
    if (path / "config.json").is_file():
        return str(path), None, _facts_in(path, complete=True)
    hub_id = model.removeprefix(f"{MIRROR}/").removeprefix("https://huggingface.co/").rstrip("/")
    if not _HUB_ID.fullmatch(hub_id):
        raise CommandError(
            f"{model} is neither a folder with a config.json nor a Hub id such as org/model"
        )
    mirrored = Path(profile.hf_local or MIRROR, hub_id)
    if (mirrored / "config.json").is_file():
        facts = _facts_in(mirrored, complete=True)
    else:
        facts = _hub_facts(hub_id)
    return f"{MIRROR}/{hub_id}", hub_id, facts


def _profile(cluster: str | None, findings: list[Finding]) -> Profile | None:
    try:
        return validate(Profile, read_site(cluster, os.environ, findings), "", findings)
    except RecipeError as error:
        findings += error.findings
        return None


def run(arguments: Namespace, output: Output) -> int:
    if not arguments.words:
        raise CommandError("name a model: a Hub id, or a folder with a config.json")
    findings: list[Finding] = []
    profile = _profile(arguments.cluster, findings)
    if profile is None or findings:
        show_findings(findings, output)
        raise CommandError("the cluster profile cannot be used")
    model, hub_id, facts = _locate(arguments.words[0], profile)
    name = re.sub(r"[^\w.+-]|^\.", "_", os.path.basename(model))
    file = Path(
        arguments.output or Path("examples", os.path.dirname(hub_id or "local/"), f"{name}.yaml")
    )
    if file.exists():
        raise CommandError(f"{file} exists; name another file with -o")
    node = NodeSize(
        profile.gpus_per_node or _USUAL_NODE.gpus, Gpu.of(profile).gb or _USUAL_NODE.gpu_gb
    )
    # The block will state the size in three digits, however it was found.
    stated = replace(facts, gb=float(f"{facts.gb or facts.counted_gb or 0:.3g}") or None)
    is_doubted = doubt_about(model, stated) is not None
    text = starter_recipe(name, model, hub_id, facts, node, is_doubted)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, "utf-8")
    output.say(
        f"{text}\nwritten to {file}. Next: {command_line('--yaml', str(file), '--rehearse')}"
    )
    output.data({"recipe": str(file), "text": text})
    return 0
