"""A reduced vocabulary: the draft predicts only the tokens that the target uses most."""

from torch import Tensor


def most_frequent(token_counts: Tensor, size: int) -> Tensor:
    """[size] target ids, ascending. Ties go to low ids, which tokenizers give to common tokens."""
    return token_counts.argsort(descending=True, stable=True)[:size].sort().values
