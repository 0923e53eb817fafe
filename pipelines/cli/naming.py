"""The model and the drafts that a command line names: folders, Hub ids, adapters and runs."""

import json
import os
import re
import tempfile
import urllib.request
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from common.errors import StepError
from common.formats.fingerprints import ADAPTER_CONFIG
from common.targets.adapter import TEMPLATE, read_config
from common.targets.facts import Facts, cached_snapshot, read_facts, stored_template
from slurm_factory.settings import Profile

from ..checks.block import doubt_about
from ..checks.gpus import Gpu
from ..findings import CommandError, Finding, RecipeError
from ..plan.destination import MIRROR
from ..recipe.cluster import read_site
from ..recipe.starter import NamedModel, NodeSize
from ..recipe.validation import validate
from ..runs.outcome import read_outcome
from ..runs.run import open_run, runs_under
from .output import Output
from .render.review import show_findings

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_BY_HAND = "Name the base model, and set the variable `lora`"
_HUB_SECONDS = 20
_LARGEST_FILE = 2**26
# That of the recipes in examples/.
_USUAL_NODE = NodeSize(gpus=4, gpu_gb=192)


def _fetch(hub_id: str, name: str, folder: Path) -> None:
    """With urllib, so that a login node needs no more than the launcher's packages."""
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise OSError("HF_HUB_OFFLINE is set")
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


def _hub_id(word: str) -> str:
    return word.removeprefix(f"{MIRROR}/").removeprefix("https://huggingface.co/").rstrip("/")


def _base_in(adapter: str, folder: Path) -> str:
    try:
        base = read_config(adapter, folder).get("base_model_name_or_path")
    except StepError as error:
        raise CommandError(str(error)) from None
    if not (base and isinstance(base, str)):
        raise CommandError(f"the adapter {adapter} does not name its base model. {_BY_HAND}")
    return base


def _as_adapter(word: str) -> tuple[str, str] | None:
    """If `word` names an adapter: how the recipe names it, and the name of its base model."""
    path = Path(os.path.abspath(os.path.expanduser(word)))
    if path.name == ADAPTER_CONFIG:
        path = path.parent
    if (path / ADAPTER_CONFIG).is_file():
        return str(path), _base_in(str(path), path)
    hub_id = _hub_id(word)
    if path.exists() or not _HUB_ID.fullmatch(hub_id):
        return None
    with tempfile.TemporaryDirectory() as folder:
        try:
            _fetch(hub_id, ADAPTER_CONFIG, Path(folder))
        except OSError:
            return None
        return hub_id, _base_in(hub_id, Path(folder))


def _variables_of(adapter: str, model: str) -> dict[str, str]:
    """An adapter was trained with the template that was saved with it, which no server reads."""
    own, variables = Path(adapter, TEMPLATE), {"lora": adapter}
    if own.is_file() and stored_template(own.parent) != stored_template(Path(model)):
        variables["chat_template"] = str(own)
    return variables


def _locate(model: str, profile: Profile) -> tuple[str, str | None, Facts]:
    """How the recipe names the model, its Hub id if it has one, and its facts."""
    path = Path(os.path.abspath(os.path.expanduser(model)))
    if path.name == "config.json":
        path = path.parent
    if (path / "config.json").is_file():
        return str(path), None, _facts_in(path, complete=True)
    hub_id = _hub_id(model)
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


def _locate_either(word: str, profile: Profile) -> tuple[str, str | None, Facts, str | None]:
    """What `_locate` tells of the model, or of an adapter's base model, and then any adapter."""
    try:
        return *_locate(word, profile), None
    except CommandError:
        found = _as_adapter(word)
        if found is None:
            raise
    adapter, base = found
    try:
        return *_locate(base, profile), adapter
    except CommandError as error:
        raise CommandError(f"the base model of {adapter}: {error}. {_BY_HAND}") from None


def profile_of(cluster: str | None, output: Output) -> Profile:
    findings: list[Finding] = []
    profile = None
    try:
        profile = validate(Profile, read_site(cluster, os.environ, findings), "", findings)
    except RecipeError as error:
        findings += error.findings
    if profile is None or findings:
        show_findings(findings, output)
        raise CommandError("the cluster profile cannot be used")
    return profile


def node_of(profile: Profile) -> NodeSize:
    gpus, gpu_gb = profile.gpus_per_node, Gpu.of(profile).gb
    return NodeSize(gpus or _USUAL_NODE.gpus, gpu_gb or _USUAL_NODE.gpu_gb)


def named_model(word: str, profile: Profile) -> NamedModel:
    """`word` is the folder or the Hub id of a model, or of an adapter."""
    model, hub_id, facts, adapter = _locate_either(word, profile)
    name, of_adapter = os.path.basename(model), {}
    if adapter:
        name, of_adapter = f"{name}-{os.path.basename(adapter)}", _variables_of(adapter, model)
    name = re.sub(r"[^\w.+-]|^\.", "_", name)
    # A recipe will state the size in three digits, however it was found.
    stated = replace(facts, gb=float(f"{facts.gb or facts.counted_gb or 0:.3g}") or None)
    is_doubted = doubt_about(model, stated) is not None
    return NamedModel(name, model, hub_id, facts, is_doubted, of_adapter)


def named_draft(word: str, may_be_remote: bool = False) -> str:
    """The absolute path or the Hub id of a draft. A run's folder stands for the draft it made.

    With `may_be_remote`, an absolute path need not exist on this machine.
    """
    path = Path(os.path.abspath(os.path.expanduser(word)))
    if (path / "config.json").is_file():
        return str(path)
    if path.is_dir() and path in runs_under(path):
        serving = read_outcome(open_run(path)).serving
        if serving is None:
            raise CommandError(f"the run {word} has no draft")
        return serving.draft.name
    if path.exists():
        raise CommandError(f"{word} holds no draft: it has no config.json, and is no run")
    if _HUB_ID.fullmatch(_hub_id(word)):
        return _hub_id(word)
    if may_be_remote and os.path.isabs(word):
        return word
    raise CommandError(f"{word} is neither a folder nor a Hub id such as org/draft")
