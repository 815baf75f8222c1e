"""The backend's use of a job, from its first process group to its last."""

import atexit
import contextlib
import datetime
import sys
import warnings
from collections.abc import Iterator

import torch
import torch.distributed as dist

import pyshmem as shmem
from pyshmem._failure import abort, exit_hooks, frames
from pyshmem._runtime.job import current_job, running_job
from pyshmem.torch._communicator import Communicator
from pyshmem.torch._gpu_start import GpuStart
from pyshmem.torch._host_messages import HostMessages
from pyshmem.torch._operands import introduce_tensors


class Session:
    current: "Session | None" = None

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> None:
        """Starts pyshmem, or joins the job that is running. Collective."""
        self._owns_job = running_job() is None
        if self._owns_job:
            shmem.init(store=store, rank=rank, n_pes=size, timeout=_chosen_seconds(timeout))
        self._job = job = current_job()
        if (job.me, job.n) != (rank, size):
            raise ValueError(
                f"this process is rank {rank} of {size}, but pyshmem has it as PE {job.me} of {job.n}"
            )
        self.check_timeout(timeout)
        introduce_tensors()
        self._messages, self._gpu = HostMessages(job), GpuStart(job)
        self.default = Communicator(job, list(range(size)), self._messages, self._gpu, default=True)
        self._open = {self.default}
        self._ending = False  # This rank has failed the job, which then ends at exit.
        atexit.register(self._stop)  # This runs ahead of pyshmem's own handler, which was registered before.
        Session.current = self

    @classmethod
    def running(cls) -> "Session | None":
        """Returns None after `pyshmem.finalize`, and in a forked child."""
        return cls.current if cls.current and cls.current._job is running_job() else None

    def check_timeout(self, timeout: datetime.timedelta) -> None:
        if (asked := _chosen_seconds(timeout)) not in (None, own := self._job.settings.timeout):
            warnings.warn(
                f"pyshmem has one timeout for the whole job, so this group's is {own:g} s, not {asked:g} s. "
                "Give the timeout to the call that starts pyshmem, which is usually init_process_group.",
                stacklevel=2,
            )

    def open(self, pes: list[int]) -> Communicator:
        """Collective over `pes`."""
        communicator = Communicator(self._job, pes, self._messages, self._gpu, default=False)
        self._open.add(communicator)
        return communicator

    def close(self, communicator: Communicator) -> None:
        """Closing the last one ends the session, which is collective."""
        if communicator not in self._open:
            return
        self._open.remove(communicator)
        # In the `finally` of a program that is failing, pending calls might never be complete.
        if (error := sys.exception()) and self is Session.running() and frames.ends_program(error):
            self._ending = self._ending or abort.end_if_unwinding(self._job, error)
        if communicator is not self.default:
            communicator.close()
        if not self._open:
            try:
                self._stop()
            finally:
                if self._owns_job and self._job is running_job() and not self._ending:
                    shmem.finalize()

    def abort(self) -> None:
        self._job.runtime.fail(f"PE {self._job.me} aborted a process group")
        with contextlib.suppress(shmem.Error):
            self._job.runtime.check()  # finalize would raise a failure that the program had not seen.

    @contextlib.contextmanager
    def allocating(self, device: torch.device) -> Iterator[None]:
        """Spans collectives of the world team, which must not meet those that start the GPU."""
        if device.type == "cuda":
            self.default.use_gpu(device)
        elif self._may_be_summoned():
            self.default.meet("an allocation of a symmetric tensor")
        with self._gpu.lock:
            yield

    def _may_be_summoned(self) -> bool:
        """The answer is the same on every rank, unlike whether the GPU has started."""
        return self._gpu.is_possible and not self.default.uses_gpu

    def _stop(self) -> None:
        atexit.unregister(self._stop)
        if Session.current is self:
            Session.current = None
        if self._job is not running_job():
            return
        with contextlib.ExitStack() as closing:
            closing.callback(self._gpu.close)
            closing.callback(self._messages.close)
            for communicator in {self.default, *self._open}:
                closing.callback(communicator.close)
            # A rank still at work may need this one to start the GPU. One that fails waits for nobody.
            failing = sys.exception() or exit_hooks.uncaught() or self._job.runtime.reported
            if self._may_be_summoned() and not failing:
                self.default.meet("destroy_process_group()")


def _chosen_seconds(timeout: datetime.timedelta) -> float | None:
    """Returns None for PyTorch's default, which leaves the choice to pyshmem."""
    return None if timeout == dist.default_pg_timeout else timeout.total_seconds()
