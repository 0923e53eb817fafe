"""What multi-token prediction needs of a target."""

from collections.abc import Iterator

from common.drafts.mtp.options import MtpOptions
from common.steps.train.options import TrainOptions
from common.targets.families import short_name
from common.targets.mtp import NAMES_WITH_OTHER_HEADS, OTHER_FAMILIES

from ..findings import Finding, Result, Unchecked
from ..recipe.target import Target
from ..runs.plan import Plan
from ..runs.tasks import MODEL, PlannedTask

_PLAIN_FORMATS = (None, "bf16", "fp16", "fp32")
_GEOMETRY = "mtp.mtp_architecture_config"


def family_is_supported(task: PlannedTask, target: Target, plan: Plan) -> Iterator[Result]:
    """A serving engine measures any head that it knows. Training and transformers need ours."""
    is_ours = task.step_name == "train" or (task.step_name, plan.engine(task)) == ("bench", "hf")
    if task.algorithm != "mtp" or not is_ours or target.family.mtp:
        return
    if not (target.facts.type or NAMES_WITH_OTHER_HEADS.search(short_name(target.name))):
        yield Unchecked(f"whether we can train MTP for {target.name}: its type is not known")
        return
    yield Finding.error(
        "target-not-supported",
        f"{task.name} needs MTP for {target.facts.type or target.name}. {OTHER_FAMILIES}",
        task.source_of(task.option_with(MODEL)),
        "extend eagle3 or dflash",
    )


def options_suit_target(task: PlannedTask, target: Target, _: Plan) -> Iterator[Finding]:
    own = task.options.draft if isinstance(task.options, TrainOptions) else None
    if not isinstance(own, MtpOptions):
        return
    kind, facts = target.family.mtp, target.facts
    if kind == "native" and facts.format not in _PLAIN_FORMATS:
        yield Finding.error(
            "weight-format",
            f"{target.name} is in {facts.format}, and an engine would expect its head to be so too",
            task.source_of(task.option_with(MODEL)),
            "train on the plain checkpoint: set pipeline.global_vars.train_model",
        )
    given = [name for name in task.parsed.sources if name.startswith(_GEOMETRY)]
    if given and (kind == "native" or task.gives("model.draft_name_or_path")):
        message = f"{given[0]} has no effect: it shapes only a new assistant"
        yield Finding.warning("algorithm-mismatch", message, task.source_of(given[0]), "remove it")
    elif facts.vocab_size and (
        fault := own.mtp_architecture_config.centroid_fault(facts.vocab_size)
    ):
        at = task.source_of(f"{_GEOMETRY}.num_centroids")
        yield Finding.error("bad-argument", fault, at, "choose a larger divisor of the vocabulary")
