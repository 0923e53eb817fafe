"""SGLang for the query and the benchmark. Written from its source; it has never run for real."""

from contextlib import AbstractContextManager
from typing import Any

from .flags import Flags
from .launch import Launch
from .processes.program import SGLANG
from .processes.server import Command, free_port
from .protocol import REFERENCE_TOKENS, Request, Sampling, Speculation
from .server.connection import Connection, serving
from .server.decoder import ServedDecoder
from .server.replies import Dialect, Reply, Scoring, server_seed
from .server_options import PLACEMENT, SglangOptions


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
    reply.tokens = ids if len(ids) == facts["completion_tokens"] else reply.tokens + ids
    reason = facts.get("finish_reason")
    if reason:
        reply.end(reason["type"], reason.get("matched"))
        steps = enumerate(facts.get("spec_correct_drafts_histogram") or ())
        reply.accepted = [accepted for accepted, count in steps for _ in range(count)]


def _scoring_body(prompt: list[int], _: str) -> dict[str, Any]:
    scored = {"return_logprob": True, "top_logprobs_num": REFERENCE_TOKENS}
    parameters = {"max_new_tokens": 1, "temperature": 0}
    return {"input_ids": prompt, "sampling_params": parameters} | scored


def _read_scores(answer: Any) -> dict[int, float]:
    [best] = answer["meta_info"]["output_top_logprobs"]
    return {int(token): float(score) for score, token, *_ in best}


def _speculation(speculation: Speculation) -> dict[str, object]:
    tree = speculation.tree
    chain = {
        "speculative-algorithm": speculation.name_in_sglang or speculation.method.upper(),
        "speculative-num-steps": speculation.length,
        "speculative-num-draft-tokens": tree.drafted(speculation.length) + 1,
    }
    if speculation.method == "ngram":
        return chain | {"speculative-ngram-max-bfs-breadth": 1}
    return chain | {
        "speculative-draft-model-path": None if speculation.is_whole_model else speculation.folder,
        "speculative-eagle-topk": tree.top_k,
        "enable-multi-layer-eagle": tree.multi_layer,
    }


def baselines() -> list[str]:
    return ["ngram"]


def decoding(launch: Launch) -> ServedDecoder:
    ranks = launch.tensor_parallel * launch.flags.typed(SglangOptions).pipeline_parallel_size
    nodes = launch.nodes_for(ranks)

    def connect(speculation: Speculation | None) -> AbstractContextManager[Connection]:
        flags = launch.flags.without(PLACEMENT)
        if launch.measures and not (speculation and speculation.method != "ngram"):
            flags = flags.without([name for name in flags.names if name.startswith("speculative")])
        ours = {
            "model-path": launch.for_draft(speculation).target.name,
            "revision": launch.for_draft(speculation).target.revision,
            "tp-size": launch.tensor_parallel,
            "ep-size": launch.expert_parallel,
            "trust-remote-code": launch.target.trust_remote_code,
            "disable-radix-cache": launch.measures,
            **(_speculation(speculation) if speculation else {}),
        }
        meeting = {"nnodes": nodes, "dist-init-addr": f"{launch.workers.head}:{free_port()}"}
        places = [meeting | {"node-rank": n} for n in range(nodes)] if nodes > 1 else [{}]
        commands = [Command(SGLANG, (flags | Flags.of(ours | place)).words) for place in places]
        return serving(launch, commands, flags.value("api_key"))

    dialect = Dialect("/generate", _body, _read, scoring=Scoring(_scoring_body, _read_scores))
    return ServedDecoder(launch, dialect, connect, ranks=ranks, remembering=["ngram"])
