"""The shape of an appended head, which is that of the target's last layer."""

import math
from dataclasses import dataclass

from ....errors import StepError
from ....targets.config import TargetShape
from ...config import DraftConfig


@dataclass(frozen=True)
class Latent:
    """The sizes of multi-head latent attention, beside the rotated part of a head."""

    query_rank: int | None
    """None if the queries are projected directly."""
    kv_rank: int
    unrotated_size: int
    value_size: int
    rope_is_interleaved: bool
    score_factor: float
    """What YaRN multiplies the attention scores by."""


@dataclass(frozen=True)
class Routing:
    """How a token chooses its experts: by sigmoid scores, within the best groups."""

    experts: int
    experts_per_token: int
    groups: int
    groups_per_token: int
    normalises: bool
    factor: float


def _score_factor(target: TargetShape) -> float:
    rope = target.rope
    if rope["rope_type"] == "default" or rope.get("factor", 1) <= 1:
        return 1.0
    return float(1 + 0.1 * rope.get("mscale_all_dim", 0) * math.log(rope["factor"])) ** 2


def _refusal(target: TargetShape) -> str:
    """What the head has that we cannot compute. Empty if there is nothing."""
    text = target.text
    if (text.get("num_nextn_predict_layers") or 1) > 1:
        return f"{text['num_nextn_predict_layers']} layers"
    if target.latent_attention and text.get("attention_bias"):
        return "a bias in its latent attention"
    if text.get("first_k_dense_replace", 0) > target.layers or not text.get("n_shared_experts"):
        return "no routed and shared experts"
    usual = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "hidden_act": "silu"}
    for key, value in usual.items():
        if text.get(key, value) != value:
            return f"the {key} {text[key]}"
    if "index_topk" in text:
        return "sparse attention"
    return ""


@dataclass(frozen=True, kw_only=True)
class AppendedConfig(DraftConfig):
    """`intermediate_size` is one expert's. With `latent`, `head_dim` is the part that rotates."""

    routing: Routing
    shared_experts: int
    latent: Latent | None
    norms_heads: bool

    @property
    def layers(self) -> list[int]:
        return []

    @classmethod
    def of(cls, target: TargetShape) -> "AppendedConfig":
        refusal = _refusal(target)
        if refusal:
            raise StepError("unsupported-model", f"we cannot train an MTP head that has {refusal}")
        text, latent, head_size = target.text, None, target.head_size
        if target.latent_attention:
            head_size = text["qk_rope_head_dim"]
            latent = Latent(
                query_rank=text.get("q_lora_rank"),
                kv_rank=text["kv_lora_rank"],
                unrotated_size=text["qk_nope_head_dim"],
                value_size=text["v_head_dim"],
                rope_is_interleaved=text.get("rope_interleave", True),
                score_factor=_score_factor(target),
            )
        routing = Routing(
            experts=text["n_routed_experts"],
            experts_per_token=text["num_experts_per_tok"],
            groups=text.get("n_group") or 1,
            groups_per_token=text.get("topk_group") or 1,
            normalises=text["norm_topk_prob"],
            factor=text["routed_scaling_factor"],
        )
        return cls(
            hidden_size=target.hidden_size,
            intermediate_size=text["moe_intermediate_size"],
            num_attention_heads=target.attention_heads,
            num_key_value_heads=target.kv_heads,
            head_dim=head_size,
            rms_norm_eps=target.norm_eps,
            max_position_embeddings=target.max_positions or 8192,
            rope_parameters=target.rope,
            vocab_size=target.vocab_size,
            draft_vocab_size=target.vocab_size,
            draft_positions="index",
            attention_bias=bool(text.get("attention_bias")),
            routing=routing,
            shared_experts=text["n_shared_experts"],
            latent=latent,
            norms_heads=bool(text.get("use_qk_norm")),
        )
