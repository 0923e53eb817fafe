import pytest
import torch

from common.drafts.eagle3 import draft as eagle3
from common.drafts.eagle3.options import Eagle3Options
from common.samples.batch import Batch, Sample
from common.targets.config import TargetShape
from common.targets.weights import TargetWeights

VOCAB, HIDDEN, PERIOD, LAYERS = 500, 128, 40, (1, 2, 3)
CONFIG = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "rope_theta": 1e6,
}


def make_target(**config):
    torch.manual_seed(0)
    # Real embeddings share a large mean, and a head need not be tied to them.
    embedding = torch.randn(VOCAB, HIDDEN) + torch.randn(HIDDEN)
    head = embedding @ torch.linalg.qr(torch.randn(HIDDEN, HIDDEN)).Q
    return TargetWeights(TargetShape.of(CONFIG | config), {"embedding": embedding, "head": head})


def sample_of(target, ids, first_answer_token):
    """Each layer's state is a token's embedding plus that of a token up to two places earlier."""
    own, head = target.tensors["embedding"][ids], target.tensors["head"]
    states = {f"layer_{n}": n * (own + own.roll(n - 1, 0)) for n in LAYERS}
    tensors = {name: state + torch.randn_like(state) / 2 for name, state in states.items()}
    final, mask = (head - head.mean(0))[ids.roll(-1)], torch.arange(len(ids)) >= first_answer_token
    return Sample(tensors | {"final": final, "input_ids": ids, "loss_mask": mask})


def sample(target, repeats):
    """Random tokens, then an answer that repeats them or not."""
    prompt, other = torch.randint(VOCAB, (2, PERIOD))
    return sample_of(target, torch.cat([prompt, prompt if repeats else other]), PERIOD)


def untrained(target, init, device="cpu", **geometry):
    options = Eagle3Options(eagle_attention_init=init, eagle_architecture_config=geometry)
    draft = eagle3.create(options, target, LAYERS, torch.zeros(VOCAB)).to(device)
    if draft.needs_priming:
        rows = (Batch.of([sample(target, False) for _ in range(8)]) for _ in range(10**6))
        draft.prime(row.to(torch.device(device)) for row in rows)
    return draft.cpu()


def share_right(draft, target, repeats):
    batch = Batch.of([sample(target, repeats) for _ in range(8)])
    return float(draft.accepted(batch, 1).sum() / batch.loss_mask.sum())


@pytest.mark.parametrize(
    "geometry", [{}, {"fc_norm": True}, {"norm_before_fc": True, "norm_before_residual": True}]
)
def test_before_any_step_it_continues_what_its_context_holds(geometry):
    target = make_target()
    draft = untrained(target, "copy", **geometry)
    assert share_right(draft, target, repeats=True) > 0.7
    assert share_right(draft, target, repeats=False) < 0.05
    assert share_right(untrained(target, "random", **geometry), target, repeats=True) < 0.05


def test_it_tells_equal_pairs_of_tokens_apart_by_what_came_before_them():
    """Two phrases share their two middle tokens. Only their first token tells how they end."""
    target = make_target()
    draft = untrained(target, "copy", num_attention_heads=1, num_key_value_heads=1)
    samples = []
    for _ in range(100):
        phrases = torch.randperm(VOCAB)[:10].view(2, 5)
        phrases[1, 2:4] = phrases[0, 2:4]
        ids = torch.cat([phrases.flatten(), phrases[int(torch.randint(2, ()))]])
        samples.append(sample_of(target, ids, first_answer_token=len(ids) - 2))
    assert float(draft.accepted(Batch.of(samples), 1).sum()) > 70


@pytest.mark.parametrize(
    "config",
    [
        {"rope_theta": 10.0},
        {"partial_rotary_factor": 0.25},
        {"num_key_value_heads": 4, "head_dim": 128},
        {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 4},
    ],
)
def test_any_geometry_gets_weights_that_learn(config):
    target = make_target(**config)
    draft = untrained(target, "copy")
    draft(Batch.of([sample(target, True)])).backward()
    assert all(w.grad.isfinite().all() and w.grad.any() for w in draft.parameters())
