"""The likely ways in which a draft's config or tensors differ from what it was trained with."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from ..drafts.config import DraftConfig
from ..drafts.dflash.config import DflashConfig
from ..drafts.eagle3.config import Eagle3Config
from ..drafts.eagle3.options import LAYERS
from ..drafts.folder import DraftFolder
from ..drafts.layouts import BASE_ROPE, DECODER
from ..drafts.network import RotaryDraftNetwork
from ..drafts.table import ALGORITHMS
from ..formats.names import as_output_ids
from ..targets.geometry import draft_geometry
from ..targets.weights import TargetWeights
from .scoring import Changes

_SHIFTS = (1, -1, 2, -2)
_ROPE_BASES = (1e4, 1e5, 5e5, 1e6, 1e7, 1e10)
_WINDOWS = tuple(2**power for power in range(5, 14))


@dataclass(frozen=True)
class Mismatch:
    """A possible cause, and the changes that would undo it."""

    cause: str
    text: str
    fix: str
    changes: Changes
    wins_a_tie: bool = False
    """Whether the config alone makes it likely, so that it need only do no worse."""


def _set(**keys: object) -> str:
    return f"Set {json.dumps(keys)[1:-1]} in its config.json"


class Mismatches:
    def __init__(
        self, folder: DraftFolder, model: RotaryDraftNetwork, target: TargetWeights
    ) -> None:
        self._folder, self._model, self._target = folder, model, target
        # A draft may have been trained on the dump for another algorithm.
        usual = [each.layers(target.shape.layers, ()) for each in ALGORITHMS.values()]
        own = model.config.layers
        self._usual_layers = next((each for each in usual if len(each) == len(own)), own)

    @property
    def layers(self) -> list[int]:
        """All layers whose states a trial may give the draft."""
        own = self._model.config.layers
        near = {layer + shift for layer in own for shift in (0, *_SHIFTS)}
        return sorted(
            near.intersection(range(self._target.shape.layers + 1)) | {*self._usual_layers}
        )

    def trials(self, made: Changes, longest: int) -> Iterator[Mismatch]:
        """Each adds to the changes that were `made`. `longest` counts the longest text's tokens."""
        config = replace(self._model.config, **made.config)
        yield from self._of_layers(made)
        yield from self._of_rope(made, config)
        yield from self.windows(made, longest)
        yield from self._of_shared_tensors(made)
        if isinstance(config, Eagle3Config):
            yield from self._of_norms(made, config)
        if isinstance(config, DflashConfig):
            yield from self._of_blocks(made, config)

    def _naming(self, layers: list[int]) -> str:
        """How to name these layers, in the layout of the draft's own config."""
        stored, outputs = self._folder.config, as_output_ids(layers)
        if isinstance(self._model.config, Eagle3Config):
            if DECODER in stored:
                return _set(**{LAYERS: layers})
            return f"{_set(**{LAYERS: layers})}, and to {outputs} in its eagle_config"
        for key in (LAYERS, LAYERS.removeprefix("eagle_")):
            if key in stored:
                return _set(**{key: layers})
        return f"{_set(target_layer_ids=outputs)}, wherever that has the key"

    def _of_layers(self, made: Changes) -> Iterator[Mismatch]:
        own = self._model.config.layers
        now = list(made.layers or own)
        tried: list[Sequence[int]] = [[layer + shift for layer in now] for shift in _SHIFTS]
        tried += [self._usual_layers, now[::-1]]
        for place, layer in enumerate(now):
            tried += [[*now[:place], layer + shift, *now[place + 1 :]] for shift in (1, -1)]
        for layers in map(list, dict.fromkeys(map(tuple, tried))):
            is_possible = len(set(layers)) == len(own) and set(layers) <= set(self.layers)
            if layers == now or not is_possible:
                continue
            text = f"its config names the inputs of the layers {own}, and it fits {layers} better"
            fix = self._naming(layers)
            if layers != sorted(layers):
                fix = "Reorder the column blocks of fc.weight: engines join layers in rising order"
            # The result of counting by outputs where inputs are meant, or the reverse. A later
            # layer knows more of the next token, which can hide the mismatch in a weak draft.
            is_miscounted = made.layers is None and layers == self._usual_layers
            is_miscounted &= {a - b for a, b in zip(own, layers, strict=True)} in ({1}, {-1})
            if is_miscounted:
                text = (
                    f"its config names the inputs of the layers {own}, each one off the usual "
                    f"{layers}, which fit it at least as well"
                )
            yield Mismatch("layers", text, fix, replace(made, layers=layers), is_miscounted)

    def _of_rope(self, made: Changes, config: DraftConfig) -> Iterator[Mismatch]:
        rope, shape = config.rope_parameters, self._target.shape
        if "mrope_section" in rope:
            return
        unscaled = {key: rope[key] for key in BASE_ROPE if key in rope} | {"rope_type": "default"}
        tried = [draft_geometry(shape).rope, unscaled]
        tried += [rope | {"rope_theta": base} for base in (*shape.rope_bases, *_ROPE_BASES)]
        for number, other in enumerate(tried):
            if other == rope or other in tried[:number] or "mrope_section" in other:
                continue
            own = json.dumps(self._model.config.rope_parameters)
            text = f"its rope is {own}, and it fits {json.dumps(other)} better"
            fix = f"{_set(rope_parameters=other)}, in place of any rope_theta and rope_scaling"
            yield Mismatch("rope", text, fix, made.with_config(rope_parameters=other))

    def windows(self, made: Changes, longest: int) -> Iterator[Mismatch]:
        config = replace(self._model.config, **made.config)
        layers = getattr(config, "num_hidden_layers", 1)
        for window in (None, *(each for each in _WINDOWS if each < longest)):
            changes = made.with_config(sliding_window=window)
            if window == config.sliding_window or replace(config, **changes.config).refusals():
                continue
            text = f"it does better with a sliding window of {window} tokens"
            types = ["sliding_attention"] * layers
            keys = {"sliding_window": window, "use_sliding_window": True, "layer_types": types}
            if isinstance(config, DflashConfig):
                # Else engines would make a sliding layer causal.
                keys["is_causal"] = config.causal
            if window is None:
                text = "it does better without its sliding window"
                keys = {"use_sliding_window": False, "layer_types": ["full_attention"] * layers}
            yield Mismatch("window", text, _set(**keys), changes)

    def _of_shared_tensors(self, made: Changes) -> Iterator[Mismatch]:
        model, tensors = self._model, self._target.lent.tensors
        if model.has_own_embedding and made.embedding is None:
            yield Mismatch(
                "embedding",
                "it holds an embedding of its own, and does better with the target's",
                "Remove embed_tokens.weight from its weights: engines then lend it the target's",
                replace(made, embedding=tensors["embedding"]),
            )
        if isinstance(model.lm_head, nn.Linear) and made.head is None:
            ids = torch.arange(len(model.d2t)) + model.d2t.cpu()
            yield Mismatch(
                "head",
                "it does better with the target's head than with its own, so its lm_head is "
                "damaged, or belongs to another d2t",
                "Take lm_head.weight and d2t from the same checkpoint of its training",
                replace(made, head=tensors["head"][ids]),
            )

    def _flipped(self, cause: str, made: Changes, key: str, value: bool) -> Mismatch:
        text = f"its config gives {key} as {json.dumps(value)}, and it fits the opposite better"
        return Mismatch(cause, text, _set(**{key: not value}), made.with_config(**{key: not value}))

    def _of_norms(self, made: Changes, config: Eagle3Config) -> Iterator[Mismatch]:
        for key in ("norm_before_residual", "norm_output"):
            yield self._flipped("norms", made, key, getattr(config, key))

    def _of_blocks(self, made: Changes, config: DflashConfig) -> Iterator[Mismatch]:
        causal = self._flipped("block-mask", made, "causal", bool(config.causal))
        yield replace(causal, fix=f"{_set(is_causal=not config.causal)}, and so any key causal")
        if "sample_from_anchor" not in config.fixed:
            yield self._flipped("anchor", made, "sample_from_anchor", config.sample_from_anchor)
        assert self._target.source
        tokenizer, last = self._target.source.tokenizer, config.vocab_size - 1
        # Trainers take the tokenizer's own, add one after its end, or use the last row.
        usual = {tokenizer.mask_token_id, tokenizer.pad_token_id, len(tokenizer), last}
        for token in sorted(usual - {None, config.mask_token_id}):
            if token <= last:
                text = f"its mask_token_id is {config.mask_token_id}, and it fits {token} better"
                fix = f"{_set(mask_token_id=token)}, wherever that has the key"
                yield Mismatch("mask-token", text, fix, made.with_config(mask_token_id=token))
