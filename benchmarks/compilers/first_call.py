"""What pyshmem adds to the time that a compiler takes over a new kernel."""

from collections.abc import Callable

from ..harness.cases import Case, TableSpec
from ..harness.timing import Work, elapsed, on_origin


def table(language: str, with_calls: Callable[[], Work], without: Callable[[], Work]) -> TableSpec:
    """Each function returns the first call of a kernel that no cache has."""

    def added() -> float:
        return 1e3 * (elapsed(with_calls()) - elapsed(without()))

    cases = {"ring": lambda: Case(on_origin(added), goal=1000, samples=3)}
    return TableSpec(f"{language}: time added to a new kernel's first call", "ms", cases, communicates=False)
