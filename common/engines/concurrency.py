"""How many sequences a server runs at a time. No heavy import: the dry run uses it."""

import math

from .flags import Flags
from .server_options import token_count

DEFAULT_CONCURRENCY = 256
"""The requests that a step keeps in flight on a server of its own, unless it is told otherwise."""
_LARGEST_VLLM_DEFAULT = 1024


def _number(flags: Flags, *names: str) -> int | None:
    """The value of a flag with these names. None if it is absent or no number."""
    for name in names:
        text = str(token_count(flags.value(name)))
        if text.isdecimal() and int(text) > 0:
            return int(text)
    return None


def max_num_seqs(flags: Flags, concurrency: int | None = None) -> int | None:
    """The `--max-num-seqs` of each vLLM replica, for a step that sends `concurrency` requests.

    vLLM's own default is 1024 on a large GPU. It sets memory aside for that many, and does not
    start if a hybrid model's recurrent states for them do not fit. So unless the recipe's `flags`
    give a value, we ask only for what the step can use.

    None means that the value is left to the recipe's `--config` file, which a flag would override.
    """
    if "max_num_seqs" in flags.names:
        return _number(flags, "max_num_seqs")
    if "config" in flags.names:
        return None
    if concurrency is None:
        wanted = DEFAULT_CONCURRENCY
    elif concurrency <= DEFAULT_CONCURRENCY:
        # Replicas are not loaded evenly, so each may get all of a few requests.
        wanted = concurrency
    else:
        replicas = _number(flags, "data_parallel_size", "dp") or 1
        wanted = max(math.ceil(concurrency / replicas), DEFAULT_CONCURRENCY)
    # vLLM refuses more sequences than a batch has tokens.
    batch_tokens = _number(flags, "max_num_batched_tokens") or _LARGEST_VLLM_DEFAULT
    return min(wanted, batch_tokens)
