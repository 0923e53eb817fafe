"""The losses, whose gradients are written by hand, against autograd."""

import pytest
import torch
from torch.nn import functional

from common.drafts.losses import OUTSIDE, Objective, losses_and_gradients


@pytest.mark.parametrize("share", [0.0, 0.3])
@pytest.mark.parametrize("distance", ["kl", "tv", "lk"])
def test_values_and_gradients_are_those_of_the_definitions(distance, share, monkeypatch):
    monkeypatch.setattr("common.drafts.losses._CPU_TILE", 7)
    logits, teacher = torch.randn(2, 5, 30, requires_grad=True), 2 * torch.randn(5, 30)
    labels = torch.tensor([3, OUTSIDE, 29, 0, 11])
    p, q = teacher.softmax(-1), logits.softmax(-1)
    overlap, kl = torch.minimum(p, q).sum(-1), (p * (p / q).log()).sum(-1)
    mix = (-3 * overlap).exp().detach()
    apart = {"kl": kl, "tv": 1 - overlap, "lk": mix * kl + (1 - mix) * (1 - overlap)}[distance]
    entropy = functional.cross_entropy(
        logits.mT, labels.expand(2, -1), reduction="none", ignore_index=OUTSIDE
    )
    expected = (1 - share) * apart + share * entropy
    objective = Objective(distance, share, wants_overlap=True)
    found = losses_and_gradients(logits.detach().clone(), teacher.clone(), labels, objective)
    torch.testing.assert_close(found.losses, expected)
    torch.testing.assert_close(found.overlaps, overlap)
    torch.testing.assert_close(found.gradients, torch.autograd.grad(expected.sum(), logits)[0])
