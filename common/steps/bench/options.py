"""The options of the benchmark."""

from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from ...drafts.table import ALGORITHMS
from ...engines.table import ENGINES
from ...errors import did_you_mean
from ...options.declaration import SCRATCH, AlsoCalled, Content, Reads, Writes
from ..declaration import EngineStepOptions, SamplingOptions

BASELINES = ("none", "ngram")


def _one_of(word: str, known: list[str]) -> str:
    if word.lower() not in known:
        names = [name.upper() for name in known]
        raise ValueError(did_you_mean(word, names, f"it must be one of {', '.join(names)}"))
    return word.lower()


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
    engine: Annotated[str, Content()] = Field("hf", description="`HF` is transformers.")
    speculative_algorithm: Annotated[str, Content()] = Field(
        "eagle3", description="`EAGLE3`; or `NGRAM` or `NONE`, which need no draft."
    )
    draft_length: Annotated[int, Content()] = Field(
        3, ge=1, le=32, description="Tokens drafted in each step."
    )
    output_length: Annotated[int, Content()] = Field(
        256, ge=2, description="The longest answer, in tokens."
    )
    max_seq_len: Annotated[int, Content()] = Field(
        8192, ge=3, description="The longest conversation, in tokens."
    )
    num_requests: Annotated[int, Content()] = Field(
        80, ge=1, description="The most prompts to use."
    )
    concurrency: Annotated[int, Content()] = Field(1, ge=1, description="Requests decoded at once.")
    min_acceptance_length: float | None = Field(
        None, ge=1, description="Fail if the whole 95% interval of the draft lies below this."
    )

    @field_validator("engine")
    @classmethod
    def _known_engine(cls, name: str) -> str:
        return _one_of("hf" if name.lower() == "transformers" else name, list(ENGINES))

    @field_validator("speculative_algorithm")
    @classmethod
    def _known_algorithm(cls, name: str) -> str:
        return _one_of(name, [*ALGORITHMS, *BASELINES])

    @model_validator(mode="after")
    def _has_its_draft(self) -> Self:
        if self.speculative_algorithm not in BASELINES and not self.draft_model_dir:
            raise ValueError(f"--draft-model-dir is required for {self.speculative_algorithm}")
        return self
