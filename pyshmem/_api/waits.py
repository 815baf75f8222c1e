"""Waits and tests on many variables at once."""

import random
from collections.abc import Callable
from typing import Any, SupportsFloat

import numpy

from pyshmem import _core
from pyshmem._base.errors import TimeoutError
from pyshmem._base.observers import observed
from pyshmem._base.operands import Array, as_array, as_source, on_gpu, require_array
from pyshmem._base.types import CmpName
from pyshmem._core import Cmp
from pyshmem._cuda.staging import HOST, dense_copy
from pyshmem._runtime.job import current_job

_UFUNCS: dict[Cmp, numpy.ufunc] = {
    Cmp.EQ: numpy.equal,
    Cmp.NE: numpy.not_equal,
    Cmp.GT: numpy.greater,
    Cmp.GE: numpy.greater_equal,
    Cmp.LT: numpy.less,
    Cmp.LE: numpy.less_equal,
}
_SYMBOLS = dict(zip(_UFUNCS, ("==", "!=", ">", ">=", "<", "<="), strict=True))
_random = random.Random(0)


class _Conditions:
    def __init__(
        self, call: str, ivars: Array, cmp: Cmp | CmpName, values: Any, status: Any, vector: bool
    ) -> None:
        self._call, self._ivars = call, require_array(ivars, "variables")
        dtype, size = self._ivars.dtype, self._ivars.size
        if dtype.kind not in "iuf" or dtype.itemsize not in (4, 8) or not dtype.isnative:
            raise TypeError(
                f"{call} does not exist for dtype {dtype}: it takes 32- and 64-bit integers and floats"
            )
        current_job().runtime.locate(self._ivars)
        self._cmp, self._seen = _core.comparison(cmp), numpy.empty(0)
        self._values = _flat(as_source(values, dtype), "values" if vector else "value", size if vector else 1)
        if self._values.dtype != dtype:
            raise TypeError(f"the values have dtype {self._values.dtype} and the variables {dtype}")
        self._watched = (
            numpy.ones(size, bool) if status is None else _flat(as_array(status), "status", size) == 0
        )

    def test_all(self) -> bool:
        # A condition that has held once is met, although its variable may change again.
        self._watched[self.test_some()] = False
        return not self._watched.any()

    def test_some(self) -> list[int]:
        current_job().runtime.begin_test()
        self._seen = dense_copy(self._ivars, HOST).ravel()
        return numpy.flatnonzero(_UFUNCS[self._cmp](self._seen, self._values) & self._watched).tolist()

    def test_any(self) -> int | None:
        return _one_of(self.test_some())

    def wait_until_all(self) -> None:
        self._poll(self.test_all)

    def wait_until_some(self) -> list[int]:
        met: list[int] = []

        def is_done() -> bool:
            met.extend(self.test_some())
            return bool(met) or not self._watched.any()

        self._poll(is_done)
        return met

    def wait_until_any(self) -> int | None:
        return _one_of(self.wait_until_some())

    def _poll(self, is_done: Callable[[], bool]) -> None:
        try:
            _core.poll(self._call, is_done, on_gpu(self._ivars))
        except TimeoutError as error:
            if self._seen.size:
                i = int(self._watched.argmax())
                error.args = (
                    f"{error}; PE {current_job().me} saw {self._seen[i]} in element {i}, "
                    f"and awaited a value {_SYMBOLS[self._cmp]} {self._values[i % self._values.size]}",
                )
            raise


def _flat(array: Array, role: str, size: int) -> numpy.ndarray[Any, Any]:
    if array.size != size:
        raise ValueError(f"the {role} must have {size} elements, not {array.size}")
    flat: numpy.ndarray[Any, Any] = dense_copy(array, HOST).ravel()
    return flat


def _one_of(indices: list[int]) -> int | None:
    """Chooses at random, so that no element starves, whatever the order of the calls."""
    return _random.choice(indices) if indices else None


@observed
def wait_until_all(ivars: Array, cmp: Cmp | CmpName, value: SupportsFloat, status: Any = None) -> None:
    """Waits until every element has met `cmp value`.

    `ivars` is a view of this PE's symmetric array of 32- or 64-bit numbers, indexed in C order. An element
    whose entry in `status` is not zero is left out.
    """
    _Conditions("wait_until_all", ivars, cmp, value, status, vector=False).wait_until_all()


@observed
def wait_until_any(ivars: Array, cmp: Cmp | CmpName, value: SupportsFloat, status: Any = None) -> int | None:
    """Waits until an element meets `cmp value`, and returns its index; None if all are left out.

    `ivars` is a view of this PE's symmetric array of 32- or 64-bit numbers, indexed in C order. An element
    whose entry in `status` is not zero is left out.
    """
    return _Conditions("wait_until_any", ivars, cmp, value, status, vector=False).wait_until_any()


@observed
def wait_until_some(ivars: Array, cmp: Cmp | CmpName, value: SupportsFloat, status: Any = None) -> list[int]:
    """Waits until some elements meet `cmp value`, and returns the indices of all that do.

    `ivars` is a view of this PE's symmetric array of 32- or 64-bit numbers, indexed in C order. An element
    whose entry in `status` is not zero is left out.
    """
    return _Conditions("wait_until_some", ivars, cmp, value, status, vector=False).wait_until_some()


@observed
def test_all(ivars: Array, cmp: Cmp | CmpName, value: SupportsFloat, status: Any = None) -> bool:
    """Whether every element meets `cmp value`.

    `ivars` is a view of this PE's symmetric array of 32- or 64-bit numbers, indexed in C order. An element
    whose entry in `status` is not zero is left out.
    """
    return _Conditions("test_all", ivars, cmp, value, status, vector=False).test_all()


@observed
def test_any(ivars: Array, cmp: Cmp | CmpName, value: SupportsFloat, status: Any = None) -> int | None:
    """The index of an element that meets `cmp value`, or None.

    `ivars` is a view of this PE's symmetric array of 32- or 64-bit numbers, indexed in C order. An element
    whose entry in `status` is not zero is left out.
    """
    return _Conditions("test_any", ivars, cmp, value, status, vector=False).test_any()


@observed
def test_some(ivars: Array, cmp: Cmp | CmpName, value: SupportsFloat, status: Any = None) -> list[int]:
    """The indices of the elements that meet `cmp value`.

    `ivars` is a view of this PE's symmetric array of 32- or 64-bit numbers, indexed in C order. An element
    whose entry in `status` is not zero is left out.
    """
    return _Conditions("test_some", ivars, cmp, value, status, vector=False).test_some()


@observed
def wait_until_all_vector(ivars: Array, cmp: Cmp | CmpName, values: Any, status: Any = None) -> None:
    """Waits until every element has met its own condition.

    The condition of element i is `ivars[i] cmp values[i]`. `ivars` is a view of this PE's symmetric array of
    32- or 64-bit numbers, indexed in C order. An element whose entry in `status` is not zero is left out.
    """
    _Conditions("wait_until_all_vector", ivars, cmp, values, status, vector=True).wait_until_all()


@observed
def wait_until_any_vector(ivars: Array, cmp: Cmp | CmpName, values: Any, status: Any = None) -> int | None:
    """Waits until an element meets its own condition, and returns its index; None if all are left out.

    The condition of element i is `ivars[i] cmp values[i]`. `ivars` is a view of this PE's symmetric array of
    32- or 64-bit numbers, indexed in C order. An element whose entry in `status` is not zero is left out.
    """
    return _Conditions("wait_until_any_vector", ivars, cmp, values, status, vector=True).wait_until_any()


@observed
def wait_until_some_vector(ivars: Array, cmp: Cmp | CmpName, values: Any, status: Any = None) -> list[int]:
    """Waits until some elements meet their own conditions, and returns the indices of all that do.

    The condition of element i is `ivars[i] cmp values[i]`. `ivars` is a view of this PE's symmetric array of
    32- or 64-bit numbers, indexed in C order. An element whose entry in `status` is not zero is left out.
    """
    return _Conditions("wait_until_some_vector", ivars, cmp, values, status, vector=True).wait_until_some()


@observed
def test_all_vector(ivars: Array, cmp: Cmp | CmpName, values: Any, status: Any = None) -> bool:
    """Whether every element meets its own condition.

    The condition of element i is `ivars[i] cmp values[i]`. `ivars` is a view of this PE's symmetric array of
    32- or 64-bit numbers, indexed in C order. An element whose entry in `status` is not zero is left out.
    """
    return _Conditions("test_all_vector", ivars, cmp, values, status, vector=True).test_all()


@observed
def test_any_vector(ivars: Array, cmp: Cmp | CmpName, values: Any, status: Any = None) -> int | None:
    """The index of an element that meets its own condition, or None.

    The condition of element i is `ivars[i] cmp values[i]`. `ivars` is a view of this PE's symmetric array of
    32- or 64-bit numbers, indexed in C order. An element whose entry in `status` is not zero is left out.
    """
    return _Conditions("test_any_vector", ivars, cmp, values, status, vector=True).test_any()


@observed
def test_some_vector(ivars: Array, cmp: Cmp | CmpName, values: Any, status: Any = None) -> list[int]:
    """The indices of the elements that meet their own conditions.

    The condition of element i is `ivars[i] cmp values[i]`. `ivars` is a view of this PE's symmetric array of
    32- or 64-bit numbers, indexed in C order. An element whose entry in `status` is not zero is left out.
    """
    return _Conditions("test_some_vector", ivars, cmp, values, status, vector=True).test_some()
