"""From sample numbers to batches on the device, made ahead while the device trains."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

import torch

from ...data.int8 import restored
from ...data.names import FINAL, INPUT_IDS
from ...data.samples import Batch, Source
from ...targets.teacher import normalised
from ...targets.weights import TargetWeights
from ...threads import side_thread

_AHEAD = 2


class _Order(Protocol):
    @property
    def samples(self) -> Sequence[int]: ...


Order = TypeVar("Order", bound=_Order)


class Feed:
    """One thread does all the reading, so a source need not be safe for several.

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
        self._reader = ThreadPoolExecutor(1, "feed") if live else side_thread("feed")
        if device.type == "cuda":
            # Each thread has its own current device.
            self._reader.submit(torch.cuda.set_device, device.index or 0).result()

    def _make(self, numbers: Sequence[int], with_prompts: bool = False) -> Batch:
        batch = Batch.of(self._source.read(numbers))
        is_text = ~torch.isin(batch.tensors[INPUT_IDS], self.placeholders)
        batch.loss_mask = is_text if with_prompts else batch.loss_mask & is_text
        batch = batch.to(self._device)
        # After the copy: the device is far faster at this, and half as much crosses the bus.
        batch.tensors = restored(batch.tensors, self._dtype)
        if self._norm:
            batch.tensors[FINAL] = normalised(batch.tensors[FINAL], self._target, self._norm)
        return batch

    def batch(self, numbers: Sequence[int]) -> Batch:
        return self._reader.submit(self._make, numbers).result()

    def ahead(
        self, orders: Iterable[Order], with_prompts: bool = False
    ) -> Iterator[tuple[Order, Batch]]:
        """`with_prompts` puts loss on their text too."""
        waiting: deque[tuple[Order, Future[Batch]]] = deque()
        for order in orders:
            waiting.append((order, self._reader.submit(self._make, order.samples, with_prompts)))
            if len(waiting) > _AHEAD:
                yield waiting[0][0], waiting.popleft()[1].result()
        while waiting:
            yield waiting[0][0], waiting.popleft()[1].result()

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
