"""One layer of a KV cache that changes in place.

transformers copies the whole cache for each token and for each row that ends. In a large batch
that takes longer than the model does.
"""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer

_LEAST_SPARE_COLUMNS = 32


class InPlaceCacheLayer(DynamicLayer):  # type: ignore[misc]
    """`keys` and `values` [rows, ..., columns, size] are views of larger tensors."""

    keys: Tensor
    values: Tensor

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        super().lazy_initialization(key_states, value_states)
        self.keys, self.values = key_states[..., :0, :], value_states[..., :0, :]
        self._stores, self._first = (self.keys, self.values), 0

    def _resize(self, rows: int, before: int = 0, after: int = 0) -> None:
        """Add columns on either side, or with a negative `before`, drop the first."""
        old, held = (self.keys, self.values), self.keys.shape[-2]
        first, columns = self._first - before, before + held + after
        store = self._stores[0]
        if first < 0 or first + columns > store.shape[-2] or rows > len(store):
            capacity = (max(rows, len(store)), columns + max(columns // 4, _LEAST_SPARE_COLUMNS))
            # Zeros, because a masked column that held NaN would still spoil its row.
            keys, values = (
                x.new_zeros(capacity[0], *x.shape[1:-2], capacity[1], x.shape[-1]) for x in old
            )
            keys[: len(old[0]), ..., before : before + held, :] = old[0]
            values[: len(old[1]), ..., before : before + held, :] = old[1]
            self._stores, first = (keys, values), 0
        self._first = first
        self.keys, self.values = (x[:rows, ..., first : first + columns, :] for x in self._stores)

    def add_columns(self, rows: int, count: int) -> None:
        """Make room for `count` tokens, which the caller then writes."""
        self._resize(rows, after=count)

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        new = key_states.shape[-2]
        self.add_columns(len(key_states), new)
        self.keys[..., -new:, :], self.values[..., -new:, :] = key_states, value_states
        return self.keys, self.values

    def keep(self, rows: int, holes: Tensor, fillers: Tensor) -> None:
        """Shrink to `rows`, after copying the rows `fillers` over `holes`."""
        for tensor in (self.keys, self.values):
            tensor[holes.to(tensor.device)] = tensor[fillers.to(tensor.device)]
        self._resize(rows)

    def drop_first(self, columns: int) -> None:
        self._resize(len(self.keys), before=-columns)

    def absorb(self, other: "InPlaceCacheLayer") -> None:
        """Append its rows, so that both end in the same column."""
        rows, columns = len(self.keys), other.keys.shape[-2]
        self._resize(rows + len(other.keys), before=max(columns - self.keys.shape[-2], 0))
        self.keys[rows:, ..., -columns:, :] = other.keys
        self.values[rows:, ..., -columns:, :] = other.values
