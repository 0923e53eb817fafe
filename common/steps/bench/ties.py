"""Tell rounding from a broken decoder, where an answer differs from the plain one."""

from dataclasses import replace

from ...engines.protocol import Decoder, Request, Sampling
from ...targets.media import shared_length

# In nats. bf16 holds logits between 16 and 32 in steps of 1/8, and two passes differ by a few.
_ROUNDING_IN_16_BITS, _ROUNDING_IN_FP32 = 0.3, 1e-3


def is_near_tie(
    engine: Decoder, sampling: Sampling, request: Request, tokens: list[int], plain: list[int]
) -> bool | None:
    """Whether both answers take one of the target's equally good tokens where they first differ.

    None if that cannot be told: sampled answers may differ anywhere.
    """
    if sampling.temperature:
        return None
    shared = shared_length(tokens, plain)
    if shared == min(len(tokens), len(plain)):
        return False
    scores = engine.next_token_scores(replace(request, prompt=request.prompt + plain[:shared]))
    if not scores:
        return None
    rounding = _ROUNDING_IN_FP32 if engine.dtype == "float32" else _ROUNDING_IN_16_BITS
    tied = {token for token, score in scores.items() if score >= max(scores.values()) - rounding}
    return {tokens[shared], plain[shared]} <= tied
