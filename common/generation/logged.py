"""Which settings an answer gets: those of its logged request, unless the recipe sets them."""

from dataclasses import dataclass, replace
from typing import Any

from ..engines.protocol import Sampling
from ..options.step import SamplingOptions
from ..prompts.prompt_set import Prompt

# vLLM takes a lower temperature for 0.
_LEAST_TEMPERATURE = 1e-5


@dataclass(frozen=True)
class RequestSettings:
    """Joins a step's options with the settings that each prompt brings."""

    options: SamplingOptions
    usual: Sampling
    """For a prompt that brings none."""
    may_lengthen: bool = True
    """Whether a request's `max_tokens` may pass the step's limit."""

    def used(self, prompt: Prompt) -> dict[str, Any]:
        """Those of the prompt's own settings that count."""
        fixed = self.options.fixed_settings
        return {name: value for name, value in prompt.request.items() if name not in fixed}

    def sampling(self, prompt: Prompt) -> Sampling | None:
        """None where it is the usual one."""
        own = self.used(prompt)
        sampling = replace(
            self.usual,
            temperature=own.get("temperature", self.usual.temperature),
            top_p=own.get("top_p", self.usual.top_p),
        )
        if sampling == self.usual:
            return None
        # A `top_p` of 0 leaves only the likeliest token, and engines refuse it.
        if sampling.temperature < _LEAST_TEMPERATURE or sampling.top_p == 0:
            return Sampling(sampling.stop_ids)
        return sampling

    def max_tokens(self, prompt: Prompt, limit: int) -> int:
        """The longest answer to this prompt, in a step whose own limit is `limit`."""
        wanted: int = self.used(prompt).get("max_tokens", limit)
        if self.may_lengthen:
            return wanted
        return min(wanted, limit)

    def tool_choice(self, prompt: Prompt) -> Any:
        if self.options.tool_choice and "tools" in prompt.messages[0]:
            return self.options.tool_choice
        return self.used(prompt).get("tool_choice", "auto")

    def constraints(self, prompt: Prompt) -> dict[str, Any]:
        """The settings that an engine needs a grammar for, by their names in the chat API."""
        found = {}
        wanted = self.options.response_format or self.used(prompt).get("response_format")
        if wanted and wanted["type"] != "text":
            found["response_format"] = wanted
        if self.tool_choice(prompt) not in ("auto", "none"):
            found["tool_choice"] = self.tool_choice(prompt)
        return found
