"""Memory that no PE uses any more goes back to the system, on each transport and device."""

import pytest

from tests.network.fake_device.build import nic
from tests.support import snippets, with_whole
from tests.support.snippets import lines

job, gpu, device = snippets.job, snippets.gpu, snippets.device

PRELUDE = """
    MIB, device = 1 << 20, os.environ["DEVICE"]
    shmem.init(timeout=60)
    me, other = shmem.my_pe(), 1 - shmem.my_pe()
    flag = shmem.zeros(1, "int64", device=device)

    def mapped():
        '''MiB of the heaps that this PE keeps alive by mapping them, its neighbour's included.'''
        if device == "cuda":
            import cupy
            free, total = cupy.cuda.runtime.memGetInfo()
            return (total - free) // MIB
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "memfd:pyshmem" in line]
        return sum(int(end, 16) - int(start, 16) for start, end in spans) // MIB

    def held():
        shmem.sync_all()  # The GPU's figure counts both PEs.
        return mapped() - start

    def used(a):
        '''Moves bytes both ways at its two ends, which needs the keys of its chunk.'''
        for end in (a[:5000], a[-5000:]):
            shmem.put(end, me + 1, other)
            shmem.barrier_all()
            back = numpy.zeros(5000, "u1")
            shmem.get(back, end, other)
            assert (back == me + 1).all() and (end == other + 1).all()
        return a

    start = 0
    used(shmem.zeros(10_000, "u1", device=device))
    start = held()
    SLACK = 2 * 16 + (32 if device == "cuda" else 0)
"""
# The transport, and the MiB of the largest array.
QUICK = [(transport, 60) for transport in ("direct", "fabric", "mlx5")]
LARGER = [(transport, 200) for transport in ("direct", "fabric", "mlx5", "loopback", "verbs")]


def run(job, program, transport, device, *switches):
    env = nic(*switches) if transport in ("verbs", "mlx5") else {}
    return lines(job(2, PRELUDE + program, "--transport", transport, DEVICE=device, **env))


@pytest.mark.parametrize(("transport", "most"), with_whole(QUICK, LARGER))
def test_an_array_that_is_replaced_by_ever_larger_ones(job, transport, most, device):
    program = f"""
    small = []
    for size in range(10, {most} + 1, 10):
        a = used(shmem.empty(size * MIB + 8, "u1", device=device))
        small.append(shmem.full(3, size, device=device))
        assert held() <= 2 * (size + 2) + SLACK, (size, held())
    shmem.free(a)
    del a
    shmem.barrier_all()
    assert held() <= SLACK, held()
    used(shmem.empty(30 * MIB, "u1", device=device))  # where the others were
    say([int(s[2]) for s in small] == list(range(10, {most} + 1, 10)))
    """
    # The NIC refuses more, so registrations must have been withdrawn too. mlx5 registers all teams' memory.
    memlock = (2 * most + (440 if transport == "mlx5" else 50)) << 20
    assert run(job, program, transport, device, f"memlock={memlock}") == ["True"] * 2


def test_memory_stays_while_any_pe_has_a_view(job, device):
    program = """
    for freed in (False, True):
        a = shmem.full((40 + 2 * freed) * MIB, me + 1, "u1", device=device)
        view, theirs = (a[-9:], shmem.ptr(a, 1)[-9:]) if me == 0 else (None, None)
        if freed:
            shmem.free(a)
        del a
        shmem.barrier_all()
        shmem.zeros(1, device=device)
        if me == 0:
            say((freed, int(view.sum()), int(theirs.sum()), outcome(shmem.get, view, view, 1)[:10]))
        del view, theirs
        deadline = time.monotonic() + 30
        late = numpy.ones(1, "int64")
        while late[0]:
            shmem.barrier_all()
            late[0] = held() > SLACK
            shmem.max_reduce(late, late)
            assert time.monotonic() < deadline
    """
    assert run(job, program, "direct", device) == [
        "(False, 9, 18, 'no error')",
        "(True, 9, 18, 'ValueError')",
    ]


def test_a_freed_array_goes_with_its_last_view_and_needs_no_further_call(job):
    program = """
    a = used(shmem.empty(40 * MIB, "u1"))
    shmem.free(a)
    before = mapped() - start
    del a
    say((before, mapped() - start))
    a = shmem.ones(50 * MIB, "u1")
    shmem.free(a)
    shmem.finalize()
    assert a[-1] == 1
    del a
    """
    assert run(job, program, "fabric", "cpu") == ["(80, 0)"] * 2


@pytest.mark.parametrize("transport", ["direct", "loopback"])
def test_a_context_and_a_graph_outlive_the_release_of_other_arrays(job, gpu, transport):
    program = """
    import cupy
    from tests.spmd import helpers
    ctx, stream = shmem.device_ctx(), cupy.cuda.Stream(non_blocking=True)
    released = shmem.empty(100 * MIB, "u1", device=device)
    source, target = (shmem.full(5 * MIB, value, "u1", device=device) for value in (me + 1, 0))
    with stream:
        stream.begin_capture()
        shmem.put(target, source, other)
        graph = stream.end_capture()
    del released
    shmem.barrier_all()
    fresh = shmem.zeros(30 * MIB, "u1", device=device)
    graph.launch(stream)
    stream.synchronize()
    helpers.launch("calls.cu", "bulk", 1, 512, ctx, fresh[-source.size :], source, source.size, 2, 1)
    shmem.barrier_all()
    say(bool((target == other + 1).all() and (fresh[-source.size :] == other + 1).all()))
    """
    assert run(job, program, transport, "cuda") == ["True"] * 2
