"""The options of the benchmark."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from ...drafts.table import ALGORITHMS
from ...engines.table import ENGINES
from ...errors import did_you_mean
from ...options.declaration import SCRATCH, AlsoCalled, Content, Length, Planned, Reads, Writes
from ..declaration import EngineStepOptions, SamplingOptions

BASELINES = ("none", "ngram")
_PLANNED = ("dflash", "mtp")
_NO_DRAFT = (*BASELINES, "mtp")
_SPELLINGS = {"transformers": "hf", "tensorrt_llm": "trtllm"}


def _one_of(word: str, known: list[str]) -> str:
    if word.lower() not in known:
        names = [name.upper() for name in known]
        raise ValueError(did_you_mean(word, names, f"it must be one of {', '.join(names)}"))
    return word.lower()


def _engine(name: str) -> str:
    return _one_of(_SPELLINGS.get(name.lower(), name), list(ENGINES))


def _algorithm(name: str) -> str:
    return _one_of(name, [*ALGORITHMS, *_PLANNED, *BASELINES])


class BenchOptions(SamplingOptions, EngineStepOptions):
    """Decode plainly, with n-grams and with the draft, and write `results.json`."""

    draft_model_dir: Annotated[str | None, Reads(("draft",))] = Field(
        None, description="The exported draft."
    )
    data: Annotated[
        str, Reads(("prompts", "conversations")), AlsoCalled(("mtbench", "specbench", "prompts"))
    ] = Field(
        min_length=1,
        description="The prompts, in any form that the query reads. "
        "Those that the draft was trained on are left out.",
    )
    save_dir: Annotated[str, Writes("benchmark")] = Field(
        f"{SCRATCH}/bench", min_length=1, description="The folder for the results."
    )
    engine: Annotated[str, Content(), AfterValidator(_engine)] = Field(
        "hf", description="`HF` is transformers. `VLLM`, `SGLANG` and `TRTLLM` cannot run yet."
    )
    speculative_algorithm: Annotated[
        str, Content(), Planned("|".join(_PLANNED)), AfterValidator(_algorithm)
    ] = Field(
        "eagle3",
        description="`EAGLE3`; or `NGRAM` or `NONE`, which need no draft. "
        "`DFLASH` and `MTP` cannot run yet.",
    )
    draft_length: Annotated[int, Content()] = Field(
        3, ge=1, le=32, description="Tokens drafted in each step."
    )
    block_size: Annotated[int | None, Planned()] = Field(
        None, ge=1, description="Tokens in a DFlash block."
    )
    output_length: Annotated[int, Content()] = Field(
        256, ge=2, description="The longest answer, in tokens."
    )
    max_seq_len: Annotated[int, Content(), Length()] = Field(
        8192, ge=3, description="The longest conversation, in tokens."
    )
    num_requests: Annotated[int, Content()] = Field(
        80, ge=1, description="The most prompts to use."
    )
    concurrency: Annotated[int, Content()] = Field(1, ge=1, description="Requests decoded at once.")
    min_acceptance_length: float | None = Field(
        None, ge=1, description="Fail if the whole 95% interval of the draft lies below this."
    )

    @classmethod
    def engine_of(cls, values: Mapping[str, Any]) -> str | None:
        return values.get("engine")

    @classmethod
    def algorithm_of(cls, values: Mapping[str, Any]) -> str | None:
        name = values.get("speculative_algorithm")
        return None if name in BASELINES else name

    @model_validator(mode="after")
    def _has_its_draft(self) -> Self:
        if self.speculative_algorithm not in _NO_DRAFT and not self.draft_model_dir:
            raise ValueError(f"--draft-model-dir is required for {self.speculative_algorithm}")
        return self
