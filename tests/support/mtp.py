"""Small targets of the real classes, for each kind of MTP."""

import re

import torch
from safetensors.torch import load_file, save_file

from common.drafts.mtp import draft as mtp
from common.drafts.mtp.options import MtpOptions
from common.samples.batch import Sample
from common.targets.config import TargetShape
from common.targets.target import Target
from common.targets.twin.build import stand_in_tokenizer
from common.targets.twin.head import add_head
from common.targets.weights import TargetWeights
from tests.support.tiny import TEMPLATE, tiny_network

ROLES = ("embedding", "final_norm", "head", "mtp")
WINDOW = 6
_QWEN = {
    "layer_types": ["linear_attention", "full_attention"],
    "num_hidden_layers": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    },
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": False,
}
_ROUTED = {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
    "tie_word_embeddings": False,
}
_YARN = {"factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 100.0}
# vLLM's latent attention on a CPU takes only this rank and this rotated size.
_LATENT = _ROUTED | {
    "num_key_value_heads": 4,
    "num_attention_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "max_position_embeddings": 512,
    "rope_parameters": {"rope_type": "yarn", "original_max_position_embeddings": 128} | _YARN,
}
APPENDED = ("deepseek", "glm", "glm-lite")
TARGETS = {
    "deepseek": ("deepseek_v3", _LATENT | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}),
    "glm": ("glm4_moe", _ROUTED | {"attention_bias": True, "use_qk_norm": True}),
    "glm-lite": ("glm4_moe_lite", _LATENT | {"q_lora_rank": None, "v_head_dim": 128}),
    "dense": ("qwen3_5_text", _QWEN),
    "experts": ("qwen3_5_moe_text", _QWEN | _EXPERTS | {"shared_expert_intermediate_size": 64}),
    "gemma": ("gemma4_text", _GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "gemma-shared": ("gemma4_text", _GEMMA | {"num_kv_shared_layers": 2}),
}
CENTROIDS = {"num_centroids": 17, "centroid_intermediate_top_k": 3}


def save_target(folder, kind, **changes):
    model_type, config = TARGETS[kind]
    stand_in_tokenizer(TEMPLATE).save_pretrained(folder)
    model = tiny_network(model_type, **config | changes)
    for name, tensor in model.state_dict().items():
        if kind in APPENDED and name.endswith(("bias", "gate.weight")):
            tensor.normal_(std=0.1)
    model.save_pretrained(folder)
    add_head(folder, TargetShape.of(model.config.to_dict()))
    return folder


def change_tensors(file, change):
    save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file)


def save_quiet_target(folder, kind, **changes):
    """With quiet layers, a random target's next token mostly follows from its last."""
    quiet = re.compile(r"model\.layers.*(post_\w+_layernorm|o_proj|out_proj|down_proj)")
    file = save_target(folder, kind, **changes) / "model.safetensors"
    change_tensors(file, lambda held: {k: w / 50 if quiet.match(k) else w for k, w in held.items()})
    return folder


def weights_of(folder):
    return TargetWeights.load(Target(str(folder)), ROLES)


def make_draft(folder, geometry=None, **options):
    torch.manual_seed(0)
    geometry = {"hidden_size": 32, "num_hidden_layers": 3} | (geometry or {})
    settings = MtpOptions(mtp_architecture_config=geometry, **options)
    draft = mtp.create(settings, weights_of(folder), [], None)
    for name, weight in draft.state_dict().items():
        if "norm" in name or "scalar" in name:
            weight += torch.rand_like(weight) / 2
    return draft


@torch.no_grad()
def real_sample(model, mask, **more):
    """With the target's own states, and its whole output."""
    ids = torch.randint(2, model.config.vocab_size, (1, len(mask)))
    output = model(input_ids=ids, output_hidden_states=True, use_cache=False, **more)
    states = {f"layer_{n}": state[0] for n, state in enumerate(output.hidden_states[:-1])}
    tensors = {"input_ids": ids[0], "loss_mask": torch.tensor(mask).bool()}
    return Sample(tensors | states | {"final": output.hidden_states[-1][0]}), output
