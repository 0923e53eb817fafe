"""A target drifts while it is tuned. A frozen draft falls behind; one that trains along holds up.

    uv run examples/python/changing_target.py

SmolLM2 is tuned to answer in capitals. Acceptance is measured on its own greedy answers to prompts
that neither draft is trained on.
"""

import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import draftline

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = (
    "Describe the {}.",
    "What does the {} eat?",
    "Where does the {} live?",
    "Is the {} a pet?",
)
ANIMALS = """fox owl bear wolf deer frog horse goat whale shark eagle otter tiger lion camel rabbit
mouse snake zebra panda seal crow duck sheep moose crab bat bee""".split()  # noqa: SIM905
HELD_OUT, ANSWER_TOKENS, ROWS = 24, 40, 4
WARM_UP_EPOCHS, ROUNDS = 8, 2
DRAFT_SCALE = 0.1

torch.manual_seed(0)
random.seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
target = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)

Pair = tuple[list[int], list[int]]


def answered(prompts: Sequence[list[int]]) -> list[Pair]:
    inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(device)
    rows = target.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False)
    answers = rows[:, inputs["input_ids"].shape[1] :].tolist()
    ended = ([*itertools.takewhile(lambda t: t != tokenizer.eos_token_id, a)] for a in answers)
    return list(zip(prompts, ended, strict=True))


def forward(pairs: Sequence[Pair], model: Callable[..., Any] = target.model) -> tuple[Any, ...]:
    """The target's output, and what a draft takes beside it."""
    inputs = tokenizer.pad({"input_ids": [p + a for p, a in pairs]}, return_tensors="pt").to(device)
    ids, real = inputs["input_ids"], inputs["attention_mask"]
    answer_lengths = torch.tensor([len(answer) for _, answer in pairs], device=device)
    is_answer = torch.arange(ids.shape[1], 0, -1, device=device) <= answer_lengths[:, None]
    positions = (real.cumsum(1) - 1).clamp(min=0)
    labels = {"labels": ids.masked_fill(~is_answer, -100)} if model is target else {}
    output = model(**inputs, **labels, position_ids=positions, output_hidden_states=True)
    return output, ids, is_answer, real


def in_batches(pairs: Sequence[Pair]) -> list[Sequence[Pair]]:
    return [pairs[first : first + ROWS] for first in range(0, len(pairs), ROWS)]


def prompt_of(question: str) -> list[int]:
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])


prompts = [prompt_of(question.format(animal)) for question in QUESTIONS for animal in ANIMALS]
random.shuffle(prompts)
plain = answered(prompts[HELD_OUT:])
shouted = [(p, tokenizer.encode(tokenizer.decode(a).upper())[:ANSWER_TOKENS]) for p, a in plain]

# One draft, trained for the target as it is now. A real one would come from start_from=FOLDER.
counts = torch.tensor([token for _, answer in plain + shouted for token in answer]).bincount()
along, frozen = (
    draftline.Companion(target, token_counts=counts, options={"draft_vocab_size": 2048})
    for _ in range(2)
)
draft_optimizer = torch.optim.AdamW(along.parameters(), lr=1e-3)
with torch.no_grad():
    passes = list(map(forward, in_batches(plain)))
for seen in passes * WARM_UP_EPOCHS:
    along(*seen).backward()
    draft_optimizer.step()
    draft_optimizer.zero_grad()
frozen.load_state_dict(along.state_dict())


@torch.no_grad()
def report(steps: int) -> None:
    pairs = answered(prompts[:HELD_OUT])
    seen = forward(pairs)
    lengths = [draft.measure(*seen).length for draft in (frozen, along)]
    print(f"{steps:5}{lengths[0]:8.2f}{lengths[1]:8.2f}  {tokenizer.decode(pairs[0][1])[:50]!r}")


print("steps  frozen   along  an answer")
report(0)
target_optimizer = torch.optim.AdamW(target.parameters(), lr=1e-4, fused=True)
for done in range(1, ROUNDS + 1):
    for pairs in in_batches(shouted):
        seen = forward(pairs, target)
        (seen[0].loss + DRAFT_SCALE * along(*seen)).backward()
        for optimizer in (target_optimizer, draft_optimizer):
            optimizer.step()
            optimizer.zero_grad()
    report(done * len(in_batches(shouted)))
