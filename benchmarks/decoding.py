"""Plain decoding of one request in our transformers engine, against transformers' `generate`.

The three take turns on each prompt, and every answer has the same length. Prefill counts. Prints
one line of JSON, whose `ratio` is ours over the faster dtype of `generate`.
"""

import argparse
import itertools
import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import ROOT
from common.engines.hf.engine import HfEngine
from common.engines.protocol import Request, Sampling
from common.prompts.prompt_set import PromptSet
from common.targets.chat import Chat
from common.targets.target import Target


def with_generate(model: Any, prompt: list[int], tokens: int) -> list[int]:
    ids = torch.tensor([prompt], device=model.device)
    settings = {
        "max_new_tokens": tokens,
        "do_sample": False,
        "eos_token_id": None,
        "pad_token_id": 0,
    }
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return list(output[0, len(prompt) :].tolist())


def with_ours(engine: HfEngine, prompt: list[int], tokens: int) -> list[int]:
    return engine.generate([Request(prompt, tokens)], Sampling(frozenset()), 1)[0].tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", default=str(ROOT / "examples/prompts/bench.jsonl"))
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=96)
    given = parser.parse_args()
    target, has_gpu = Target(given.model), torch.cuda.is_available()

    def model(dtype: torch.dtype) -> Any:
        return target.load_model(dtype=dtype, device_map="cuda" if has_gpu else "cpu")

    engine = HfEngine(model(torch.bfloat16 if has_gpu else torch.float32))
    sides: dict[str, Callable[[list[int], int], list[int]]] = {
        "ours": partial(with_ours, engine),
        "generate_float32": partial(with_generate, model(torch.float32)),
        "generate_bfloat16": partial(with_generate, model(torch.bfloat16)),
    }
    chat, seconds, same = Chat(target), dict.fromkeys(sides, 0.0), 0
    for row in itertools.islice(PromptSet(given.data).read(), given.prompts):
        prompt, answers = chat.prompt_ids(row.messages[:1]), {}
        for name, answer in sides.items():
            if row.id == 0:
                answer(prompt, 4)
            began = time.perf_counter()
            answers[name] = answer(prompt, given.tokens)
            seconds[name] += time.perf_counter() - began
        same += answers["ours"] == answers["generate_float32"]
    rates = {name: round(given.prompts * given.tokens / each, 1) for name, each in seconds.items()}
    figures = {
        "ratio": round(
            rates["ours"] / max(rates["generate_float32"], rates["generate_bfloat16"]), 2
        ),
        "tokens_per_s": rates,
        "same_as_generate_float32": same / given.prompts,
        "hardware": engine.hardware,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
