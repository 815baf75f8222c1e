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
from pyshmem.torch._communicator import Communicator, Shared


class Session:
    """It lasts until the default process group is destroyed, which is the one end that all ranks share."""

    current: "Session | None" = None

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: datetime.timedelta | None) -> None:
        """Starts pyshmem, or joins the job that is running. Collective."""
        self._owns_job = running_job() is None
        if self._owns_job:
            seconds = None if timeout is None else timeout.total_seconds()
            shmem.init(store=store, rank=rank, n_pes=size, timeout=seconds)
        self._job = job = current_job()
        if (job.me, job.n) != (rank, size):
            raise ValueError(
                f"this process is rank {rank} of {size}, but pyshmem has it as PE {job.me} of {job.n}"
            )
        self.check_timeout(timeout)
        self._shared = Shared(job)
        self._gpu = self._shared.gpu
        self.default = Communicator(self._shared, list(range(size)), default=True)
        self._open = {self.default}
        self._ending = False  # This rank has failed the job, which then ends at exit.
        self._is_guest = dist.is_initialized()  # The default process group is another backend's.
        if self._is_guest:
            # Destroying it calls `shutdown` or `abort` on all keys of this dictionary, the least name last.
            dist.distributed_c10d._world.pg_names[self] = ""
        atexit.register(self._exit)  # This runs ahead of pyshmem's own handler, which was registered before.
        Session.current = self

    @classmethod
    def running(cls) -> "Session | None":
        """Returns None after `pyshmem.finalize`, and in a forked child."""
        return cls.current if cls.current and cls.current._job is running_job() else None

    def check_timeout(self, timeout: datetime.timedelta | None) -> None:
        if timeout is not None and (asked := timeout.total_seconds()) != (own := self._job.settings.timeout):
            warnings.warn(
                f"pyshmem has one timeout for the whole job, so this group's is {own:g} s, not {asked:g} s. "
                "Give the timeout to the call that starts pyshmem, which is usually init_process_group.",
                stacklevel=2,
            )

    def open(self, pes: list[int]) -> Communicator:
        """Collective over `pes`."""
        communicator = Communicator(self._shared, pes, default=False)
        self._open.add(communicator)
        return communicator

    def close(self, communicator: Communicator) -> None:
        """It waits for the group's pending calls. Only closing the default process group is collective."""
        if communicator is self.default and not self._is_guest:
            return self.shutdown()
        if communicator in self._open:
            self._open.remove(communicator)
            self._end_job_if_failing()
            communicator.close()
            if communicator is not self.default:
                communicator.retire()

    def shutdown(self) -> None:
        """Ends the session. Collective."""
        if Session.current is not self:
            return
        self._end_job_if_failing()
        try:
            self._stop()
        finally:
            if self._owns_job and self._job is running_job() and not self._ending:
                shmem.finalize()

    def abort(self) -> None:
        """Ends the session without waiting for any other rank."""
        self.fail()
        self.shutdown()

    def fail(self) -> None:
        if self._job is running_job():
            self._job.runtime.fail(f"PE {self._job.me} aborted a process group")
            with contextlib.suppress(shmem.Error):
                self._job.runtime.check()  # finalize would raise a failure that the program had not seen.

    def _end_job_if_failing(self) -> None:
        """In the `finally` of a program that is failing, pending calls might never be complete."""
        if (error := sys.exception()) and self is Session.running() and frames.ends_program(error):
            self._ending = self._ending or abort.end_if_unwinding(self._job, error)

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

    def _exit(self) -> None:
        """While this rank waits for its pending calls, no other may wait for one that it will never make."""
        if self._job is running_job():
            self._job.runtime.exiting()
            if exit_hooks.exit_status_unknown():
                self._shared.messages.close(failing=self._is_failing())
        self._stop()

    def _stop(self) -> None:
        atexit.unregister(self._exit)
        if Session.current is self:
            Session.current = None
        if self._job is not running_job():
            return
        communicators, self._open = {self.default, *self._open}, set()
        with contextlib.ExitStack() as closing:  # Its steps run from the last to the first.
            closing.callback(self._shared.threads.close)
            closing.callback(self._gpu.close)
            for communicator in communicators:
                closing.callback(communicator.retire)
            closing.callback(self._stay_for_gpu_start)
            closing.callback(lambda: self._shared.messages.close(failing=self._is_failing()))
            for communicator in communicators:
                closing.callback(communicator.close)

    def _stay_for_gpu_start(self) -> None:
        """A rank still at work may need this one to start the GPU. One that fails waits for nobody."""
        if self._may_be_summoned() and not self._is_failing():
            self.default.meet("destroy_process_group()")

    def _is_failing(self) -> bool:
        runtime = self._job.runtime
        return bool(sys.exception() or exit_hooks.uncaught() or runtime.reported or runtime.ending)
