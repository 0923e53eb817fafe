"""Hidden states from TensorRT-LLM, which takes one prompt at a time and saves each to a file."""

import os
import pickle
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import StepError
from ...formats.names import FINAL, layer_name
from ...targets.chat import Media
from ..launch import Launch
from ..protocol import REFERENCE_TOKENS
from ..server_options import ServingOptions

_WRITE_SECONDS = 120
_AFTER_NORM = -1


def _sizes(launch: Launch) -> dict[str, int]:
    experts = {
        "moe_expert_parallel_size": launch.expert_parallel,
        "moe_tensor_parallel_size": launch.expert_tensor_parallel,
    }
    return {
        "tensor_parallel_size": launch.tensor_parallel,
        "pipeline_parallel_size": launch.flags.typed(ServingOptions).pipeline_parallel_size,
        # Left out, each follows from the other.
        **{name: size for name, size in experts.items() if size > 1},
    }


@contextmanager
def extracting(launch: Launch, layers: Sequence[int]) -> Iterator["TrtllmExtractor"]:
    launch.require_adapter_support("trtllm")
    if 0 in layers:
        raise StepError("bad-argument", "TensorRT-LLM cannot give the input of the first layer")
    os.environ.setdefault("TRTLLM_NO_USAGE_STATS", "1")
    api = import_module("tensorrt_llm.llmapi")
    share = launch.flags.value("kv_cache_free_gpu_memory_fraction") or 0.5
    # Local, because the first rank of every node writes a file of the same name.
    with tempfile.TemporaryDirectory(prefix="draftline-states-") as folder:
        model = api.LLM(
            model=launch.target.pinned_name(),
            trust_remote_code=launch.target.trust_remote_code,
            max_seq_len=launch.length + 1,
            max_num_tokens=launch.length + 1,
            max_batch_size=1,
            enable_chunked_prefill=False,
            disable_overlap_scheduler=True,
            kv_cache_config=api.KvCacheConfig(
                enable_block_reuse=False, free_gpu_memory_fraction=float(share)
            ),
            speculative_config=api.SaveHiddenStatesDecodingConfig(
                output_directory=folder,
                write_interval=1,
                # It counts layers by their outputs.
                eagle3_layers_to_capture={*(layer - 1 for layer in layers), _AFTER_NORM},
            ),
            **_sizes(launch),
        )
        try:
            yield TrtllmExtractor(launch, api, model, Path(folder))
        finally:
            model.shutdown()


class TrtllmExtractor:
    def __init__(self, launch: Launch, api: Any, model: Any, folder: Path) -> None:
        self._api, self._model, self._folder = api, model, folder
        self._shape, self.max_length = launch.target.shape, launch.length

    def encode_chat(self, request: dict[str, Any]) -> list[int]:
        raise StepError("no-chat-template", "this dump needs a template: --chat-template FILE")

    def _saved(self, tokens: list[int]) -> dict[str, Tensor]:
        """The file may come after the answer, and its own warm-up leaves files too."""
        deadline = time.monotonic() + _WRITE_SECONDS
        while time.monotonic() < deadline:
            for file in self._folder.glob("*.pt"):
                with suppress(OSError, EOFError, RuntimeError, pickle.UnpicklingError):
                    saved = torch.load(file, weights_only=True)
                    file.unlink()
                    if saved and saved[0]["input_ids"][: len(tokens)].tolist() == tokens:
                        return dict(saved[0])
            time.sleep(0.005)
        raise StepError(
            "bad-states", f"TensorRT-LLM wrote no states for a prompt to {self._folder}"
        )

    def _run(self, tokens: list[int], **more: int) -> tuple[Any, dict[str, Tensor]]:
        sampling = self._api.SamplingParams(max_tokens=1, temperature=0, **more)
        return self._model.generate(tokens, sampling, use_tqdm=False), self._saved(tokens)

    def extract(
        self,
        samples: Sequence[list[int]],
        layers: Sequence[int],
        batch_tokens: int,
        media: Mapping[int, Media] | None = None,
    ) -> Iterator[tuple[int, dict[str, Tensor]]]:
        for number, tokens in enumerate(samples):
            _, saved = self._run(tokens)
            inner = saved["aux_hidden_states" if layers else "hidden_state"][: len(tokens)]
            each = inner.split(self._shape.hidden_size, dim=-1)
            named = dict(zip(map(layer_name, sorted(layers)), each, strict=False))
            yield number, named | {FINAL: saved["hidden_state"][: len(tokens)]}

    def reference(
        self, tokens: list[int], media: Media | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        result, _ = self._run(tokens, logprobs=REFERENCE_TOKENS)
        known = torch.full((self._shape.vocab_size,), -torch.inf)
        for token, entry in result.outputs[0].logprobs[0].items():
            known[token] = entry.logprob
        return known, []
