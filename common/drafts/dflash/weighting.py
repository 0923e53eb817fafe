"""How much each position of a block weighs in the loss."""

import torch
from torch import Tensor

from ..distillation import ChunkHooks
from ..losses import TokenLosses
from .options import DflashOptions


def _pace(chances: Tensor, counted: Tensor, floor: float) -> Tensor:
    """D-PACE's weights [blocks, drafted], from the draft's probabilities of the stored tokens.

    With c = floor + (1 - floor) · probability, the expected number of accepted tokens is about
    Σ_k Π_(i ≤ k) c_i. A position j weighs as much as its log c_j moves that sum:

        w_j = Σ_(k ≥ j) Π_(i ≤ k) c_i
    """
    reached = (floor + (1 - floor) * chances).cumprod(-1) * counted
    return reached.flip(-1).cumsum(-1).flip(-1)


def fixed_weights(options: DflashOptions, drafted: int) -> Tensor:
    """The part of the weights [drafted] that does not depend on the draft's guesses."""
    if options.dflash_position_weights == "dpace":
        # A draft that gives each token a chance of a half gets weights that add up to one.
        usual = _pace(torch.full((drafted,), 0.5), torch.ones(drafted), options.dflash_dpace_alpha)
        return (1 / usual.sum()).expand(drafted)
    decay = (-torch.arange(drafted) / (options.dflash_loss_decay_factor or torch.inf)).exp()
    return decay / decay.sum()


class BlockHooks(ChunkHooks):
    """Weighs the guesses of whole blocks, and keeps what a successor's own losses need."""

    def __init__(self, options: DflashOptions, drafted: int) -> None:
        super().__init__(tokens_together=drafted)
        self._options = options
        self.weights: list[Tensor] = []
        """For each chunk, [tokens]."""
        self.overlaps: list[Tensor] = []

    def weigh(self, weights: Tensor, losses: TokenLosses) -> Tensor:
        options = self._options
        if options.dflash_position_weights == "dpace":
            by_block = weights.view(-1, self.tokens_together)
            chances = losses.label_probabilities.view_as(by_block)
            weights = weights * _pace(chances, by_block > 0, options.dflash_dpace_alpha).view(1, -1)
        self.weights.append(weights[0])
        if losses.overlaps is not None:
            self.overlaps.append(losses.overlaps[0])
        return weights
