"""The bootstrap over a key-value store, such as torchrun's. It needs no MPI library."""

import contextlib
import dataclasses
import datetime
import functools
import io
import operator
import pickle
import secrets
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol, Self, SupportsFloat, runtime_checkable

from pyshmem._base import launcher
from pyshmem._base.errors import MismatchError
from pyshmem._bootstrap import deadline
from pyshmem._bootstrap.interface import MIN_START_SECONDS, Bootstrap

_POLL_SECONDS = 0.02
# The deadline of init is the one that counts. PyTorch keeps this one in 31 bits of milliseconds.
_TORCH_TIMEOUT = datetime.timedelta(days=20)


@runtime_checkable
class Store(Protocol):
    """What `init` needs of a store. A `torch.distributed.Store` has it."""

    def set(self, key: str, value: bytes, /) -> object:
        """Gives the key a value, in place of any that it has."""

    def get(self, key: str, /) -> bytes:
        """Waits until the key has a value, and returns it."""


class StoreBootstrap(Bootstrap):
    def __init__(self, store: Store, me: int, n: int, *, whole_launch: bool) -> None:
        """With `whole_launch`, the PEs are the launcher's processes, and have its ranks."""
        super().__init__(me, n, launcher_rank=me)
        self._store, self._whole_launch = store, whole_launch
        self._session, self._rounds = "", 0

    @classmethod
    def from_store(
        cls, store: Any, rank: Any, n_pes: Any, timeout: SupportsFloat | None, on_peers: Callable[[int], None]
    ) -> Self:
        if store is None or rank is None or n_pes is None:
            raise TypeError("store, rank and n_pes must be given together")
        if not isinstance(store, Store):
            raise TypeError(f"store must have the methods set and get, and a {type(store).__name__} does not")
        me, n = operator.index(rank), operator.index(n_pes)
        if not 0 <= me < n:
            raise ValueError(f"rank is {me} and n_pes is {n}; rank must be from 0 to n_pes - 1")
        bootstrap = cls(store, me, n, whole_launch=False)
        if n > 1:
            launcher.claim()
            on_peers(me)
            with bootstrap.deadline(timeout):
                bootstrap._start_session()
        return bootstrap

    @classmethod
    def from_torchrun(cls, timeout: SupportsFloat | None, on_peers: Callable[[int], None]) -> Self:
        me, n = int(launcher.rank() or 0), launcher.size() or 1
        on_peers(me)
        with deadline.watching_launch(timeout, MIN_START_SECONDS):
            bootstrap = cls(_torchrun_store(), me, n, whole_launch=True)
            bootstrap._start_session()
        return bootstrap

    def _start_session(self) -> None:
        """Agrees on a prefix for keys that no earlier job has used, whatever those have left in the store.

        A PE knows that PE 0's answer is new because it repeats the PE's own random number. PE 0 knows that a
        PE's greeting is new because it repeats the prefix.
        """
        nonce = secrets.token_hex(8)
        if self.me == 0:
            self._session = nonce
            while True:
                greetings = [self._get(f"greeting/{pe}") for pe in range(1, self.n)]
                if all(session == nonce for _, session in greetings):
                    break
                self._set("answer", (nonce, {theirs for theirs, _ in greetings}))
                time.sleep(_POLL_SECONDS)
        else:
            self._set(f"greeting/{self.me}", (nonce, None))
            while nonce not in (answer := self._get("answer"))[1]:
                time.sleep(_POLL_SECONDS)
            self._session = answer[0]
            self._set(f"greeting/{self.me}", (nonce, self._session))
        sizes = self._allgather(self.n)
        for pe, size in enumerate(sizes):
            if size != sizes[0]:
                raise MismatchError(f"PE 0 asked for n_pes {sizes[0]} and PE {pe} for {size}")

    def _allgather(self, value: Any) -> list[Any]:
        """PE 0 collects the values, so that the store serves 3 n requests and not n squared."""
        self._rounds += 1
        prefix = f"{self._session}/{self._rounds}"
        if self.me:
            self._set(f"{prefix}/{self.me}", value)
            return list(self._get(prefix))
        values = [value, *(self._get(f"{prefix}/{pe}") for pe in range(1, self.n))]
        self._set(prefix, values)
        return values

    def _deadline(
        self, timeout: SupportsFloat | None, at_least: float
    ) -> contextlib.AbstractContextManager[None]:
        if self._whole_launch:
            return deadline.watching_launch(timeout, at_least)
        return deadline.watching(timeout, at_least, self.me, awaited=())

    def _set(self, key: str, value: Any) -> None:
        self._store.set(f"pyshmem/{key}", pickle.dumps(value))

    def _get(self, key: str) -> Any:
        return _RecordUnpickler(io.BytesIO(self._store.get(f"pyshmem/{key}"))).load()


class _RecordUnpickler(pickle.Unpickler):
    """Makes only plain values and pyshmem's own records, so that a writer to the store cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        found = vars(sys.modules[module]).get(name) if module in sys.modules else None
        if isinstance(found, type) and found.__module__.startswith("pyshmem."):
            only_fields = dataclasses.is_dataclass(found) and not hasattr(found, "__post_init__")
            if only_fields or issubclass(found, tuple):
                return found
        raise pickle.UnpicklingError(f"the store holds a {module}.{name}, which no PE of this release sends")


@functools.cache  # PE 0 may be its server, so it must outlast init.
def _torchrun_store() -> Store:
    from torch.distributed import rendezvous

    store: Store = next(rendezvous("env://", timeout=_TORCH_TIMEOUT))[0]
    return store
