import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.drafts.ngram import NgramProposer, continuation
from common.engines.hf.batches import alike
from common.engines.hf.engine import HfEngine
from common.engines.hf.runner import ModelRunner
from common.engines.hf.sampling import pick
from common.engines.protocol import Request, Sampling, Speculation
from common.errors import StepError
from common.formats.results import Tree
from tests.support.tiny import tiny_network

PROMPTS = [[5, 9, 200, 31, 7, 7, 80], [44, 3], [17, 18, 19, 20]]
REQUESTS = [Request(prompt, 20 + 3 * n, seed=n) for n, prompt in enumerate(PROMPTS)]
GREEDY, CHAIN = Sampling(frozenset()), Tree()


@pytest.fixture(scope="module")
def model():
    return tiny_network(initializer_range=0.2)


def uncached(model, request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(request.prompt) :]


class Oracle:
    """Knows the answers, and spoils each token whose place in the sequence `period` divides."""

    reads_final = False
    layers = (2,)

    def __init__(self, model, answers, period):
        self.model, self.period = model, period
        self.sequences = [prompt + answer for prompt, answer in zip(PROMPTS, answers, strict=True)]

    def propose(self, verified, count):
        proposals = []
        for row, tokens in enumerate(verified.tokens):
            last = verified.last[row]
            states = self.model(
                torch.tensor([tokens[:-1]]), output_hidden_states=True
            ).hidden_states
            torch.testing.assert_close(
                verified.states["layer_2"][row, last], states[2][0, -1], atol=1e-3, rtol=1e-3
            )
            assert verified.following[row, last] == tokens[-1]
            assert verified.positions[row, last] == len(tokens) - 2 == verified.mask[row].sum() - 1
            whole = next(s for s in self.sequences if s[: len(tokens)] == tokens)
            ahead = list(enumerate(whole))[len(tokens) :][:count]
            proposals.append([token ^ (at % self.period == 0) for at, token in ahead])
        return proposals

    def candidates(self, verified, count):
        """Where it spoils a token, the right one is its second choice."""
        proposals = self.propose(verified, 3)
        for depth in range(3):
            best = torch.tensor([[*row, 0, 0, 0][depth] for row in proposals])
            chances = torch.tensor([[0.8, 0.15, 0.01]] * len(best))
            yield torch.stack([best, best ^ 1, best ^ 2], 1), chances

    def keep(self, rows):
        pass


def speculate(model, answers, period, concurrency, sampling=GREEDY, tree=CHAIN):
    speculation = Speculation("oracle", 3, lambda: Oracle(model, answers, period), tree=tree)
    return HfEngine(model).generate(REQUESTS, sampling, concurrency, speculation)


def test_batched_generation_equals_decoding_each_prompt_with_no_cache(model):
    answers = HfEngine(model).generate(REQUESTS, GREEDY, concurrency=3)
    assert [answer.tokens for answer in answers] == [uncached(model, r) for r in REQUESTS]


@pytest.mark.parametrize("concurrency", [1, 5, 16])
def test_a_refilled_batch_stays_full_and_gives_the_same_answers(model, concurrency, monkeypatch):
    draw = random.Random(0)
    sizes = [(draw.choice([1, 3, 9, 90]), draw.choice([1, 2, 12, 50])) for _ in range(30)]
    requests = [Request(draw.choices(range(272), k=prompt), answer) for prompt, answer in sizes]
    waiting, rows = list(enumerate(requests)), []

    def take(count):
        return [waiting.pop() for _ in waiting[:count]]

    def forward(network, tokens, *others):
        if waiting:
            rows.append(len(tokens) if tokens.shape[1] == 1 else None)
        return original(network, tokens, *others)

    original = ModelRunner.forward
    monkeypatch.setattr(ModelRunner, "forward", forward)
    found = dict(HfEngine(model).stream(take, GREEDY, concurrency, lambda _: None))
    assert [found[n].tokens for n in range(30)] == [uncached(model, r) for r in requests]
    steps = list(filter(None, rows))
    assert sum(steps) / len(steps) >= 0.75 * concurrency


@given(st.lists(st.integers(1, 3000), max_size=80), st.integers(1, 20000))
def test_batches_hold_each_row_once_with_little_padding(lengths, most):
    batches = list(alike([[0] * length for length in lengths], most))
    assert sorted(n for batch in batches for n in batch) == list(range(len(lengths)))
    for sizes in ([lengths[n] for n in batch] for batch in batches):
        padded = max(sizes) * len(sizes)
        assert padded <= most or len(sizes) == 1
        assert padded - sum(sizes) <= max(0.1 * padded, 64)


def test_an_answer_ends_with_its_stop_token(model):
    whole = uncached(model, REQUESTS[0])
    [answer] = HfEngine(model).generate(REQUESTS[:1], Sampling(frozenset({whole[6]})), 1)
    assert answer.tokens == whole[: whole.index(whole[6]) + 1]


@pytest.mark.parametrize("concurrency", [1, 3])
@pytest.mark.parametrize(("period", "gain"), [(1, 1), (3, 3), (1000, 4)])
def test_speculation_keeps_the_output_and_gains_what_was_right(model, concurrency, period, gain):
    expected = [uncached(model, request) for request in REQUESTS]
    answers = speculate(model, expected, period, concurrency)
    assert [answer.tokens for answer in answers] == expected
    for answer in answers:
        assert set(answer.gains[1:-1]) == {gain}
        assert sum(answer.gains) == len(answer.tokens) - 1


@pytest.mark.parametrize("family", ["llama", "phi3"])
@pytest.mark.parametrize("concurrency", [1, 3])
@pytest.mark.parametrize(
    ("period", "tokens", "gains"), [(1, 4, {1}), (1, 5, {2}), (3, 7, {3}), (1000, 7, {4})]
)
def test_a_tree_keeps_the_output_and_gains_the_leaf_that_was_right(
    family, concurrency, period, tokens, gains
):
    model = tiny_network(family, initializer_range=0.2)
    for sampling in (GREEDY, Sampling(frozenset(), temperature=1.0)):
        expected = [each.tokens for each in HfEngine(model).generate(REQUESTS, sampling, 1)]
        answers = speculate(model, expected, period, concurrency, sampling, Tree(3, tokens))
        assert [answer.tokens for answer in answers] == expected
        found = {gain for answer in answers for gain in answer.gains[1:-1]}
        assert found == gains


def test_a_tree_is_refused_behind_a_sliding_window():
    with pytest.raises(StepError, match="leave out --eagle-topk"):
        speculate(tiny_network("mistral", sliding_window=5), [[]] * 3, 1, 1, tree=Tree(2))


def test_roll_back_is_exact_behind_a_sliding_window():
    model = tiny_network("mistral", sliding_window=5, initializer_range=0.2)
    expected = [uncached(model, request) for request in REQUESTS]
    assert [answer.tokens for answer in speculate(model, expected, 3, 1)] == expected


def test_a_sampled_answer_depends_on_its_seed_and_not_on_batching_or_speculation(model):
    sampling, engine = Sampling(frozenset(), temperature=1.0), HfEngine(model)
    alone = [answer.tokens for answer in engine.generate(REQUESTS, sampling, 1)]
    assert [answer.tokens for answer in speculate(model, alone, 3, 3, sampling)] == alone
    assert engine.generate([Request(PROMPTS[0], 20, seed=9)], sampling, 1)[0].tokens != alone[0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.6, 0.3]),
        ({"top_k": 1}, [0, 1, 0]),
        ({"top_p": 0.7}, [0, 2 / 3, 1 / 3]),
        ({"temperature": 0.5}, [1 / 46, 36 / 46, 9 / 46]),
    ],
)
def test_sampling_follows_its_settings(settings, expected):
    logits = torch.tensor([0.1, 0.6, 0.3]).log().expand(1, 4000, 3)
    tokens = pick(logits, [Sampling(frozenset(), **{"temperature": 1.0} | settings)], [0], [0])
    assert (tokens[0].bincount(minlength=3) / 4000).tolist() == pytest.approx(expected, abs=0.03)


def test_ngram_lookup_prefers_the_longest_match_and_stays_exact(model):
    assert continuation([1, 2, 3, 4, 9, 2, 7, 1, 2], 2) == [3, 4]
    assert continuation([1, 2, 3], 2) == []
    answers = HfEngine(model).generate(REQUESTS, GREEDY, 3, Speculation("ngram", 3, NgramProposer))
    assert [answer.tokens for answer in answers] == [uncached(model, r) for r in REQUESTS]


def test_extracted_states_are_layer_inputs_and_no_logits_are_made(model):
    with model.lm_head.register_forward_hook(lambda *_: pytest.fail("the head ran")):
        found = dict(HfEngine(model).extract(PROMPTS, [0, 2, 4], batch_tokens=14))
    for number, prompt in enumerate(PROMPTS):
        hidden = model(torch.tensor([prompt]), output_hidden_states=True).hidden_states
        ours = found[number] | {"layer_4": model.model.norm(found[number]["layer_4"])}
        expected = {"layer_0": 0, "layer_2": 2, "layer_4": 4, "final": 4}
        torch.testing.assert_close(
            ours, {k: hidden[i][0] for k, i in expected.items()}, atol=1e-4, rtol=1e-4
        )
