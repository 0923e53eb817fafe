"""The benchmark: the same prompts through each method, timed side by side."""

import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...data.atomic import write_json
from ...data.manifest import Manifest, has_manifest, read_manifest
from ...data.parts import PartFolder, all_parts
from ...data.prompts import Prompt, PromptSet, Rejects
from ...data.trained import read_trained_keys
from ...drafts.ngram import NgramProposer
from ...drafts.table import ALGORITHMS
from ...engines.protocol import Engine, Speculation
from ...engines.table import ENGINES
from ...errors import StepError
from ...options.declaration import Content
from ...targets.chat import Chat
from ...targets.target import Target
from ...targets.weights import TargetWeights
from ..job import Job
from ..share import Share
from ..turns import Rounds, sampling_of, token_meter
from .options import BASELINES, BenchOptions
from .results import VERSION, Measured, enforce_gate, method_figures

Methods = dict[str, Speculation | None]


def _draft_folder(options: BenchOptions) -> Path | None:
    if options.speculative_algorithm in BASELINES:
        return None
    folder = Path(str(options.draft_model_dir))
    if not (folder / "config.json").is_file():
        raise StepError("missing-input", f"{folder} holds no draft: it has no config.json")
    return folder


def _unseen_prompts(options: BenchOptions, draft: Path | None) -> tuple[list[Prompt], int]:
    """The first prompts that training never saw, and how many others were passed over."""
    trained, rejects = read_trained_keys(draft) if draft else set(), Rejects()
    prompts: list[Prompt] = []
    seen = 0
    for prompt in PromptSet(options.data, options.data_split).read(rejects):
        if prompt.key in trained:
            seen += 1
        else:
            prompts.append(prompt)
        if len(prompts) == options.num_requests:
            break
    rejects.enforce(len(prompts) + seen, options.max_broken_share)
    if not prompts:
        raise StepError("bad-data", f"{options.data} holds no prompt that training did not see")
    print(f"{len(prompts)} prompts; passed over {seen} that the draft was trained on")
    return prompts, seen


def _methods(options: BenchOptions, target: Target, folder: Path | None, engine: Engine) -> Methods:
    """`none` comes first: the others are held to its answers."""
    methods: Methods = {"none": None}
    if options.speculative_algorithm != "none":
        methods["ngram"] = Speculation("ngram", options.draft_length, NgramProposer)
    if folder:
        algorithm = ALGORITHMS[options.speculative_algorithm]
        draft = algorithm.module().load(
            folder, TargetWeights.load(target, algorithm.target_weights)
        )
        # Parameters only: rope frequencies must stay in full precision.
        for parameter in draft.parameters():
            parameter.data = parameter.data.to(getattr(torch, engine.dtype))
        draft.to(engine.device)
        methods["draft"] = Speculation(algorithm.name, options.draft_length, draft.proposer, folder)
    return methods


class Bench:
    def __init__(self, options: BenchOptions, engine: Engine, chat: Chat, methods: Methods) -> None:
        self._options, self._chat, self._methods = options, chat, methods
        self._generate = partial(
            engine.generate, sampling=sampling_of(options, chat), concurrency=options.concurrency
        )
        self._rejects = Rejects()
        self._warm = False

    def measure(
        self, prompts: Sequence[Prompt], advance: Callable[[float], None]
    ) -> list[dict[str, Measured]]:
        """Every method gets the history of plain decoding, so all answer the same requests."""
        options = self._options
        rounds = Rounds(
            prompts,
            self._chat,
            self._rejects,
            max_tokens=options.output_length,
            max_length=options.max_seq_len,
            seed=options.seed,
        )
        meter = token_meter(rounds.planned * options.output_length * len(self._methods), advance)
        measured: dict[int, dict[str, Measured]] = defaultdict(lambda: defaultdict(Measured))
        while turns := rounds.next_turns():
            requests = [turn.request for turn in turns]
            answers = {}
            for name, speculation in self._methods.items():
                if not self._warm:
                    self._generate([replace(requests[0], max_tokens=4)], speculation=speculation)
                began = time.perf_counter()
                answers[name] = self._generate(requests, speculation=speculation, on_tokens=meter)
                seconds = (time.perf_counter() - began) / len(turns)
                for turn, answer, plain in zip(turns, answers[name], answers["none"], strict=True):
                    total = measured[turn.prompt.id][name]
                    total.tokens += len(answer.tokens)
                    total.seconds += seconds
                    total.gains += answer.gains
                    total.identical &= answer.tokens == plain.tokens
            self._warm = True
            for turn, answer in zip(turns, answers["none"], strict=True):
                rounds.record(turn, answer.tokens)
        return list(measured.values())


def _manifest(options: BenchOptions, prompts: list[Prompt], draft: Path | None) -> Manifest:
    asked = json.dumps([prompt.messages for prompt in prompts]).encode()
    ours = draft is not None and has_manifest(draft)
    settings = options.marked(Content) | {
        "model": options.model,
        "draft": read_manifest(draft, "draft").digest if draft and ours else str(draft),
        "prompts": hashlib.sha256(asked).hexdigest()[:16],
    }
    settings |= ENGINES[options.engine].settings(options.engine_flags)
    size = max(options.concurrency, 4) // options.concurrency * options.concurrency
    facts = {"rows": len(prompts), "part_size": size}
    return Manifest("benchmark", settings, all_parts(len(prompts), size), facts)


def _results(options: BenchOptions, folder: PartFolder, target: Target) -> dict[str, Any]:
    stored = [p for part in folder.published() for p in json.loads(folder.path(part).read_bytes())]
    if not stored:
        raise StepError("bad-data", "no prompt fits --max-seq-len and the chat template")
    by_method = {name: [Measured(**prompt[name]) for prompt in stored] for name in stored[0]}
    receipt = folder.receipt(0)
    return {
        "version": VERSION,
        "engine": ENGINES[options.engine].name,
        "rehearsal": target.is_twin,
        "model": options.model,
        "algorithm": options.speculative_algorithm,
        "hardware": receipt["hardware"],
        "dtype": receipt["dtype"],
        "prompts": len(stored),
        "draft_length": options.draft_length,
        "output_length": options.output_length,
        "concurrency": options.concurrency,
        "temperature": options.temperature,
        "methods": {
            name: method_figures(prompts, by_method["none"], options.draft_length)
            for name, prompts in by_method.items()
        },
    }


def run(options: BenchOptions, job: Job, _: str) -> None:
    draft = _draft_folder(options)
    prompts, seen = _unseen_prompts(options, draft)
    target = Target(options.model, options.trust_remote_code)
    chat = Chat(target, options.chat_template, options.chat_template_kwargs)
    folder = PartFolder.create(Path(options.save_dir), _manifest(options, prompts, draft))
    share, size = Share(folder, job, "prompts"), folder.manifest.facts["part_size"]
    if share.left:
        engine = ENGINES[options.engine].start(target, options.engine_flags)
        bench = Bench(options, engine, chat, _methods(options, target, draft, engine))
        job.progress.begin("working")
        for part in list(share.left):
            batch = prompts[part * size : (part + 1) * size]
            measured = bench.measure(batch, partial(share.advance, part))
            receipt = {"counts": {}, "hardware": engine.hardware, "dtype": engine.dtype}
            with share.publishing(part, receipt) as path:
                plain = [{name: asdict(m) for name, m in prompt.items()} for prompt in measured]
                path.write_text(json.dumps(plain))
    results = _results(options, folder, target)
    results["trained_prompts_left_out"] = seen
    write_json(folder.root / "results.json", results)
    for name, figures in results["methods"].items():
        print(
            f"{name}: acceptance length {figures['acceptance_length']:.3f}, "
            f"{figures['tokens_per_s']:.1f} tokens/s, {figures['speedup']:.2f}× plain decoding"
        )
    enforce_gate(list(results["methods"].values())[-1], options.min_acceptance_length)
