"""From sample numbers to batches on the device, made ahead while the device trains."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

import torch

from ..formats.names import FINAL, INPUT_IDS
from ..runtime.threads import side_thread
from ..samples.batch import Batch, Source
from ..samples.stored import restored
from ..targets.teacher import normalised
from ..targets.weights import TargetWeights

_AHEAD = 2


class _HasSamples(Protocol):
    @property
    def samples(self) -> Sequence[int]: ...


Request = TypeVar("Request", bound=_HasSamples)


class Feed:
    """Reads batches from a source, in one thread of its own.

    `norm` is the kind of final norm that the source's final states still need, if any. A `live`
    source runs the target, and so gets every core.
    """

    def __init__(
        self,
        source: Source,
        target: TargetWeights,
        norm: str | None,
        device: torch.device,
        dtype: torch.dtype,
        live: bool = False,
    ) -> None:
        self.index, self.hidden_size = source.index, target.shape.hidden_size
        self.vocabulary_size = target.shape.vocab_size
        self._source, self._norm, self._device, self._dtype = source, norm, device, dtype
        norms = {k: v.to(device) for k, v in target.tensors.items() if k.startswith("final_norm")}
        self._target = TargetWeights(target.shape, norms)
        self.placeholders = torch.tensor([*target.shape.placeholders.values()], dtype=torch.int64)
        if live:
            self._reader = ThreadPoolExecutor(1, "feed")
        else:
            self._reader = side_thread("feed")
        if device.type == "cuda":
            # Each thread has its own current device.
            self._reader.submit(torch.cuda.set_device, device.index or 0).result()

    def _make(self, numbers: Sequence[int], with_prompts: bool = False) -> Batch:
        batch = Batch.of(self._source.read(numbers))
        is_text = ~torch.isin(batch.tensors[INPUT_IDS], self.placeholders)
        if with_prompts:
            batch.loss_mask = is_text
        else:
            batch.loss_mask = batch.loss_mask & is_text
        batch = batch.to(self._device)
        # Dequantise after the copy: the device is faster at it, and half as much crosses the bus.
        batch.tensors = restored(batch.tensors, self._dtype)
        if self._norm:
            batch.tensors[FINAL] = normalised(batch.tensors[FINAL], self._target, self._norm)
        return batch

    def batch(self, numbers: Sequence[int]) -> Batch:
        return self._reader.submit(self._make, numbers).result()

    def ahead(
        self, requests: Iterable[Request], with_prompts: bool = False
    ) -> Iterator[tuple[Request, Batch]]:
        """Yield each request with its batch, which was read ahead.

        `with_prompts` puts loss on the text of the prompts too.
        """
        waiting: deque[tuple[Request, Future[Batch]]] = deque()
        for request in requests:
            waiting.append(
                (request, self._reader.submit(self._make, request.samples, with_prompts))
            )
            if len(waiting) > _AHEAD:
                yield waiting[0][0], waiting.popleft()[1].result()
        while waiting:
            yield waiting[0][0], waiting.popleft()[1].result()

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
