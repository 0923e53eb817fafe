"""Drafts that an engine loads without complaint, but does not compute as they were trained.

The output stays right, since the target verifies it. Only the acceptance falls, and nothing says
why. No heavy import: the dry run uses it.
"""

from collections.abc import Mapping
from typing import Any


def no_faults(method: str, draft: Mapping[str, Any], vocab_size: int | None) -> dict[str, str]:
    return {}


def sglang_faults(method: str, draft: Mapping[str, Any], vocab_size: int | None) -> dict[str, str]:
    """What SGLang would get wrong, by the key of the draft's config that asks for it.

    `draft` has the keys of the draft's `config.json`. A training option has the same name as its
    key, after the last dot. `vocab_size` is the target's, if it is known.
    """
    faults = {}
    drafted = draft.get("draft_vocab_size")
    if method == "dflash" and drafted and (vocab_size is None or drafted < vocab_size):
        faults["draft_vocab_size"] = (
            "SGLang ignores the head of a DFlash draft with a reduced vocabulary, and drafts "
            "with the target's head"
        )
    # The format of `speculators` has it on, unless it says otherwise.
    is_speculators_format = "transformer_layer_config" in draft
    nested = draft.get("eagle_config") or {}
    default = nested.get("norm_before_residual", is_speculators_format)
    if method == "eagle3" and draft.get("norm_before_residual", default):
        faults["norm_before_residual"] = (
            "SGLang ignores norm_before_residual, and starts the draft's residual from the state "
            "before its norm"
        )
    return faults
