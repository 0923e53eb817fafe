"""Drafts that an engine loads without complaint, but does not compute as they were trained.

The output stays right, since the target verifies it. Only the acceptance falls, and nothing says
why. No heavy import: the dry run uses it.
"""

from collections.abc import Mapping
from typing import Any


def no_faults(method: str, draft: Mapping[str, Any], vocab_size: int | None) -> dict[str, str]:
    """For an engine that computes every draft as we do."""
    return {}


def _section(draft: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    section = draft.get(key)
    if isinstance(section, Mapping):
        return section
    return {}


def _is_reduced(draft_vocab_size: object, vocab_size: int | None) -> bool:
    if not isinstance(draft_vocab_size, int):
        return False
    return vocab_size is None or draft_vocab_size < vocab_size


def sglang_faults(method: str, draft: Mapping[str, Any], vocab_size: int | None) -> dict[str, str]:
    """What SGLang would get wrong, by the key of the draft's config that asks for it.

    `draft` has the keys of the draft's `config.json`. A training option has the same name as its
    key, after the last dot. `vocab_size` is the target's, if it is known.
    """
    faults = {}
    if method in ("dflash", "dspark") and _is_reduced(draft.get("draft_vocab_size"), vocab_size):
        faults["draft_vocab_size"] = (
            "SGLang ignores the head of a block draft with a reduced vocabulary, and drafts "
            "with the target's head"
        )
    nested = _section(draft, "eagle_config").get("norm_before_residual")
    if method == "eagle3" and draft.get("norm_before_residual", nested):
        faults["norm_before_residual"] = (
            "SGLang ignores norm_before_residual, and starts the draft's residual from the state "
            "before its norm"
        )
    factor = _section(draft, "rope_parameters").get("partial_rotary_factor", 1)
    if method != "mtp" and factor != 1 and "partial_rotary_factor" not in draft:
        faults["rope_parameters"] = (
            "SGLang does not read partial_rotary_factor from rope_parameters, and rotates the "
            f'whole head. Add "partial_rotary_factor": {factor} at the top of its config.json'
        )
    return faults
