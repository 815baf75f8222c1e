"""A public call, as a rule receives it."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyshmem._api.teams import TEAM_WORLD
from pyshmem._base.operands import Array, as_array, exports_memory


@dataclass(slots=True)
class ObservedCall:
    """The arguments are unchecked until `run` has returned, since the call itself rejects bad ones."""

    name: str
    site: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    given: dict[str, Any]  # by parameter

    def run(self) -> Any:
        return self.function(*self.args, **self.keywords)

    def array(self, parameter: str) -> Array | None:
        """Returns that argument as an array, or None for a scalar or a list, which the call copies."""
        given = self.given.get(parameter)
        return as_array(given) if exports_memory(given) or isinstance(given, bytearray | memoryview) else None

    def size(self) -> int | None:
        size = self.given.get("size")
        return None if size is None else operator.index(size)

    def pes(self) -> tuple[int, ...]:
        """Returns the world PE of each rank in the call's context."""
        ctx = self.given.get("ctx")
        return TEAM_WORLD._member().pes if ctx is None else ctx._pes

    def pe(self) -> int:
        return self.pes()[operator.index(self.given["pe"])]
