"""The turns that wait for an engine, from as many batches as it takes to keep the engine full."""

from collections import deque
from collections.abc import Iterable, Iterator

from ..engines.protocol import Request
from .turns import Rounds, Turn


class Backlog:
    """A batch is opened only when the open ones have no turn left, so they finish in order."""

    def __init__(self, batches: Iterable[tuple[int, Rounds]]) -> None:
        self._batches = iter(batches)
        self.open: dict[int, Rounds] = {}
        self._waiting: deque[tuple[Rounds, Turn]] = deque()

    def take(self, count: int | None) -> list[tuple[tuple[Rounds, Turn], Request]]:
        for rounds in reversed(self.open.values()):
            self._waiting.extendleft((rounds, turn) for turn in reversed(rounds.next_turns()))
        while len(self._waiting) < (1 if count is None else count):
            if (batch := next(self._batches, None)) is None:
                break
            number, rounds = batch
            self.open[number] = rounds
            self._waiting.extend((rounds, turn) for turn in rounds.next_turns())
        taken = [self._waiting.popleft() for _ in range(len(self._waiting))[:count]]
        return [(ticket, ticket[1].request) for ticket in taken]

    def finished(self) -> Iterator[tuple[int, Rounds]]:
        for number in [number for number, rounds in self.open.items() if rounds.are_over]:
            yield number, self.open.pop(number)
