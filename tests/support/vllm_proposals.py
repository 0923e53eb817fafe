"""Runs in vLLM's own Python: what it proposes with each draft, the tensors that it expects, and
how it rotates.

python vllm_proposals.py ORDER.json RESULT.json
"""

import gc
import json
import sys
from pathlib import Path

import torch
from vllm import LLM, SamplingParams
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.v1.spec_decode.gemma4 import Gemma4Proposer


def measure(order, draft, own):
    """With no `model` of its own, the draft is a whole checkpoint."""
    llm = LLM(
        own["model"] or draft,
        dtype="float32",
        enforce_eager=True,
        max_model_len=256,
        num_gpu_blocks_override=64,
        enable_prefix_caching=False,
        async_scheduling=False,
        speculative_config={
            "method": own["method"],
            "model": own["model"] and draft,
            "num_speculative_tokens": order["length"],
        },
    )
    [runner] = llm.collective_rpc(lambda worker: worker.model_runner)
    propose, proposals = runner.propose_draft_token_ids, []

    def recording(*words, **named):
        proposed = propose(*words, **named)
        proposals[-1].append(proposed[0].tolist())
        return proposed

    runner.propose_draft_token_ids = recording
    for prompt in order["prompts"]:
        proposals.append([])
        sampling = SamplingParams(temperature=0, max_tokens=order["tokens"], ignore_eos=True)
        llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
    shapes = {name: list(p.shape) for name, p in runner.drafter.model.named_parameters()}
    # On a CPU it repacks a linear layer's weight, and leaves the parameter empty.
    for name, layer in runner.drafter.model.named_modules():
        if isinstance(layer, LinearBase):
            shapes[f"{name}.weight"] = [layer.output_size, layer.input_size]
    llm.llm_engine.engine_core.shutdown()
    return {"proposals": proposals, "shapes": shapes}


def rotated(rope, heads, positions):
    """heads [tokens, size], positions [tokens] or [tokens, 3]."""
    heads, positions = torch.tensor(heads), torch.tensor(positions).movedim(-1, 0)
    with set_current_vllm_config(VllmConfig()):
        rotary = get_rope(heads.shape[1], 512, rope_parameters=rope, dtype=torch.float32)
    return rotary.forward_native(positions, heads, heads.clone())[0].tolist()


if __name__ == "__main__":
    order, results = json.loads(Path(sys.argv[1]).read_text()), {}
    results["rotated"] = [rotated(*case) for case in order["rotations"]]
    # These only make the same choice of token faster, and need a GPU.
    Gemma4Proposer._setup_centroids_cuda_graphs = lambda _: None
    for draft, own in order["drafts"].items():
        results[draft] = measure(order, draft, own)
        gc.collect()
    Path(sys.argv[2]).write_text(json.dumps(results))
