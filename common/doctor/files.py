"""What a draft's files show, with no need to run the target."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..drafts.eagle3.options import LAYERS, stated_layers
from ..drafts.files import EMBEDDING
from ..drafts.folder import DraftFolder
from ..drafts.in_vllm import unread_by_vllm
from ..drafts.layouts import DECODER, section
from ..drafts.loading import read_tensors
from ..drafts.network import RotaryDraftNetwork
from ..engines.table import ENGINES
from ..targets.config import TargetShape
from ..targets.target import Target
from .diagnosis import DraftFault
from .options import DoctorOptions

_AGAIN = "Download or export the draft again"
# EAGLE3's norms that have weights, by the beginnings of their tensors' names.
_NORMS = {"fc_norm.": "fc_norm", "input_norm.": "norm_before_fc"}


def _decoder_keys(draft: DraftFolder) -> Mapping[str, Any]:
    return section(draft.config, DECODER) or draft.config


def _sizes(draft: DraftFolder, shape: TargetShape) -> Iterator[DraftFault]:
    keys = _decoder_keys(draft)
    for cause, key in (("hidden-size", "hidden_size"), ("vocabulary", "vocab_size")):
        own, targets = keys.get(key), getattr(shape, key)
        if own is not None and own != targets:
            text = f"the draft's {key} is {own}, and the target's is {targets}"
            yield DraftFault(cause, text, "Use a draft that was made for this target")


def _values(tensors: Mapping[str, Tensor]) -> Iterator[DraftFault]:
    weights = {name: each for name, each in tensors.items() if each.is_floating_point()}
    not_finite = [name for name, each in weights.items() if not each.float().isfinite().all()]
    if not_finite:
        fix = (
            f"{_AGAIN}. If they are still there, its training diverged: take an earlier checkpoint"
        )
        yield DraftFault("weights", f"{', '.join(not_finite[:3])} holds NaN or infinity", fix)
    # The parts that a successor of DFlash adds start at zero, and so may a bias.
    main = ("fc.", "lm_head.", "norm", "self_attn.", "mlp.", EMBEDDING)
    empty = [
        name
        for name, each in weights.items()
        if name.endswith("weight") and any(part in name for part in main) and not each.any()
    ]
    if empty:
        yield DraftFault("weights", f"{', '.join(empty[:3])} is all zeros", _AGAIN)


def _map_fault(offsets: Tensor | None, present: Tensor | None, vocab_size: int) -> str:
    """What is wrong with the map of a reduced vocabulary. Empty if nothing is."""
    if offsets is None:
        return "the draft has a reduced vocabulary, and no d2t to map it to the target's"
    marked = torch.empty(0, dtype=torch.int64)
    if present is not None:
        marked = present.nonzero().flatten()
    ids = torch.arange(len(offsets)) + offsets
    if torch.equal(ids, marked):
        return ""
    if torch.equal(offsets, marked) or ids.max() >= vocab_size > offsets.max():
        return "d2t seems to hold the target's ids, where engines take offsets"
    if ids.min() < 0 or ids.max() >= vocab_size:
        return "d2t leads to ids outside the target's vocabulary"
    if not offsets.any():
        return "d2t is all zeros, so engines take the draft's ids for the target's"
    if (ids.diff() <= 0).any():
        return "d2t does not lead to ascending ids, as that of every trainer does"
    if len(marked):
        return "d2t and t2d name different tokens"
    return ""


def _vocabulary_map(
    draft: DraftFolder, tensors: Mapping[str, Tensor], vocab_size: int
) -> Iterator[DraftFault]:
    own = draft.config.get("draft_vocab_size")
    if not isinstance(own, int) or own >= vocab_size:
        return
    fault = _map_fault(tensors.get("d2t"), tensors.get("t2d"), vocab_size)
    if fault:
        fix = "Save the d2t of its training, in which target id = draft id + d2t[draft id]"
        if "t2d" in tensors and int(tensors["t2d"].sum()) == own:
            fix += ". If t2d is right, that is t2d.nonzero()[:, 0] - arange(draft_vocab_size)"
        yield DraftFault("d2t", fault, fix)


def _norms(draft: DraftFolder, tensors: Mapping[str, Tensor]) -> Iterator[DraftFault]:
    keys = section(draft.config, "eagle_config") | draft.config
    for start, key in _NORMS.items():
        is_stored = any(name.startswith(start) for name in tensors)
        if is_stored != bool(keys.get(key)):
            text = f"{key} is {json.dumps(not is_stored)} in the config, and the tensors disagree"
            yield DraftFault("norms", text, f'Set "{key}": {json.dumps(is_stored)} in config.json')


def stored_faults(draft: DraftFolder, shape: TargetShape) -> list[DraftFault]:
    """Faults of the sizes and the tensors. With any of them, no trial would tell more."""
    assert draft.algorithm
    if draft.algorithm.is_part_of_target:
        return []
    found = list(_sizes(draft, shape))
    if found:
        return found
    tensors = {name.removeprefix("model."): t for name, t in read_tensors(draft.path).items()}
    found = [*_values(tensors), *_vocabulary_map(draft, tensors, shape.vocab_size)]
    if draft.algorithm.name == "eagle3":
        found += _norms(draft, tensors)
    return found


def _in_sglang(draft: DraftFolder, shape: TargetShape) -> dict[str, str]:
    assert draft.algorithm
    name = draft.algorithm.name
    faults = ENGINES["sglang"].draft_faults(name, draft.config, shape.vocab_size)
    if name == "eagle3" and DECODER not in draft.config:
        own = stated_layers(draft.config, shape.layers)
        nested = stated_layers({"eagle_config": draft.config.get("eagle_config")}, shape.layers)
        if own != nested:
            faults[LAYERS] = (
                f"SGLang takes the layers only from eagle_config, and gives the draft the inputs "
                f"of {nested} in place of {own}. List them there too, each less 1"
            )
    return faults


def unread_keys(draft: DraftFolder, shape: TargetShape, engine: str) -> Iterator[DraftFault]:
    """What the config says and an engine ignores. For an engine other than `engine`, as notes."""
    by_engine = {
        "vllm": unread_by_vllm(draft.config, shape.layers),
        "sglang": _in_sglang(draft, shape),
    }
    for name, faults in by_engine.items():
        for fault in faults.values():
            text, _, fix = fault.partition(". ")
            fix = fix or "Serve it with vLLM"
            yield DraftFault("ignored-key", text, fix, is_note=name != engine)


def short_reach(
    model: RotaryDraftNetwork, target: Target, options: DoctorOptions
) -> Iterator[DraftFault]:
    own, served = model.config.max_position_embeddings, target.shape.max_positions or 0
    if own < (options.context or served):
        yield DraftFault(
            "length",
            f"the draft's max_position_embeddings is {own}, and vLLM drafts nothing past that",
            f'Set "max_position_embeddings": {served or options.context} in its config.json',
        )
