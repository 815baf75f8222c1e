"""The order of a group's collectives on the CPU.

A future's callback may make collectives, at a time that differs from rank to rank. So attaching one reserves
a turn, and its calls come there, as if it had run at once. The order then follows from the program alone.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Turn:
    """A call, or a callback's reservation."""

    call: Callable[[BaseException | None], None] | None = None  # If it is given an error, it ends with that.
    needs: "Turn | None" = None  # what a callback's future waits for
    maker: "Turn | None" = None  # the reservation of the callback that added it
    order: "Order | None" = None  # while it is pending


class _Thread(threading.local):
    callbacks: tuple[Turn | None, ...] = ()  # the reservations of those that it is in, the innermost first


_thread = _Thread()


def in_callback() -> bool:
    return bool(_thread.callbacks)


@contextlib.contextmanager
def running_callback(reservation: Turn | None) -> Iterator[None]:
    outer = _thread.callbacks
    _thread.callbacks = (reservation, *outer)
    try:
        yield
    finally:
        _thread.callbacks = outer


class Order:
    """The pending turns. Its user holds a lock while changing it."""

    def __init__(self) -> None:
        self.turns: collections.deque[Turn] = collections.deque()

    def first(self) -> Turn | None:
        try:
            return self.turns[0]
        except IndexError:
            return None

    def is_clear(self) -> bool:
        """Whether a call by this thread would come first."""
        return not self.turns or self.first() is self._reservation()

    def add(self, turn: Turn) -> None:
        turn.order, turn.maker = self, self._reservation()
        if turn.maker:
            self.turns.insert(self.turns.index(turn.maker), turn)
        else:
            self.turns.append(turn)

    def remove(self, turn: Turn) -> None:
        self.turns.remove(turn)
        turn.call = turn.needs = turn.maker = turn.order = None

    def give_way(self, awaited: Turn | None) -> bool:
        """If this thread's callback is ahead of what it waits for, lets that pass. Returns whether it was."""
        if not (own := self._reservation()) or not (awaited and awaited.order):
            return False
        start, end = self.turns.index(own), self.turns.index(awaited) + 1
        if end <= start:
            return False
        needed = set()
        while awaited:
            needed.add(awaited)
            awaited = awaited.needs
        # Calls keep their order with those of the same maker, and callbacks with each other.
        makers = {None, *(turn.maker for turn in needed)}

        def stays(turn: Turn) -> bool:
            return not (turn in needed or turn.maker in needed or (turn.call and turn.maker in makers))

        turns = list(self.turns)
        turns[start:end] = sorted(turns[start:end], key=stays)
        self.turns = collections.deque(turns)
        return True

    def _reservation(self) -> Turn | None:
        return next((turn for turn in _thread.callbacks if turn and turn.order is self), None)
