"""A PE's GPU. Nothing touches it before the job's first use of it, which is collective."""

import functools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy

from pyshmem import _core
from pyshmem._base import jit
from pyshmem._base.entry import entry
from pyshmem._cuda import placement, routes
from pyshmem._cuda.reservation import Reservation, mps_folder
from pyshmem._memory.allocator import round_up
from pyshmem._memory.chunks import AllocationFailure, ChunkMapper
from pyshmem._memory.heap import GRANULE, TEAMS_BYTES, SymmetricHeap
from pyshmem._runtime.job import Job, JobLocal, agree, current_job, failing_job_on_error
from pyshmem._system.gpus import driver_version

# In which Triton's kernels list the elements of calls that are not plain loads and stores.
BATCH_AREA_BYTES = 18 << 20

_FIRST_USE = "for the GPU for the first time"
_KERNELS: dict[str, tuple[str, ...]] = {
    "shmem/collectives/streamed.cu": ("collective_streamed", "collective_staged"),
    "shmem/collectives/tagged.cu": ("collective_tagged_2", "collective_tagged_4", "collective_tagged_8"),
    "shmem/collectives/uneven.cu": ("collective_uneven", "write_words"),
    "shmem/collectives/compare.cu": ("compare", "spoil"),
    "shmem/indexed.cu": (
        "indexed_check",
        "indexed_claim",
        "indexed_copy",
        "indexed_update",
        "indexed_combine",
    ),
    "shmem/indexed_posts.cu": ("indexed_post_copies", "indexed_post_updates"),
    "shmem/transfer.cu": ("transfer_contiguous", "transfer_strided", "transfer_queued"),
    "shmem/words.cu": ("word_atomic", "word_signal", "word_wait"),
    "shmem/sync.cu": ("sync_quiet", "sync_queue", "sync_settle", "sync_barrier", "sync_arrive"),
}
_SELF_TEST = {"shmem/self_test.cu": ("self_test",)}
_HIERARCHY: dict[str, tuple[str, ...]] = {"shmem/collectives/hierarchical.cu": ("collective_hierarchical",)}


@dataclass(frozen=True)
class Gpu:
    ordinal: int
    sm_share: int  # the SMs that this PE's kernels may hold without starving its peers'
    waiting_sms: int  # those of them that may wait for a peer without limit, since other jobs need some too
    direct: bool  # Loads and stores reach every PE's.
    shared: bool  # All PEs are on this one.
    time_sliced: bool  # some PEs share a GPU without MPS, so only one of them runs at a time
    batch_area: int  # its address, which is symmetric


@dataclass
class _State:
    obstacles: list[str] | None = None
    gpu: Gpu | None = None
    reservation: Reservation | None = None


_state = JobLocal(lambda _: _State())


@functools.cache
def why_no_gpu() -> str | None:
    """Why this process cannot use a GPU, if it cannot."""
    if driver_version() is None:
        return "there is no NVIDIA driver"
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except ImportError:
        return "CuPy is not installed (the extras cuda12 and cuda13 bring it)"
    except Exception as error:
        return f"CUDA finds no GPU ({error})"
    return None


def why_no_gpu_on_any_pe() -> list[str]:
    """Returns why each PE that cannot use a GPU cannot. The first call is collective."""
    state = _state.get()
    if state.obstacles is None:
        mine = why_no_gpu()
        agree(_FIRST_USE)
        state.obstacles = [f"on PE {pe}, {why}" for pe, why in enumerate(current_job().gather(mine)) if why]
    return state.obstacles


def gpu_decided() -> bool:
    """Whether the job has started its GPUs or found that it cannot, so that asking waits for nobody."""
    state = _state.get()
    return bool(state.gpu or state.obstacles)


def gpu_if_started(job: Job) -> Gpu | None:
    state = _state.peek(job)
    return state.gpu if state else None


def current_gpu() -> Gpu:
    state = _state.get()
    if state.gpu is None:
        if found := why_no_gpu_on_any_pe():
            raise RuntimeError(f"the job cannot use the GPU: {found[0]}")
        with failing_job_on_error("GPU start-up"):
            state.gpu = _start(current_job())
    return state.gpu


@entry
def device_ctx() -> numpy.void:
    """The `pyshmem::Ctx` argument for a kernel. It stays valid until finalize, however the heap grows.

    Collective if the job has not used the GPU yet.
    """
    current_gpu()
    return ctx_argument()


def ctx_argument() -> numpy.void:
    """As `device_ctx`, for the library's own launches, once the GPU has been started."""
    return by_value(current_job().runtime.device_handle())


@functools.lru_cache(maxsize=64)
def by_value(data: bytes) -> numpy.void:
    """A struct's bytes in the form that CuPy passes to a kernel by value."""
    struct: numpy.void = numpy.frombuffer(data, [("words", "u8", len(data) // 8)]).copy()[0]
    return struct


def _start(job: Job) -> Gpu:
    import cupy

    ordinal = placement.choose(cupy, job)
    device = _core.Device(ordinal)
    kernels = load_kernels(ordinal, _KERNELS | (_SELF_TEST if job.network == "mlx5" else {}))
    mine = placement.describe(cupy, job, ordinal, device)

    agree(_FIRST_USE)
    placements = [placement.Placement(*theirs) for theirs in job.gather(mine)]
    placement.refuse_needless_sharing(job.topology.hosts, placements)
    sharers = placement.count_sharers(job.topology.machines, placements)
    # These two prevent deadlock, so they hold even where a test takes one GPU for several.
    sm_share = max(1, min(gpu.sms // count for gpu, count in zip(placements, sharers, strict=True)))
    time_sliced = any(count > 1 and not gpu.under_mps for gpu, count in zip(placements, sharers, strict=True))
    waiting_sms = min(sm_share, _reserve(job, placements, sharers))
    shared = sharers[0] == job.n and not any(gpu.separate for gpu in placements)
    route, mapped, cliques = routes.plan(job, device, placements)
    if 1 < len(set(cliques)) < job.n:
        kernels |= load_kernels(ordinal, _HIERARCHY)
    reserved = _core.gpu_reserved_bytes(route == _core.GpuRoute.DIRECT)
    # With addresses to spare, the gaps that released chunks leave do not keep a large array out.
    stride = round_up(2 * max(gpu.memory_bytes for gpu in placements), GRANULE)
    memory = _core.Heap(job.me, job.n, mapped, stride, device)
    mapper = ChunkMapper(memory, device, job.mesh, job.gather)
    batch_offset = round_up(reserved + TEAMS_BYTES, GRANULE)
    mapper.add(job.runtime, batch_offset + BATCH_AREA_BYTES)
    memory.add_array(batch_offset, BATCH_AREA_BYTES)

    stream_getter = functools.partial(cupy.cuda.get_current_stream, ordinal)
    job.runtime.start_gpu(
        device, memory, route, shared, time_sliced, sm_share, waiting_sms, cliques, kernels, stream_getter
    )
    job.heaps["cuda"] = SymmetricHeap(mapper, job.runtime, reserved)
    if job.settings.check:
        job.runtime.track_arrays()
    agree(_FIRST_USE)  # Every PE has cleared its flags.
    direct = route == _core.GpuRoute.DIRECT
    return Gpu(ordinal, sm_share, waiting_sms, direct, shared, time_sliced, memory.base + batch_offset)


def _reserve(job: Job, placements: list[placement.Placement], sharers: list[int]) -> int:
    """Returns the SMs that every PE may hold beside other jobs. A GPU's first PE reserves for all on it."""
    gpus = list(zip(job.topology.machines, (each.uuid for each in placements), strict=True))
    mine, reservation = placements[job.me], None
    if mine.under_mps and job.n > 1 and gpus.index(gpus[job.me]) == job.me:
        reservation = Reservation(mps_folder(), mine.uuid, mine.sms, sharers[job.me])
    counts: list[int] = job.gather(reservation.sms_per_pe if reservation else mine.sms)
    if not all(counts):
        del reservation  # The error's traceback would keep it.
        raise AllocationFailure(
            RuntimeError(
                f"the GPU of PE {counts.index(0)} has no SMs left for this job's collectives: too many other "
                "jobs share its MPS. Wait for one to end, or give this job an MPS of its own."
            )
        )
    _state.get(job).reservation = reservation
    return min(counts)


def load_kernels(ordinal: int, files: Mapping[str, tuple[str, ...]]) -> dict[str, int]:
    """Loads all kernels now, since a later module load could wait for a kernel that waits for its caller."""
    import cupy

    def load(file: str) -> dict[str, int]:
        cupy.cuda.runtime.setDevice(ordinal)
        return {name: jit.load(file, name).kernel.ptr for name in files[file]}

    with ThreadPoolExecutor(len(files)) as pool:  # The first time, each takes seconds to compile.
        return {name: kernel for loaded in pool.map(load, files) for name, kernel in loaded.items()}
