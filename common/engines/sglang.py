"""SGLang for the query and the benchmark. Written from its source; it has never run for real."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from ..credentials import server_key
from ..targets.adapter import served_name
from .flags import Flags
from .launch import Launch
from .processes.program import SGLANG
from .processes.server import Command, free_port
from .protocol import REFERENCE_TOKENS, Request, Sampling, Speculation
from .server.connection import Connection, serving
from .server.decoder import ServedDecoder
from .server.replies import Dialect, Reply, Scoring, completion_body, server_seed
from .server_options import PLACEMENT, SglangOptions

_CHAT = "/v1/chat/completions"
_CHAT_FIELDS = ("messages", "tools", "chat_template_kwargs")


def _body(request: Request, sampling: Sampling, _: str) -> dict[str, Any]:
    parameters = {
        "max_new_tokens": request.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "sampling_seed": server_seed(request),
        "stop_token_ids": sorted(sampling.stop_ids),
    }
    return {"input_ids": request.prompt, "sampling_params": parameters, "stream": True}


def _read(event: dict[str, Any], reply: Reply) -> None:
    facts, ids = event["meta_info"], event["output_ids"]
    # An event holds all tokens so far, or with --incremental-streaming-output the new ones.
    if len(ids) == facts["completion_tokens"]:
        reply.tokens = ids
    else:
        reply.tokens = reply.tokens + ids
    reason = facts.get("finish_reason")
    if reason:
        reply.end(reason["type"], reason.get("matched"))
        steps = enumerate(facts.get("spec_correct_drafts_histogram") or ())
        reply.accepted = [accepted for accepted, count in steps for _ in range(count)]


def _chat_body(request: Request, sampling: Sampling, model: str) -> dict[str, Any]:
    """With `input_ids`, its chat API renders nothing, and only adds the request's grammar."""
    assert request.constraints
    body = completion_body(request, sampling, model)
    body["input_ids"] = body.pop("prompt")
    # It gives token ids only if it does not stream.
    body |= {"stream": False, "return_token_ids": True, "return_meta_info": True}
    chat = request.constraints.chat
    body |= {name: chat[name] for name in _CHAT_FIELDS if name in chat}
    return body | dict(request.constraints.settings)


def _read_chat(answer: dict[str, Any], reply: Reply) -> None:
    [choice] = answer["choices"]
    _read({"meta_info": choice["meta_info"], "output_ids": choice["response_token_ids"]}, reply)


def _scoring_body(prompt: list[int], _: str) -> dict[str, Any]:
    scored = {"return_logprob": True, "top_logprobs_num": REFERENCE_TOKENS}
    parameters = {"max_new_tokens": 1, "temperature": 0}
    return {"input_ids": prompt, "sampling_params": parameters} | scored


def _read_scores(answer: Any) -> dict[int, float]:
    [best] = answer["meta_info"]["output_top_logprobs"]
    return {int(token): float(score) for score, token, *_ in best}


def _with_adapter(
    name: str, body: Callable[..., dict[str, Any]], *arguments: Any
) -> dict[str, Any]:
    """SGLang does not go by the model's name, the last of the `arguments`, but by `lora_path`."""
    if arguments[-1] == name:
        return body(*arguments) | {"lora_path": name}
    return body(*arguments)


def _dialect(adapter: str | None) -> Dialect:
    bodies: list[Callable[..., dict[str, Any]]] = [_body, _chat_body, _scoring_body]
    if adapter:
        bodies = [partial(_with_adapter, served_name(adapter), body) for body in bodies]
    body, chat_body, scoring_body = bodies

    def constrained(request: Request) -> list[Dialect]:
        assert request.constraints
        names = frozenset(request.constraints.settings)
        return [Dialect(_CHAT, chat_body, _read_chat, honours=names, is_streamed=False)]

    scoring = Scoring(scoring_body, _read_scores)
    return Dialect("/generate", body, _read, scoring=scoring, constrained=constrained)


def _speculation(speculation: Speculation) -> dict[str, object]:
    """The flags of this way to draft."""
    tree = speculation.tree
    flags: dict[str, object] = {
        "speculative-algorithm": speculation.name_in_sglang or speculation.method.upper(),
        "speculative-num-steps": speculation.length,
        "speculative-num-draft-tokens": tree.drafted(speculation.length) + 1,
    }
    if speculation.method == "ngram":
        return flags | {"speculative-ngram-max-bfs-breadth": 1}
    if speculation.drafts_blocks:
        # It drafts its whole block in one step, and SGLang refuses any other count.
        flags["speculative-num-steps"] = 1
    if not speculation.is_whole_model:
        flags["speculative-draft-model-path"] = speculation.folder
    return flags | {
        "speculative-eagle-topk": tree.top_k,
        "enable-multi-layer-eagle": tree.multi_layer,
    }


def _node_flags(launch: Launch, nodes: int) -> list[Flags]:
    if nodes == 1:
        return [Flags()]
    meeting = {"nnodes": nodes, "dist-init-addr": f"{launch.workers.head}:{free_port()}"}
    return [Flags.of(meeting | {"node-rank": node}) for node in range(nodes)]


def _ranks_of(launch: Launch) -> int:
    return launch.tensor_parallel * launch.flags.typed(SglangOptions).pipeline_parallel_size


def _commands(launch: Launch, speculation: Speculation | None) -> list[Command]:
    """The server's command for each node that takes part."""
    flags = launch.flags.without([*PLACEMENT, "api_key"])
    if launch.measures:
        # With a draft, SGLang would run only 48 requests at once, and queue the others.
        flags = Flags.of({"max-running-requests": launch.concurrency}) | flags
        if speculation is None or speculation.method == "ngram":
            flags = flags.without([name for name in flags.names if name.startswith("speculative")])
    target = launch.for_draft(speculation).target
    ours: dict[str, object] = {
        "model-path": target.name,
        "revision": target.revision,
        "tp-size": launch.tensor_parallel,
        "ep-size": launch.expert_parallel,
        "trust-remote-code": target.trust_remote_code,
        "disable-radix-cache": launch.measures,
    }
    if target.lora:
        ours["lora-paths"] = f"{served_name(target.lora.name)}={target.lora.folder}"
    flags |= Flags.of(ours)
    if speculation:
        flags |= Flags.of(_speculation(speculation))
    nodes = _node_flags(launch, launch.nodes_for(_ranks_of(launch)))
    return [
        Command(SGLANG, (flags | own).words, {"SGLANG_HOST_IP": address})
        for own, address in zip(nodes, launch.workers.addresses, strict=False)
    ]


def baselines() -> list[str]:
    return ["ngram"]


@contextmanager
def _serving(launch: Launch, speculation: Speculation | None) -> Iterator[Connection]:
    """SGLang reads its key from no variable. So it gets a closed config file, in place of any."""
    key = launch.flags.value("api_key") or server_key()
    config: dict[str, object] = {}
    given = launch.flags.value("config")
    if given:
        config = yaml.safe_load(Path(given).read_bytes()) or {}
    own, *others = _commands(launch, speculation)
    with tempfile.TemporaryDirectory(prefix="draftline-sglang-") as folder:
        file = Path(folder, "config.yaml")
        file.write_text(yaml.safe_dump(config | {"api-key": key}))
        flags = Flags.parse(own.words) | Flags.of({"config": file})
        own = replace(own, words=flags.words, folder=folder)
        with serving(launch, [own, *others], key) as connection:
            yield connection


def decoding(launch: Launch) -> ServedDecoder:
    launch.require_adapter_support("sglang")
    dialect = _dialect(launch.target.adapter)
    return ServedDecoder(
        launch, dialect, partial(_serving, launch), ranks=_ranks_of(launch), remembering=["ngram"]
    )
