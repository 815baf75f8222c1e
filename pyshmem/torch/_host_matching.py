"""Pairs CPU messages with their receives, the oldest first."""

import collections
import itertools
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class Unmatched(Generic[_Item]):
    """Receives that await their message, or messages that await their receive. A PE of None is any."""

    def __init__(self) -> None:
        self._queues: dict[int, dict[int | None, collections.deque[tuple[int, _Item]]]] = {}  # by key and PE
        self._ages = itertools.count()

    def add(self, key: int, pe: int | None, item: _Item) -> None:
        self._queues.setdefault(key, {}).setdefault(pe, collections.deque()).append((next(self._ages), item))

    def take(self, key: int, pe: int | None) -> _Item | None:
        if not (queues := self._queues.get(key)):
            return None
        matching = [each for each in (queues if pe is None else (pe, None)) if each in queues]
        if not matching:
            return None
        oldest = min(matching, key=lambda each: queues[each][0][0]) if matching[1:] else matching[0]
        _, item = queues[oldest].popleft()
        if not queues[oldest]:
            del queues[oldest]
            if not queues:
                del self._queues[key]
        return item

    def take_all(self, keys: range) -> list[_Item]:
        taken = [self._queues.pop(key) for key in list(self._queues) if key in keys]
        return [item for queues in taken for queue in queues.values() for _, item in queue]
