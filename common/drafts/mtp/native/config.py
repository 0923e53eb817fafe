"""The shape of a target's own head, which is that of its full-attention layers."""

from dataclasses import dataclass

from ....errors import StepError
from ....targets.config import TargetShape
from ....targets.geometry import draft_geometry
from ...config import DraftConfig, with_sections
from ...options import Positions


@dataclass(frozen=True)
class NativeConfig(DraftConfig):
    """The sizes of the head's layer. With experts, `intermediate_size` is the shared expert's."""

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
        refusal = "we cannot train an MTP head that has"
        if count > 1:
            raise StepError("unsupported-model", f"{refusal} {count} layers")
        if text.get("attention_bias"):
            raise StepError("unsupported-model", f"{refusal} a bias in its attention")
        experts = text.get("num_experts") or 0
        width_key = "intermediate_size"
        if experts:
            width_key = "shared_expert_intermediate_size"
        return cls(
            hidden_size=target.hidden_size,
            intermediate_size=text[width_key],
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
