"""The packed decoder computes what transformers does, in memory that is linear in the prompts."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common.cpu import weights
from common.engines.hf.engine import HfEngine
from common.engines.hf.llama import is_llama
from common.engines.protocol import Request, Sampling
from common.errors import StepError
from tests.support.tiny import tiny_network

# Large enough for every matrix but the head to be packed.
WIDE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 2}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
GREEDY = Sampling(frozenset())


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "changes", "is_lean"),
    [
        (
            "llama",
            {"rope_parameters": LLAMA_3_ROPE, "attention_bias": True, "mlp_bias": True},
            True,
        ),
        ("mistral", {"sliding_window": None}, True),
        ("qwen2", {"rope_parameters": YARN}, True),
        ("qwen3", {}, True),
        ("gemma2", {}, False),
        ("phi3", {}, False),
    ],
)
def test_a_prompt_in_chunks_gives_the_log_probabilities_of_transformers(
    family, changes, is_lean, stored
):
    model = tiny_network(family, **WIDE | changes, max_position_embeddings=1024)
    for name, weight in model.named_parameters():
        drawn = torch.randn_like(weight) / 8 if name.endswith("bias") else weight.data
        weight.data = drawn.to(stored).float()
    prompt = torch.randint(272, (600,))
    with torch.no_grad():
        expected = model(prompt[None]).logits[0, -1].log_softmax(-1)
    assert is_llama(model) == is_lean
    scores = HfEngine(model).next_token_scores(Request(prompt.tolist(), 1))
    assert list(scores) == expected.topk(len(scores)).indices.tolist()
    assert list(scores.values()) == pytest.approx(expected[list(scores)].tolist(), abs=1e-4)


@pytest.mark.parametrize("has_fbgemm", [True, False])
@pytest.mark.parametrize("scale", [1e-7, 1, 1e6])
def test_packing_rounds_no_weight_of_a_target(monkeypatch, has_fbgemm, scale):
    if not has_fbgemm:
        monkeypatch.setattr(weights, "_has_fbgemm", lambda: False)
    weight, inputs = torch.randn(300, 256).bfloat16().float() * scale, torch.randn(2, 3, 256)
    expected = (inputs.double() @ weight.double().T).float()
    torch.testing.assert_close(weights.packed(weight)(inputs), expected, atol=1e-4 * scale, rtol=0)


def test_a_large_packed_head_finds_the_best_token():
    head, states = torch.randn(20_000, 256).half().float(), torch.randn(200, 1, 256)
    best = weights.argmax(weights.packed(head, exact=False)(states))
    assert (best == (states @ head.T).argmax(-1)).float().mean() > 0.99


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self.size = max(self.size, leaf.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_memory_is_linear_in_the_length_of_padded_prompts(family):
    engine = HfEngine(tiny_network(family, num_hidden_layers=1, max_position_embeddings=8192))

    def largest(length):
        prompts = [[7] * length, [9] * (length // 2)]
        with LargestTensor() as seen:
            engine.generate([Request(prompt, 2) for prompt in prompts], GREEDY, 2)
            list(engine.extract(prompts, [0], batch_tokens=2 * length))
        return seen.size

    assert largest(4000) < 5 * largest(1000)


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(frozenset(), 0.7, 0.9)])
def test_one_nan_weight_is_an_error_and_no_answer(sampling):
    model = tiny_network()
    model.model.layers[2].mlp.down_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(StepError, match="logits are not finite"):
        HfEngine(model).generate([Request([5, 6], 4)], sampling, 1)
