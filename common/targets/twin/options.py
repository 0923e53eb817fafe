"""The options of the twin."""

from typing import Annotated

from pydantic import Field

from ...options.declaration import Writes
from ...options.step import MediaOptions, StepOptions

MODEL = "model"
PROMPTS = "prompts.jsonl"
NOTES = "twin.json"
MAX_LENGTH = 768


class TwinOptions(MediaOptions, StepOptions):
    """Build a small random twin of a target, and a few prompts for it. `--rehearse` runs this."""

    step = "twin"
    module = "steps.twin"

    model: str = Field(min_length=1, description="The target. Only its small files are read.")
    model_type: str | None = Field(None, description="Its type, in case it is out of reach.")
    trust_remote_code: bool = Field(False, description="Run its code, if no native class exists.")
    data: str | None = Field(None, description="The prompts to take the first rows of.")
    data_split: str | None = Field(None, description="Their split.")
    column: str | None = Field(None, description="Their column.")
    spare_data: str = Field(description="A folder of prompts to use if those are out of reach.")
    media: str = Field("", description="The kinds of media that those should hold: `image,video`.")
    save: Annotated[str, Writes("twin")] = Field(
        min_length=1, description="The folder for the twin."
    )
