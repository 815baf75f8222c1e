"""What every operation starts with: its PEs make sure that they are making the same call."""

import contextlib
import weakref
from collections.abc import Iterator

import numpy

from pyshmem import _core, _job, _query
from pyshmem._capture import capturing, custody, keeping
from pyshmem._errors import Error, MismatchError
from pyshmem._teams import TEAM_WORLD, Team

SHARDING_TEAMS = "teams other than the world that have sharded arrays"  # a key of the job's cache
_REMEMBERED_CALLS = 128  # few enough that the caches still have their plans, attention's apart


class Call:
    """A collective call, in a `with` block that checks the arguments, calls `agree`, and then does the work.

    If every PE raises before `agree`, the job goes on. If only some do, or any does after it, the job fails.
    """

    def __init__(self, name: str, team: Team | None, device: str) -> None:
        self.name, self.device = name, device
        self.team = TEAM_WORLD if team is None else team
        self._member = self.team._member()
        self.me, self.n = self._member.rank, len(self._member.pes)
        self.captured = device == "cuda" and capturing()
        self._agreed = False
        # With no sharded operand, the call may have been meant for another team, and the world is not
        # waiting.
        self._guessed = team is None and any(_job.current().cache.get(SHARDING_TEAMS, ()))

    @contextlib.contextmanager
    def guarded(self) -> Iterator["Call"]:
        try:
            # An error that depended on one PE's values, such as a softmax's underflow, would fail the job.
            with numpy.errstate(all="ignore"), keeping() if self.captured else contextlib.nullcontext():
                yield self
        except BaseException as error:
            if self._agreed and self.n > 1:
                _job.current().runtime.fail(
                    f"PE {_query.my_pe()} failed in {self.name}: {type(error).__name__}: {error}"
                )
            elif isinstance(error, Exception) and not (
                isinstance(error, Error) or self.captured or self._guessed
            ):
                with contextlib.suppress(MismatchError):
                    self._compare(f"{self.name}() with a bad argument ({type(error).__name__})", on_host=True)
            raise

    def agree(self, arguments: str, plan: object = None) -> None:
        """``arguments`` must say all that decides who sends what. A graph needs ``plan`` to be no new one.

        On the GPU, only the first such call waits for the other hosts. Later ones compare on the stream
        alone.
        """
        description, calls = f"{self.name}({arguments})", self._member.calls
        if self.captured and custody():
            # The PEs have rehearsed it. This one may be capturing it again alone, so `calls` must not change.
            self._compare(description, on_host=False)
            return
        known = self.device == "cuda" and description in calls
        if self.captured and not (known and calls[description]() is plan):
            raise RuntimeError(
                f"run {self.name} once with such arguments, shortly before a graph captures it"
            )
        self._compare(description, on_host=not known)
        self._agreed = True
        if self.device == "cuda":
            # Every PE makes the same calls, so all forget the same ones.
            calls.pop(description, None)
            calls[description] = weakref.ref(plan) if plan else type(None)
            if len(calls) > _REMEMBERED_CALLS:
                del calls[next(iter(calls))]

    def _compare(self, description: str, on_host: bool) -> None:
        if self.n == 1:
            _job.current().runtime.check()
            return
        # A PE cannot tell whether the others find their calls new, so the stream always compares.
        if self.device == "cuda":
            _core.agree_on_stream(self.team, description)
        if on_host:
            self._member.handle.agree(description, 0)
