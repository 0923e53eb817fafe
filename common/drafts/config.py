"""What the configs of all drafts share, under the keys of vLLM's native `config.json`."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from ..errors import StepError
from ..targets.config import TargetShape
from ..targets.geometry import ROPE_KEYS, draft_geometry, mrope_keys
from .options import Geometry, Positions

_BASE_ROPE: tuple[str, ...] = ("rope_theta", "partial_rotary_factor")


def _rope(target: TargetShape, suited: dict[str, Any], geometry: Geometry) -> dict[str, Any]:
    """A new draft's `rope_parameters`: those `suited` to the target, with the user's changes."""
    rope = dict(suited)
    if geometry.rope_scaling is not None:
        unscaled = {key: rope[key] for key in _BASE_ROPE if key in rope}
        rope = unscaled | geometry.rope_scaling
        rope.setdefault("rope_type", rope.pop("type", "default"))
    elif (
        target.rope_bases
        and not geometry.rope_theta
        and rope["rope_theta"] not in target.rope_bases
    ):
        raise StepError(
            "rope-mismatch",
            f"the draft's rope base would be {rope['rope_theta']:g}, and the target's config has "
            f"{sorted(target.rope_bases)}; set rope_theta in the draft's architecture config",
        )
    rope |= geometry.model_dump(include={"rope_theta", "partial_rotary_factor"}, exclude_none=True)
    if rope["rope_type"] not in ROPE_KEYS:
        raise StepError(
            "bad-argument", f"a draft's rope_type must be one of {', '.join(ROPE_KEYS)}"
        )
    return rope


def with_sections(
    rope: dict[str, Any], target: TargetShape, head_size: int, positions: Positions
) -> dict[str, Any]:
    """`rope` with the target's M-RoPE sections if the draft uses them, and otherwise with none.

    vLLM gives all three axes of positions to any draft whose config has sections.
    """
    if positions != "mrope":
        return {key: value for key, value in rope.items() if not key.startswith("mrope_")}
    rope = mrope_keys(target) | rope
    if rope["rope_type"] != "default":
        message = f"vLLM computes M-RoPE with {rope['rope_type']} scaling otherwise than we do"
        raise StepError("bad-argument", f"{message}, so draft_positions cannot be mrope")
    pairs = int(head_size * rope.get("partial_rotary_factor", 1)) // 2
    sections = rope.get("mrope_section", ())
    if sum(sections) != pairs or len(sections) != 3:
        raise StepError(
            "bad-argument",
            f"draft_positions=mrope needs three M-RoPE sections that add up to the {pairs} pairs "
            f"which the draft rotates, and the target has {sections or 'none'}",
        )
    return rope


def sizes_for(target: TargetShape, geometry: Geometry, positions: Positions) -> dict[str, Any]:
    """The fields of a `DraftConfig`, except for the size of its vocabulary."""
    suited = draft_geometry(target)
    heads = geometry.num_attention_heads or suited.heads
    kv_heads = geometry.num_key_value_heads or math.gcd(heads, suited.kv_heads)
    if heads % kv_heads or target.hidden_size % heads:
        raise StepError(
            "bad-argument",
            f"the draft's {heads} heads must divide the hidden size, {target.hidden_size}, "
            f"and be a multiple of its {kv_heads} KV heads",
        )
    size, rope = geometry.head_dim or suited.head_size, _rope(target, suited.rope, geometry)
    return {
        "hidden_size": target.hidden_size,
        "intermediate_size": geometry.intermediate_size or suited.intermediate_size,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": size,
        "rms_norm_eps": target.norm_eps,
        "max_position_embeddings": geometry.max_position_embeddings or target.max_positions or 8192,
        "rope_parameters": with_sections(rope, target, size, positions),
        "vocab_size": target.vocab_size,
        "draft_positions": positions,
    }


def _with_defaults(stored: dict[str, Any], rope_base: float) -> dict[str, Any]:
    """A stored config, with what vLLM assumes for the keys that other trainers leave out."""
    defaults: dict[str, Any] = {}
    heads = stored.get("num_attention_heads")
    if heads:
        size = stored.get("hidden_size", 0) // heads
        defaults |= {"num_key_value_heads": heads, "head_dim": size}
    if "vocab_size" in stored:
        defaults["draft_vocab_size"] = stored["vocab_size"]
    rope = {key: stored[key] for key in _BASE_ROPE if key in stored}
    rope |= stored.get("rope_scaling", {}) | stored.get("rope_parameters", {})
    rope = {"rope_type": rope.pop("type", "default"), "rope_theta": rope_base} | rope
    complete = {"draft_positions": "index"} | defaults | stored | {"rope_parameters": rope}
    if "mrope_section" in rope:
        complete["draft_positions"] = "mrope"
    return complete


def without_nulls(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in stored.items() if value is not None}


def write_config(folder: Path, keys: dict[str, Any]) -> None:
    (folder / "config.json").write_text(json.dumps(keys, indent=2) + "\n")


@dataclass(frozen=True)
class DraftConfig:
    """The sizes of a draft's decoder layers, its rope and its vocabulary."""

    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    max_position_embeddings: int
    rope_parameters: dict[str, Any]
    vocab_size: int
    draft_vocab_size: int
    draft_positions: Positions
    """The kind of positions that it was trained with. vLLM does not read this key."""

    @property
    def layers(self) -> list[int]:
        """The target's layers whose inputs it reads."""
        raise NotImplementedError

    @property
    def rope_keys_for_sglang(self) -> dict[str, Any]:
        """SGLang reads a partial rotary factor only at the top of `config.json`."""
        factor = self.rope_parameters.get("partial_rotary_factor", 1)
        if factor == 1:
            return {}
        return {"partial_rotary_factor": factor}

    @classmethod
    def _read(
        cls,
        folder: Path,
        flatten: Callable[[dict[str, Any]], dict[str, Any]],
        fixed: Mapping[str, object],
        rope_base: float,
    ) -> Self:
        """Read a draft's `config.json`, and refuse one that describes a network we lack.

        `flatten` brings any of the algorithm's stored forms into the native one. `fixed` holds
        the keys that vLLM can vary and we cannot, each with the only value that we support.
        """
        path = folder / "config.json"
        try:
            stored = _with_defaults(flatten(json.loads(path.read_bytes())), rope_base)
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise StepError("missing-input", f"cannot read the draft's {path}: {error}") from None
        problems = [f"it lacks {f.name}" for f in fields(cls) if f.name not in stored]
        if stored["rope_parameters"]["rope_type"] not in ROPE_KEYS:
            problems.append(f"its rope is {stored['rope_parameters']['rope_type']}")
        problems += [f"{k} is {stored[k]}" for k, v in fixed.items() if stored.get(k, v) != v]
        if problems:
            raise StepError(
                "unsupported-draft", f"{path} is no draft that we can decode: {'; '.join(problems)}"
            )
        return cls(**{field.name: stored[field.name] for field in fields(cls)})
