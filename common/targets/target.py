"""A target checkpoint, in a folder or on the Hub, and the ways to load it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers.utils import cached_file

from ..errors import StepError
from .config import TargetShape

_AUTO_CLASSES = (
    ("MODEL_FOR_CAUSAL_LM_MAPPING", "AutoModelForCausalLM"),
    ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "AutoModelForImageTextToText"),
)


@dataclass(frozen=True)
class Target:
    name: str
    trust_remote_code: bool = False

    @contextmanager
    def _loading(self, what: str) -> Iterator[None]:
        # transformers would take a missing folder for a Hub id.
        if self.name.startswith(("/", ".", "~")) and not Path(self.name).is_dir():
            raise StepError("model-not-found", f"the model folder {self.name} does not exist")
        try:
            yield
        except (OSError, ValueError) as error:
            raise StepError(
                "model-not-loaded", f"cannot load {what} of {self.name}: {error}"
            ) from None

    def _from_pretrained(self, auto_class: str, what: str, **settings: Any) -> Any:
        with self._loading(what):
            return getattr(transformers, auto_class).from_pretrained(
                self.name, trust_remote_code=self.trust_remote_code, **settings
            )

    @cached_property
    def config(self) -> Any:
        return self._from_pretrained("AutoConfig", "the config")

    @cached_property
    def shape(self) -> TargetShape:
        return TargetShape.of(self.config.to_dict())

    @cached_property
    def tokenizer(self) -> Any:
        return self._from_pretrained("AutoTokenizer", "the tokenizer")

    def file(self, name: str) -> Path | None:
        """One file of the checkpoint, fetched alone if it is on the Hub."""
        with self._loading(name):
            path = cached_file(self.name, name, _raise_exceptions_for_missing_entries=False)
        return Path(path) if path else None

    def load_model(self, **settings: Any) -> Any:
        auto_class = next(
            (
                name
                for table, name in _AUTO_CLASSES
                if type(self.config) in getattr(transformers, table)
            ),
            "AutoModelForCausalLM",
        )
        model, report = self._from_pretrained(
            auto_class, "the weights", output_loading_info=True, **settings
        )
        # transformers fills these with random numbers, and only warns.
        if missing := sorted(report["missing_keys"]):
            raise StepError(
                "model-not-loaded",
                f"{self.name} lacks {len(missing)} tensors of its model, such as {missing[0]}",
            )
        return model.eval()


def decoder_layers(model: Any) -> nn.ModuleList:
    return _decoder_part(model, "layers", "h")  # type: ignore[return-value]


def final_norm(model: Any) -> nn.Module:
    return _decoder_part(model, "norm", "final_layernorm", "final_layer_norm", "ln_f", "norm_f")


def _decoder_part(model: Any, *names: str) -> nn.Module:
    children: dict[str, nn.Module] = dict(model.get_decoder().named_children())
    for name in names:
        if name in children:
            return children[name]
    raise StepError("unsupported-model", f"the decoder of {type(model).__name__} has no {names[0]}")
