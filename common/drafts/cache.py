"""A draft's KV cache while it proposes. It grows in place."""

from torch import Tensor

_LEAST_SPARE_COLUMNS = 64


def within(window: int | None, mask: Tensor, later: Tensor | int = 0) -> Tensor:
    """Narrow `mask` [..., columns] to the sliding window of a query, if there is one.

    The query stands `later` positions after the last column that holds a token.
    """
    if not window:
        return mask
    distance = mask.sum(-1, keepdim=True) - mask.cumsum(-1) + later
    return mask & (distance < window)


class DraftCache:
    """Keys and values of one layer, each [batch, heads, columns, head size].

    It keeps those of verified tokens. The keys of drafted tokens stand behind them only until the
    next `append`, since accepted tokens come back with the target's own states.
    """

    def __init__(self) -> None:
        self._stores: tuple[Tensor, ...] = ()
        self._verified = self._used = 0

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Add the columns of verified tokens, in place of drafted ones. Gives all columns."""
        self._used = self._verified
        self._verified += keys.shape[-2]
        return self.append_drafted(keys, values)

    def append_drafted(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Add columns that last until the next `append`. Gives all columns."""
        first, new = self._used, keys.shape[-2]
        self._used += new
        if not self._stores or self._used > self._stores[0].shape[-2]:
            self._grow((keys, values), first)
        all_keys, all_values = self._stores
        all_keys.narrow(-2, first, new).copy_(keys)
        all_values.narrow(-2, first, new).copy_(values)
        return self.columns()

    def columns(self) -> tuple[Tensor, Tensor]:
        """Views of the keys and values that are in use."""
        keys, values = self._stores
        return keys.narrow(-2, 0, self._used), values.narrow(-2, 0, self._used)

    def _grow(self, like: tuple[Tensor, Tensor], held: int) -> None:
        """Move to larger tensors with the batch and heads of `like`, keeping `held` columns."""
        columns = self._used + max(self._used // 4, _LEAST_SPARE_COLUMNS)
        stores = tuple(each.new_empty(*each.shape[:-2], columns, each.shape[-1]) for each in like)
        for store, old in zip(stores, self._stores, strict=False):
            store[..., :held, :] = old[..., :held, :]
        self._stores = stores

    def keep(self, requests: Tensor) -> None:
        """Drop all requests of the batch but those with these indices."""
        self._stores = tuple(store[requests] for store in self._stores)
