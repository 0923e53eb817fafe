"""The baseline that needs no training: repeat what followed the same tokens earlier."""

from torch import Tensor

from ..speculation import Verified

LONGEST_MATCH = 4


def continuation(tokens: list[int], count: int) -> list[int]:
    """What followed the latest earlier occurrence of the longest matching ending."""
    best, after = 0, len(tokens)
    for end in range(len(tokens) - 2, -1, -1):
        length = 0
        while length < min(LONGEST_MATCH, end + 1) and tokens[end - length] == tokens[-1 - length]:
            length += 1
        if length > best:
            best, after = length, end + 1
        if best == LONGEST_MATCH:
            break
    return tokens[after : after + count]


class NgramProposer:
    layers: tuple[int, ...] = ()
    reads_final = False

    def propose(self, verified: Verified, count: int) -> list[list[int]]:
        return [continuation(tokens, count) for tokens in verified.tokens]

    def keep(self, requests: Tensor) -> None:
        """It holds no state."""
