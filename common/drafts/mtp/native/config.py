"""The shape of a target's own head, which is that of its full-attention layers."""

from dataclasses import dataclass

from ....errors import StepError
from ....targets.config import TargetShape
from ....targets.geometry import draft_geometry
from ...config import DraftConfig, with_sections
from ...options import Positions


@dataclass(frozen=True)
class NativeConfig(DraftConfig):
    """With experts, `intermediate_size` is the width of the shared one."""

    experts: int
    experts_per_token: int
    expert_size: int

    @property
    def layers(self) -> list[int]:
        return []

    @classmethod
    def of(cls, target: TargetShape, positions: Positions) -> "NativeConfig":
        text, rope = target.text, draft_geometry(target).rope
        count = text.get("mtp_num_hidden_layers") or 1
        if count > 1 or text.get("attention_bias"):
            said = f"{count} layers" if count > 1 else "a bias in its attention"
            raise StepError("unsupported-model", f"we cannot train an MTP head that has {said}")
        experts = text.get("num_experts") or 0
        return cls(
            hidden_size=target.hidden_size,
            intermediate_size=text[
                "shared_expert_intermediate_size" if experts else "intermediate_size"
            ],
            num_attention_heads=target.attention_heads,
            num_key_value_heads=target.kv_heads,
            head_dim=target.head_size,
            rms_norm_eps=target.norm_eps,
            max_position_embeddings=target.max_positions or 8192,
            rope_parameters=with_sections(rope, target, target.head_size, positions),
            vocab_size=target.vocab_size,
            draft_vocab_size=target.vocab_size,
            draft_positions=positions,
            experts=experts,
            experts_per_token=text.get("num_experts_per_tok") or 0,
            expert_size=text.get("moe_intermediate_size") or 0,
        )
