"""The options of the dump."""

import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field

from ..drafts.table import ALGORITHMS
from ..engines.table import ENGINES
from ..errors import StepError, did_you_mean
from ..formats.names import as_input_ids
from ..options.declaration import AlsoCalled, Content, Gate, Length, Reads, Writes
from ..options.step import TRIAL_SAMPLES, EngineStepOptions
from ..prompts.mix import valid_data
from ..targets.twin.options import MAX_LENGTH

if TYPE_CHECKING:
    from ..targets.config import TargetShape

_BY_GROUP = {name: a for a in ALGORITHMS.values() for name in (a.option_group, a.name)}
_GROUPS = ", ".join(f"`{each.option_group}`" for each in ALGORITHMS.values())
_TWIN_LAYERS = 5
_LIST = re.compile(r"\[?\s*\d{1,4}([\s,]+\d{1,4})*\s*\]?")


def _names_layers(text: str) -> str:
    names = list(_BY_GROUP)
    if text not in names and not _LIST.fullmatch(text):
        advice = f"it must be one of {', '.join(names)}, or a list such as 1,14,26"
        raise ValueError(did_you_mean(text, names, advice))
    return text


def stored_layers(
    aux_layers: str, depth: int | None, kv_layers: tuple[int, ...] = ()
) -> list[int] | None:
    """The layers whose inputs are stored. None where that takes a depth, and none is known."""
    if _LIST.fullmatch(aux_layers):
        return as_input_ids(aux_layers)
    algorithm = _BY_GROUP.get(aux_layers)
    if algorithm and depth:
        return algorithm.layers(depth, kv_layers)
    return None


class DumpOptions(EngineStepOptions):
    """Store the target's hidden states for every token of every conversation."""

    step = "dump"
    module = "states.dump"
    shardable = True
    accepts_partial_input = True
    rehearsal_proves = "the model class gives a finite state per token, from the right layers"

    input_data: Annotated[
        str,
        Reads(("conversations", "prompts")),
        AfterValidator(valid_data),
    ] = Field(
        min_length=1,
        description="A query's folder, or conversations that were written elsewhere.",
    )
    output_dir: Annotated[str, Writes("hidden-states")] = Field(
        min_length=1, description="The folder for the hidden states."
    )
    max_seq_len: Annotated[int, Content(), Length()] = Field(
        8192, ge=3, description="Cut each sample to this many tokens."
    )
    aux_layers: Annotated[str, Content(), AfterValidator(_names_layers)] = Field(
        "eagle",
        description=f"An algorithm, one of {_GROUPS}; or layers such as `1,14,26`, "
        "counted by their outputs as Model-Optimizer does. Manifests count by inputs, one more.",
    )
    store: Annotated[Literal["full", "int8"], Content()] = Field(
        "full", description="`full` is the engine's own type. `int8` takes about half of bf16."
    )
    debug_max_num_conversations: Annotated[int | None, Content(), AlsoCalled(("num_samples",))] = (
        Field(None, ge=1, description="Use only the first so many conversations.")
    )
    min_share: float = Field(
        0.9, gt=0, le=1, description="Go on if the query finished this share of its prompts."
    )
    max_truncated_share: float = Field(
        0.2, ge=0, le=1, description="Fail if `--max-seq-len` drops more of the supervised tokens."
    )
    max_gb: Annotated[float | None, Gate()] = Field(
        None, gt=0, description="Store only the first parts that fit in so many GB, and succeed."
    )
    batch_tokens: int = Field(16384, ge=1, description="Tokens in a batch, padding included.")
    answer_only_loss: bool = Field(
        True, description="No effect: masks are always stored. See `training.answer_only_loss`."
    )
    moe_tp: int = Field(
        1, ge=1, description="GPUs that share an expert. Only TensorRT-LLM takes it."
    )

    @classmethod
    def algorithm_of(cls, values: Mapping[str, Any]) -> str | None:
        name = values.get("aux_layers", "")
        if name in _BY_GROUP:
            return _BY_GROUP[name].name
        return None

    @classmethod
    def rehearsal_values(cls, values: Mapping[str, Any]) -> dict[str, object]:
        small: dict[str, object] = {
            "max_seq_len": MAX_LENGTH,
            "max_gb": None,
            "max_truncated_share": 1,
        }
        listed = stored_layers(values.get("aux_layers", ""), None)
        if listed:
            small["aux_layers"] = ",".join(map(str, range(min(len(listed), _TWIN_LAYERS))))
        return super().rehearsal_values(values) | small

    @classmethod
    def trial_values(cls, values: Mapping[str, Any], follows_a_query: bool) -> dict[str, object]:
        if follows_a_query:
            return {}
        return {"debug_max_num_conversations": TRIAL_SAMPLES}

    @classmethod
    def smaller_batch(cls, values: Mapping[str, Any], given: Collection[str]) -> dict[str, object]:
        tokens = values["batch_tokens"]
        if tokens > 1:
            return {"batch_tokens": tokens // 2}
        return {}

    def derived_settings(self, engine: str | None) -> dict[str, object]:
        return {"final_state": ENGINES[engine or self.script_engine].final_state}

    def layers_of(self, target: "TargetShape") -> list[int]:
        """The layers whose inputs are stored."""
        depth, first_clean = target.layers, target.first_clean_layer
        layers = stored_layers(self.aux_layers, depth, target.kv_layers) or []
        if layers and layers[-1] > depth:
            message = f"layer {layers[-1] - 1} is asked for, and the target's last is {depth - 1}"
            raise StepError("bad-argument", message)
        if _LIST.fullmatch(self.aux_layers):
            return layers
        # Default layers move up, past those that deepstack changes, and stay distinct.
        return sorted({min(max(layer, first_clean + n), depth) for n, layer in enumerate(layers)})


class VllmDumpOptions(DumpOptions):
    """Store the target's hidden states, as vLLM extracts them."""

    script_engine = "vllm"


class TrtllmDumpOptions(DumpOptions):
    """Store the target's hidden states, as TensorRT-LLM extracts them."""

    script_engine = "trtllm"
