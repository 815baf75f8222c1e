"""How jobs start and end, well or badly. Each case is a short program in a job of its own."""

import re
from pathlib import Path

import pytest

from tests.support import snippets
from tests.support.snippets import both_transports, lines

job, gpu = snippets.job, snippets.gpu


def test_importing_starts_nothing_and_one_pe_needs_no_mpi(job):
    program = """
        say([name for name in ("mpi4py.MPI", "cupy") if name in sys.modules] + [threading.active_count()])
        sys.modules["mpi4py"] = None
        assert "init()" in outcome(shmem.my_pe) and "init()" in outcome(shmem.quiet)
        shmem.init()
        a = shmem.zeros(2, int)
        shmem.put(a, [4, 5], 0)
        say(f"pe {shmem.my_pe()} of {shmem.n_pes()}: {a}")
    """
    assert lines(job(None, program)) == ["[1]", "pe 0 of 1: [4 5]"]


def test_a_misspelt_setting_is_named_once(job):
    result = job(2, "shmem.init()", PYSHMEM_TIMOUT=5, PYSHMEM_PKEY=1)
    assert result.returncode == 0 and result.stderr.splitlines() == [
        "pyshmem: 'PYSHMEM_PKEY' is not a setting, and is ignored; docs/reference.md lists them",
        "pyshmem: 'PYSHMEM_TIMOUT' is not a setting, and is ignored; the nearest is PYSHMEM_TIMEOUT",
    ]


@both_transports
def test_a_script_may_end_with_everything_alive(job, transport):
    before = set(Path("/dev/shm").iterdir())
    program = """
        from pyshmem.qp import QueuePair
        shmem.init()
        a = shmem.zeros(1000, device="auto")
        view, theirs, qp = a[::2], shmem.ptr(a, 0), QueuePair(0)
        qp.put_nbi(a[:1], 1.0, ring=False)
        shmem.put_nbi(view, numpy.ones(500), 1)
    """
    result = job(2, program, PYSHMEM_TRANSPORT=transport)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert not [path for path in set(Path("/dev/shm").iterdir()) - before if "pyshmem" in path.name]


def test_after_finalize_and_a_second_init(job):
    program = """
        from mpi4py import MPI
        descriptors = []
        for transport in ("direct", "loopback", "direct", "loopback"):
            assert not shmem.query_initialized()
            shmem.init(transport=transport)
            assert shmem.query_initialized()
            shmem.init()
            assert "already running" in outcome(shmem.init, timeout=5)
            if descriptors:
                assert "not symmetric" in outcome(shmem.put, a, 0, 0)
            a = shmem.zeros(1, int, device="auto")
            shmem.put(a, len(descriptors) + 1, 1 - shmem.my_pe())
            assert shmem.transport(0) == transport
            shmem.finalize()
            shmem.finalize()
            descriptors.append(len(os.listdir("/proc/self/fd")))
            assert a[0] == len(descriptors) and descriptors[-1] <= max(descriptors[:2])
        say(outcome(shmem.put, a, 0, 0))
        shmem.init(MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank))
        say(f"of {shmem.n_pes()}")
    """
    plain = "RuntimeError: pyshmem is not running: call pyshmem.init() first"
    assert lines(job(2, program)) == [plain, plain, "of 1", "of 1"]


def test_a_job_that_only_a_traceback_holds_ends_before_the_next(job):
    program = """
        import gc

        def fail():
            try:
                shmem.zeros(1 + shmem.my_pe(), int)
            except shmem.MismatchError as error:
                cycle = error

        gc.disable()
        threads = set()
        for _ in range(4):
            shmem.init(transport="loopback")
            shmem.barrier_all()
            threads.add(len(os.listdir("/proc/self/task")))
            fail()
            shmem.finalize()
        say(len(threads))
    """
    assert lines(job(2, program)) == ["1", "1"]


def test_init_says_what_is_wrong(job):
    program = """
        from mpi4py import MPI
        me = MPI.COMM_WORLD.rank
        for settings in [
            {"transport": "pigeon"}, {"transport": "mlx5"}, {"timeout": -1}, {"comm": 0},
            {"transport": ("direct", "loopback")[me]}, {"timeout": (1, "soon")[me]},
        ]:
            text = outcome(shmem.init, **settings)
            if me == 0:
                say(text)
    """
    result = job(2, program, PYSHMEM_NIC="absent")
    expected = [
        "ValueError: transport is 'pigeon'",
        "TransportError: the 'mlx5' transport cannot start: ",
        "ValueError: timeout is -1",
        "TypeError: comm must be",
        "MismatchError: PE 0 .* 'direct' and PE 1 .* 'loopback'",
        "RuntimeError: PE 1 could not start: ValueError: timeout is 'soon'",
    ]
    assert len(lines(result)) == len(expected)
    assert all(map(re.match, expected, result.stdout.splitlines())), result.stdout


def test_init_refuses_another_version(job):
    program = """
        from mpi4py import MPI
        from pyshmem._runtime import handshake
        if MPI.COMM_WORLD.rank:
            handshake.__version__ = "9.9"
        say(outcome(shmem.init))
    """
    first, second = lines(job(2, program))
    assert first == second and re.match(r"MismatchError: PE 0 runs pyshmem 0.* and PE 1 runs 9.9", first)


def test_the_wrong_launcher_is_named(job):
    result = job(None, "say(outcome(shmem.init))", SLURM_STEP_NUM_TASKS=4)
    assert "started 4 processes" in result.stdout and "job of 1" in result.stdout, result.stderr


def test_the_heap_costs_nothing_until_allocated(job):
    program = """
        def taken():
            return int(open("/proc/self/status").read().split("RssShmem:")[1].split()[0]) >> 10
        from mpi4py import MPI
        start = taken()
        shmem.init()
        before, a = taken() - start, shmem.ones(100 << 20, "u1")
        say((before <= 1, 100 <= taken() - start <= 103))
    """
    assert lines(job(2, program)) == ["(True, True)"] * 2


def test_a_heap_grows_by_the_exact_size_when_no_more_fits(job):
    program = """
        from pyshmem._memory.heap import GRANULE
        shmem.init(transport="loopback")
        shmem._system.host.available_memory = lambda: {"host a": 2 * GRANULE}
        memory = shmem._runtime.job.current_job().heaps["cpu"].memory
        before = memory.bytes
        assert before // 16 > GRANULE
        kept = []
        while memory.bytes == before:
            kept.append(shmem.zeros(GRANULE // 2, "u1"))
        shmem.put(kept[-1], 7, 1 - shmem.my_pe())
        shmem.barrier_all()
        say(((memory.bytes - before) / GRANULE, int(kept[-1].min())))
        say(outcome(shmem.zeros, 2 * GRANULE, "u1").split(":")[0])
    """
    assert lines(job(2, program)) == ["(1.0, 7)"] * 2 + ["MemoryError"] * 2


@both_transports
def test_disagreement_is_a_mismatch_on_every_pe(job, transport):
    program = """
        from mpi4py import MPI
        odd = MPI.COMM_WORLD.rank == 2
        for call in [
            lambda: shmem.zeros(4) if odd else shmem.barrier_all(),
            lambda: shmem.zeros(64 if odd else 4, "u1"),
            lambda: shmem.zeros(-1 if odd else 4),
        ]:
            shmem.init()
            say(outcome(call))
            assert outcome(shmem.barrier_all).startswith("MismatchError")
            shmem.finalize()
    """
    said = lines(job(3, program, PYSHMEM_TRANSPORT=transport))
    for count, text in [
        (3, r"MismatchError: PE \d called barrier_all\(\) while PE 2 called an allocation of 32 bytes"),
        (3, r"MismatchError: PE \d called an allocation of 4 bytes .* PE 2 called an allocation of 64 bytes"),
        (2, r"MismatchError: .* PE 2 called zeros\(\) with a bad argument"),
        (1, r"ValueError: .*negative"),
    ]:
        assert sum(bool(re.match(text, line)) for line in said) == count, said


@both_transports
def test_a_slow_pe_is_no_alarm_and_a_missing_one_is_named(job, transport):
    program = """
        from mpi4py import MPI
        shmem.init(timeout=1.5)
        time.sleep(0.5 * (shmem.my_pe() == 1))
        shmem.barrier_all()
        if shmem.my_pe() != 1:
            say(outcome(shmem.barrier_all))
        MPI.COMM_WORLD.Barrier()
        outcome(shmem.finalize)
    """
    said = lines(job(3, program, PYSHMEM_TRANSPORT=transport))
    timeout = r"TimeoutError: barrier_all on PE [02] timed out after 1.5 s waiting for PE 1"
    timeout += r"; PE 1 last called barrier_all, \d\.\d s ago"
    assert len(said) == 2 and all(re.fullmatch(timeout, line) for line in said), said


def test_a_wait_answers_ctrl_c_and_times_out(job):
    program = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        shmem.init(timeout=2)
        word = shmem.zeros(1, int, device="auto")
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        say(outcome(shmem.wait_until, word, "==", 1))
        shmem.barrier_all()
        say(outcome(shmem.wait_until, word, "==", 1))
    """
    interrupted, timed_out = lines(job(None, program))
    assert interrupted.startswith("KeyboardInterrupt")
    assert timed_out.startswith("TimeoutError: wait_until on PE 0 timed out after 2 s")


@pytest.mark.parametrize(
    ("ending", "named"),
    [
        ("1 / 0", "PE 1 ended with ZeroDivisionError"),
        ("sys.exit(0)", "PE 1 left the job while PE 0 called barrier_all"),
        ("shmem.global_exit(7)", ""),
        ("shmem._runtime.job.Job.quiet_all = lambda job: 1 / 0; sys.exit(0)", "PE 1 failed in finalize"),
    ],
)
def test_a_pe_that_ends_early_ends_the_job(job, ending, named):
    result = job(2, f"shmem.init(timeout=0)\nif shmem.my_pe(): {ending}\nshmem.barrier_all()\nsay('passed')")
    assert result.returncode != 0 and not result.stdout and named in result.stderr, result.stderr


def test_a_daemon_thread_may_be_waiting_at_exit(job):
    program = """
        shmem.init()
        word = shmem.zeros(1, int)
        threading.Thread(target=outcome, args=(shmem.wait_until, word, "==", 1), daemon=True).start()
        time.sleep(0.3)
    """
    result = job(None, program, PYTHONMALLOC="debug")
    assert (result.returncode, result.stderr) == (0, "")


def test_one_pes_trouble_in_an_allocation(job):
    """Lack of memory is shared, and the job goes on. Dropping out part way fails the job."""
    program = """
        class Greedy:
            def __array__(self, dtype=None, copy=None):
                raise MemoryError
        shmem.init()
        say(outcome(shmem.array, Greedy() if shmem.my_pe() else [1]).split(":")[0])
        shmem.barrier_all()
        if shmem.my_pe():
            shmem._api.arrays._view = lambda *arguments: 1 / 0
        say(outcome(shmem.zeros, 3).split(":")[0])
        outcome(shmem.finalize)
    """
    assert lines(job(2, program)) == ["MemoryError"] * 2 + ["PeerError", "ZeroDivisionError"]


KERNELS = '''
        import cupy
        module = cupy.RawModule(options=shmem.kernel_options(), code="""
        #include <pyshmem/device.cuh>
        using namespace pyshmem;
        extern "C" __global__ void act(Ctx ctx, long* a, long* other, long how, long* out) {
          if (how == 0) ctx.wait_until<Block>(a, Cmp::Eq, 99);
          if (how == 1) ctx.p(a, 1, 5);
          if (how == 2) ctx.put<Block>(a, other, 1, 0);
          if (how == 3) ctx.atomic_add(a + (1l << 30), 1, 0), ctx.quiet();
          out[0] = ctx.ok(), out[1] = ctx.atomic_fetch(a, 0), out[2] = ctx.wait_until(a, Cmp::Ge, 0);
        }""")
        def act(how):
            a, out = shmem.full(1, 7, int, device="cuda"), cupy.ones(3, int)
            module.get_function("act")((1,), (64,), (shmem.device_ctx(), a, out, how, out))
            say(outcome(shmem.quiet))
            assert not out.get().any() and a.get()[0] == 7, out
            shmem.finalize()
'''


def test_a_kernels_trouble_is_raised_by_the_next_blocking_call(job, gpu):
    program = """
        for transport in ("direct", "loopback"):
            for how in range(3 + (transport == "loopback")):
                shmem.init(transport=transport, timeout=0.5)
                act(how)
    """
    result = job(None, KERNELS + program)
    expected = [
        "TimeoutError: a kernel on PE 0 timed out .* wait_until",
        "KernelError: .* named PE 5, but the job has 1",
        "KernelError: .* not within the symmetric GPU heap",
    ] * 2 + ["TransportError: .* fetch_add to PE 0 failed: remote access error"]
    assert len(lines(result)) == len(expected)
    assert all(map(re.match, expected, result.stdout.splitlines())), result.stdout


@both_transports
@pytest.mark.parametrize("flags", [[], ["--no-mps"]], ids=["mps", "time-sliced"])
def test_a_stream_barrier_times_out_and_releases_its_stream(job, gpu, transport, flags):
    program = """
        import cupy
        from mpi4py import MPI
        shmem.init()
        shmem.device_ctx()
        shmem.finalize()
        shmem.init(timeout=2)
        shmem.device_ctx()
        if shmem.my_pe() == 0:
            for _ in range(3):
                shmem.barrier_all(stream=cupy.cuda.get_current_stream())
            cupy.cuda.Device().synchronize()
            say(outcome(shmem.quiet))
        MPI.COMM_WORLD.Barrier()
        outcome(shmem.finalize)
    """
    (said,) = lines(job(2, program, *flags, PYSHMEM_TRANSPORT=transport))
    assert said.startswith("TimeoutError") and "barrier_all" in said and "PE 1" in said
