"""Runs in vLLM's own Python: what its classes for DSpark and DFlash 2 compute from an export.

    python vllm_block_drafts.py CASES.pt RESULTS.pt

Its CPU runner refuses these drafts. So this builds the classes, loads them with vLLM's own config
and weight loaders, and replaces only the paged attention by a plain one.
"""

import sys
import tempfile
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch.nn import functional
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models.registry import ModelRegistry


class PlainAttention(torch.nn.Module):
    """Each slot sees the whole block, and the context's keys and values."""

    def __init__(self, size, keys, values):
        super().__init__()
        self.size, self.keys, self.values = size, keys, values

    def forward(self, queries, keys, values):
        rows = (queries, torch.cat([self.keys, keys]), torch.cat([self.values, values]))
        heads = (x.reshape(len(x), -1, self.size).transpose(0, 1) for x in rows)
        attended = functional.scaled_dot_product_attention(*heads, enable_gqa=True)
        return attended.transpose(0, 1).flatten(1)


def engine_config(case):
    speculation = {"method": case["method"], "model": case["draft"]}
    speculation["num_speculative_tokens"] = len(case["previous"])
    arguments = {"skip_tokenizer_init": True, "dtype": "float32", "enforce_eager": True}
    # The check that refuses them on a CPU.
    with patch.object(VllmConfig, "_validate_v1_model_runner"):
        return EngineArgs(
            case["target"], max_model_len=128, speculative_config=speculation, **arguments
        ).create_engine_config()


def loaded(config, case):
    draft = config.speculative_config.draft_model_config
    model = ModelRegistry.resolve_model_cls(draft.architectures, draft)[0](vllm_config=config)
    # A server lends these to a draft that has none.
    tensors = case["lent"] | load_file(f"{case['draft']}/model.safetensors")
    model.load_weights([(name, tensor.clone()) for name, tensor in tensors.items()])
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        if hasattr(method, "process_weights_after_loading"):
            method.process_weights_after_loading(module)
    return model


def give_context(model, states):
    fused = model.model.hidden_norm(model.combine_hidden_states(states))
    for layer in model.model.layers:
        own = layer.self_attn
        _, keys, values = own.qkv_proj(fused)[0].split([own.q_size, own.kv_size, own.kv_size], -1)
        keys = own.k_norm(keys.reshape(len(keys), -1, own.head_dim).contiguous()).flatten(1)
        keys, _ = own.rotary_emb.forward_native(torch.arange(len(keys)), keys, keys.clone())
        own.attn = PlainAttention(own.head_dim, keys, values)


def computed(config, case):
    model, previous, start = loaded(config, case), case["previous"], len(case["states"])
    give_context(model, case["states"])
    stored = config.speculative_config.draft_model_config.hf_config
    masks = len(previous) - bool(getattr(stored, "sample_from_anchor", False))
    ids = torch.tensor([previous[0], *[stored.dflash_config["mask_token_id"]] * masks])
    hidden = model(ids, start + torch.arange(len(ids)))[-len(previous) :]
    found = {"class": type(model).__name__}
    if case["method"] == "dspark":
        embedded = model.markov_embed(previous)
        found["logits"] = model.compute_draft_logits(hidden) + model.markov_bias(embedded)
        found["confidence"] = model.compute_confidence(hidden, embedded)
        return found
    tokens, logits = model.compute_candidates(hidden)
    selector = model.model.candidate_selector
    scores = selector(tokens[None], logits[None], hidden[None], previous[:1])[0]
    return found | {"candidates": tokens, "logits": logits, "scores": scores}


if __name__ == "__main__":
    results = {}
    for name, case in torch.load(sys.argv[1]).items():
        config = engine_config(case)
        with set_current_vllm_config(config), torch.no_grad():
            if not results:
                init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
                initialize_model_parallel(1, 1)
            results[name] = computed(config, case)
    torch.save(results, sys.argv[2])
