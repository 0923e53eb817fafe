"""The parts that fit a dump's size budget.

They follow from the input alone, so all elements agree on them without communicating, before any
of them loads the model.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

import torch

from ..engines.launch import Launch
from ..errors import StepError
from ..formats.conversations import Conversation, count_tokens
from ..formats.names import INT8_BLOCK
from ..formats.parts import PartFolder
from ..formats.prefixes import holds_prefixes, shared_prefixes, shared_tokens
from .conversations import ConversationSource

# Ids, the mask and M-RoPE positions; offsets, keys, prefix and source; the header and the receipt.
_TOKEN_BYTES, _SAMPLE_BYTES, _PART_BYTES = 33, 64, 8192


def _value_bytes(launch: Launch, settings: Mapping[str, object], is_server: bool) -> float:
    """The bytes that one channel of one state takes on disk."""
    if settings["store"] == "int8":
        return 1 + 2 / math.gcd(launch.target.shape.hidden_size, INT8_BLOCK)
    if is_server or (launch.flags.value("dtype") or "auto") != "auto":
        if launch.dtype in ("bfloat16", "float16", "half"):
            return 2
        return 4
    # transformers computes in half precision only on a GPU.
    if torch.cuda.is_available():
        return 2
    return 4


def _counted(folder: PartFolder, conversations: list[Conversation], length: int) -> Counter[str]:
    samples = [sample.cut(length) for each in conversations for sample in each.samples]
    counts = count_tokens(samples)
    if holds_prefixes(folder.manifest):
        counts["shared_tokens"] = shared_tokens(shared_prefixes(samples))
    return counts


def _counts(
    folder: PartFolder, source: ConversationSource, parts: list[int], length: int
) -> Iterator[tuple[int, Mapping[str, int]]]:
    """Yield each of `parts` with its counts of samples and tokens.

    The query's own counts will do, unless the first part shows that samples share prefixes.
    """
    if not parts:
        return
    if source.counts:
        [(_, first)] = source.read(source.available[:1])
        if not _counted(folder, first, length)["shared_tokens"]:
            yield from ((part, source.counts(part)) for part in parts)
            return
    for part, conversations in source.read(parts):
        yield part, _counted(folder, conversations, length)


def affordable(
    folder: PartFolder, source: ConversationSource, launch: Launch, is_server: bool, max_gb: float
) -> list[int]:
    """The parts to have within `max_gb`: those that exist, and then the first that still fit."""
    settings, published = folder.manifest.settings, set(folder.published())
    values = (len(settings["layers"]) + 1) * launch.target.shape.hidden_size
    states = values * _value_bytes(launch, settings, is_server)
    # Each state has a checksum, and in int8 so has its scale.
    checksums = len(settings["layers"]) + 1
    if settings["store"] == "int8":
        checksums *= 2
    states += 8 * checksums
    missing = [part for part in source.available if part not in published]
    chosen, left = sorted(published), max_gb * 1e9

    def size(counts: Mapping[str, int]) -> float:
        samples = counts.get("samples", 0)
        tokens = min(counts.get("tokens", 0), samples * launch.length)
        stored = tokens - counts.get("shared_tokens", 0)
        return stored * states + tokens * _TOKEN_BYTES + samples * _SAMPLE_BYTES + _PART_BYTES

    left -= sum(size(counts) for _, counts in _counts(folder, source, chosen, launch.length))
    for part, counts in _counts(folder, source, missing, launch.length):
        left -= size(counts)
        if left < 0:
            break
        chosen.append(part)
    if not chosen:
        raise StepError(
            "bad-argument",
            f"--max-gb is {max_gb:g}, and the first part alone takes {max_gb - left / 1e9:.3g}. "
            "Raise it, or lower the query's --part-size.",
        )
    if len(chosen) < len(source.available):
        print(f"--max-gb {max_gb:g} holds {len(chosen)} of {len(source.available)} parts")
    return chosen
