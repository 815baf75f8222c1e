"""Sums of PyTorch's tensors on the GPU, beside PyTorch's symmetric memory."""

import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import numpy as np

import pyshmem as shmem

from ..harness import timing
from ..harness.cases import Case, Context, TableSpec, size_label
from ..harness.peers import UnavailableError, import_modules
from ..harness.timing import Sampler
from ..harness.world import ORIGIN, WORLD, check

SIZES = (4 << 20, 256 << 20)
SPEEDUPS = {"private": (1.5, 2), "symmetric": (1, 1.2)}
PERIOD = 5  # The terms are small enough for bfloat16 to add them exactly.


def sums(ctx: Context) -> Iterator[TableSpec]:
    try:
        torch = ctx.shared(_pytorch)
    except UnavailableError as error:
        if ORIGIN:
            print(f"Sums of tensors need PyTorch, but {error}.", file=sys.stderr)
        return

    def case(kind: str, size: int, speedup: float) -> Case:
        iters = ctx.iters(max(10, (400 << 20) // size))
        words = (
            shmem.zeros(size // 2, "int16", device="cuda")
            if kind == "symmetric"
            else cupy.zeros(size // 2, "int16")
        )
        tensor = torch.as_tensor(words).view(torch.bfloat16)
        tensor = tensor if kind == "symmetric" else tensor.clone()

        def peer() -> Sampler:
            two_shot = ctx.shared(TwoShot, torch)
            shared = two_shot.empty(tensor)
            if kind == "symmetric":
                return partial(_time_sums, torch, shared, partial(two_shot.sum, shared), iters)
            return partial(_time_sums, torch, tensor, partial(two_shot.sum_through, shared, tensor), iters)

        ours = partial(_time_sums, torch, tensor, partial(shmem.sum_reduce, tensor, tensor), iters)
        return Case(ours, {"two-shot": peer}, ctx.on_direct(speedup))

    cases = {
        f"{size_label(size)}, {kind}": partial(case, kind, size, speedup)
        for kind, speedups in SPEEDUPS.items()
        for size, speedup in zip(SIZES, speedups, strict=True)
    }
    note = "The peer is PyTorch's symmetric memory. A private tensor is copied into that, and out again."
    yield TableSpec(f"Sum of a bfloat16 tensor in place, {WORLD.size} PEs", "us", cases, peer_notes=[note])


def _pytorch() -> Any:
    import_modules("torch")
    torch = sys.modules["torch"]
    if not torch.cuda.is_available():
        raise UnavailableError(f"its build, {torch.__version__}, cannot use this GPU")
    torch.cuda.set_device(cupy.cuda.runtime.getDevice())
    return torch


_salts = itertools.count()


def _time_sums(torch: Any, tensor: Any, call: Callable[[], object], iters: int) -> float:
    """Sums in place soon overflow, so one more call is the one that is checked."""
    seconds = timing.slowest(timing.loop(iters, call, then=torch.cuda.synchronize))
    terms = (torch.arange(PERIOD, device="cuda") + next(_salts) % PERIOD) % PERIOD
    rows = tensor[: tensor.numel() // PERIOD * PERIOD].view(-1, PERIOD)
    rows[:] = terms * (WORLD.rank % 2 + 1)
    call()
    total = terms * int(np.sum(np.arange(WORLD.size) % 2 + 1))
    check(bool((rows == total.to(tensor.dtype)).all()), f"a sum of {tensor.nbytes} bytes")
    return seconds / iters * 1e6


class TwoShot:
    """PyTorch's two-shot all-reduce. Its process group serves only to exchange the memory's handles."""

    def __init__(self, torch: Any) -> None:
        import_modules("torch.distributed._symmetric_memory")
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        self._torch, self._folder = torch, tempfile.TemporaryDirectory() if ORIGIN else None
        path = WORLD.bcast(self._folder and os.path.join(self._folder.name, "store"))
        torch.distributed.init_process_group("gloo", f"file://{path}", rank=WORLD.rank, world_size=WORLD.size)
        self._group = torch.distributed.group.WORLD.group_name

    def empty(self, like: Any) -> Any:
        memory = self._torch.distributed._symmetric_memory
        tensor = memory.empty(like.numel(), dtype=like.dtype, device=like.device).zero_()
        memory.rendezvous(tensor, self._group)
        return tensor

    def sum(self, shared: Any) -> None:
        self._torch.ops.symm_mem.two_shot_all_reduce_(shared, "sum", self._group)

    def sum_through(self, shared: Any, tensor: Any) -> None:
        shared.copy_(tensor)
        self.sum(shared)
        tensor.copy_(shared)

    def close(self) -> None:
        self._torch.distributed.destroy_process_group()
        WORLD.Barrier()
        if self._folder:
            self._folder.cleanup()
