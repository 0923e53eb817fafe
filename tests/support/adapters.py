"""LoRA adapters for the tiny model, in PEFT's format, and the checkpoints that they stand for."""

import json
import shutil

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

LINEAR = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
RSLORA = {"use_rslora": True, "rank_pattern": {"o_proj": 25}, "alpha_pattern": {"1.mlp.up_proj": 6}}


def rslora_rank_and_scale(module):
    """What `RSLORA` means, worked out by hand."""
    if module.endswith("o_proj"):
        return 25, 8 / 5
    if module == "model.layers.1.mlp.up_proj":
        return 4, 6 / 2
    return 4, 8 / 2


def save_adapter(folder, model, kinds=LINEAR, rank_and_scale=lambda _: (4, 2), seed=0, **config):
    """Write an adapter to `folder`, and give the folder of `model` with that merged in."""
    network = AutoModelForCausalLM.from_pretrained(model)
    network.config.tie_word_embeddings = False
    network.lm_head.weight = torch.nn.Parameter(network.lm_head.weight.clone())
    tensors, draws = {}, torch.Generator().manual_seed(seed)
    for name, module in network.named_modules():
        if not name.endswith(kinds):
            continue
        rank, scale = rank_and_scale(name)
        rows, columns = module.weight.shape
        left = torch.randn(rows, rank, generator=draws) / 16
        right = torch.randn(rank, columns, generator=draws) / 16
        module.weight.data += scale * left @ right
        factors = {"lora_B.weight": left, "lora_A.weight": right}
        if name.endswith("embed_tokens"):
            factors = {"lora_embedding_A": left.T, "lora_embedding_B": right.T}
        tensors |= {f"base_model.model.{name}.{k}": v.contiguous() for k, v in factors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": list(kinds)}
    usual["base_model_name_or_path"] = str(model)
    (folder / "adapter_config.json").write_text(json.dumps(usual | config))
    merged = shutil.copytree(model, f"{folder}-merged", dirs_exist_ok=True)
    network.save_pretrained(merged)
    return merged
