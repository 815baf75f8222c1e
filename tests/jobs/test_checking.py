"""PYSHMEM_CHECK=1: runs tests/jobs/checking in real jobs, and tests what happens at the ends of a job."""

import re
import textwrap

import pytest

from pyshmem import ops
from pyshmem._check import records, replay, rules
from tests.jobs.checking.kernels import SOURCE
from tests.native.build import build
from tests.support import ROOT, has_gpu, run, run_job, whole
from tests.support.nvrtc import compile_source
from tests.support.suites import PYTEST, run_suite, spmd_files, suite_files
from tests.support.tally import check_passed

HOST = ["buffers", "races"]
POSTING = ["rma", "atomics_nbi", "contexts", "indexed", "locks", "ordering", "queue_pair", "strided", "waits"]
on_each_route = pytest.mark.parametrize(
    ("transport", "env"),
    [
        pytest.param("direct", {}, id="direct"),
        pytest.param("loopback", {"PYSHMEM_TEST_FAULT_SEED": 1}, id="loopback"),
        pytest.param("auto", {"PYSHMEM_TEST_HOST_PES": 2}, id="two-hosts"),
    ],
)


def run_checks(names, transport, device, *options, **env):
    files = [*options, *suite_files("checking", names)]
    run_suite(3, transport, device, files=files, limit=400, PYSHMEM_CHECK=1, **env)


@on_each_route
def test_cpu(transport, env):
    more = ["numpy"] if transport == "direct" else []  # What NumPy does is the same on any transport.
    run_checks([*HOST, "model", "mistakes", *more], transport, "cpu", PYSHMEM_TEST_WHOLE="", **env)


@whole
@on_each_route
def test_many_random_programs(transport, env):
    run_checks(["model"], transport, "cpu", **env)


@whole
def test_with_scipy():
    pytest.importorskip("scipy")
    run_checks(["numpy"], "direct", "cpu", "-k", "scipy")


@whole
def test_with_pytorch():
    pytest.importorskip("torch")
    run_checks(["numpy"], "direct", "cpu", "-k", "pytorch")


@pytest.mark.skipif("not has_gpu()", reason="no GPU")
@pytest.mark.parametrize("transport", ["direct", "loopback"])
def test_gpu(transport):
    run_checks([*HOST, "gpu"], transport, "cuda")


@whole
def test_every_checked_call_compiles():
    assert "one_call" in compile_source(SOURCE, "-DPYSHMEM_CHECK")


@pytest.fixture
def job(tmp_path):
    def start(program, *arguments, **env):
        script = tmp_path / "program.py"
        script.write_text("import pyshmem as shmem; shmem.init()" + textwrap.dedent(program))
        return run_job(2, script, *arguments, PYSHMEM_CHECK=1, PYTHONPATH=ROOT, **env)

    return start


@pytest.mark.parametrize("transport", [pytest.param("direct", marks=whole), "loopback"])
def test_the_examples_raise_no_alarm(job, transport):
    examples = [path for path in ROOT.glob("examples/[0-9]*.py") if "kernel" not in path.name or has_gpu()]
    program = """
        import runpy, sys
        for path in sys.argv[1:]:
            runpy.run_path(path)
            shmem.finalize()
    """
    result = job(program, *examples, PYSHMEM_TRANSPORT=transport)
    assert result.returncode == 0 and "PYSHMEM_CHECK" not in result.stderr, result.stderr
    assert result.stdout.count("2 PEs:") == len(examples) > 0


@whole
@pytest.mark.parametrize("transport", ["direct", "loopback"])
@pytest.mark.parametrize("what", ["spmd", "compat", "vulkan"])
def test_the_suites_raise_no_alarm(what, transport):
    spmd = ["tests/spmd"] if transport == "direct" else spmd_files(POSTING)
    arguments = {
        "spmd": [*PYTEST, *spmd],
        "compat": [
            *PYTEST,
            "--confcutdir=tests/jobs/compat",
            *sorted(ROOT.glob("tests/jobs/compat/test_*.py")),
        ],
        "vulkan": ["examples/vulkan/frames.py"],
    }[what]
    result = run_job(3, "--transport", transport, *arguments, limit=480, PYSHMEM_CHECK=1, PYTHONPATH=ROOT)
    assert result.returncode == 0, result.stderr + result.stdout
    if what != "vulkan":
        check_passed(result.stdout, pes=3)


def test_every_operation_has_a_rule():
    members = [*vars(ops).values(), *vars(ops.ShardedArray).values()]
    observed = {member.__qualname__ for member in members if hasattr(member, "__wrapped__")}
    assert "conv" in observed and all(rules.rule_for(name)[0] for name in observed)


@pytest.mark.parametrize(("flag_array", "races"), [(2, 0), (3, 1)])
def test_a_pe_that_runs_ahead_of_its_collective_is_no_alarm(flag_array, races):
    """As on a stream: PE 0 signals before PE 1 has joined. If that is on another flag, the race is real."""
    word = [0, 8, 8, []]

    def write(stamp, array, ends):
        return [stamp, records.ISSUE, str(stamp), 0, 1, [[records.WRITE, ends, 1, array, word, None]]]

    meet = [records.SYNC, [0, 1]]
    ahead = [[1, *meet], write(2, 1, records.ON_RETURN), write(3, flag_array, records.ON_DELIVERY)]
    behind = [[4, records.OBSERVE, 1, 2, word, None], write(5, 1, records.ON_QUIET), [6, *meet]]
    assert len(replay.find_races([ahead, behind])) == races


def test_ordered_accesses_are_compared_once_and_kept_for_a_third_pe(monkeypatch):
    """PE 0 fills an array element by element, and PE 1 reads it whole each time."""
    steps, meet, precedes, compared = 300, [records.SYNC, [0, 1]], replay.Issued.precedes, []
    monkeypatch.setattr(replay.Issued, "precedes", lambda *given: compared.append(1) or precedes(*given))

    def access(stamp, site, mode, low, size):
        region = [low, low + size, size, []]
        return [stamp, records.ISSUE, site, 0, 1, [[mode, records.ON_RETURN, 1, 1, region, None]]]

    writer, reader = [], []
    for at in range(0, 8 * steps, 8):
        writer += [access(at, "put", records.WRITE, at, 8), [at + 1, *meet], [at + 3, *meet]]
        reader += [[at + 1, *meet], access(at + 2, "get", records.READ, 0, 8 * steps), [at + 3, *meet]]
    assert not replay.find_races([writer, reader]) and len(compared) < 5 * steps
    (race,) = replay.find_races([writer, reader, [access(8 * steps, "late", records.READ, 0, 8)]])
    assert (race.first.site, race.second.site) == ("put", "late")


def test_the_table_of_arrays_and_the_words_for_a_misuse(tmp_path):
    """The kernels' search, on the host."""
    program = build(tmp_path / "live_arrays", ["tests/jobs/checking/live_arrays.cpp"])
    who = "Ctx::put in a kernel on PE 0, block (1, 2, 3), thread (4, 5, 6), for PE 1: its target,"
    gone = "is in no live symmetric array: it was freed"
    assert run([program]).stdout.splitlines() == [
        f"{who} 1 x 8 bytes at 0xff8, {gone}",
        "within",
        f"{who} 33 x 8 bytes at 0x1000, overruns the symmetric array of 256 bytes at 0x1000",
        "within",
        f"{who} 1 x 8 bytes at 0x1140, {gone}, or lies past the end of the array of 64 bytes at 0x1100",
        "within",
    ]


def test_findings_are_raised_at_exit(job):
    program = """
        import numpy
        a, source = shmem.zeros(4), numpy.ones(4)
        shmem.put_nbi(a, source, 0)
        source[0] = 2
    """
    result = job(program)
    assert result.returncode != 0
    for words in ("RaceError: on PE ., a source was changed", r"PE 1 writes .* put_nbi at \S+program.py:4"):
        assert re.search(words, result.stderr), result.stderr


def test_a_full_log_says_so_and_keeps_what_it_has(job):
    program = """
        import sys
        from pyshmem._check import log
        log._JOB_RECORDS = 0
        shmem.finalize(), shmem.init()
        a, b, flag = shmem.zeros(1), shmem.zeros(1), shmem.new_signal()
        shmem.put(a, 1, 0)
        shmem.sync_all()
        if shmem.my_pe() == 0:
            shmem.put(b, 1, 0)
            shmem.quiet()
            for _ in range(2000):
                shmem.put(b[:0], [], 0)
            shmem.atomic_inc(flag, 1)
        else:
            shmem.wait_until(flag, "==", 1)
            shmem.put(b, 2, 0)
        try:
            shmem.barrier_all()
        except shmem.RaceError as error:
            sys.stdout.write(f"{str(error).count('nothing orders')} {'put(a' in str(error)}\\n")
    """
    result = job(program)
    assert result.returncode == 0 and result.stdout == "1 True\n" * 2, result.stdout + result.stderr
    assert result.stderr.count("PE 0 made more than 1024 accesses") == 1


def test_numpy_is_as_it_was_after_finalize_and_keeps_its_hashes(job):
    program = """
        import ctypes, numpy
        shmem.finalize()
        def state():
            slots = ctypes.pythonapi.PyType_GetSlot
            slots.argtypes, slots.restype = (ctypes.py_object, ctypes.c_int), ctypes.c_void_p
            types = numpy.ndarray, numpy.ufunc, numpy.flatiter
            return [slots(each, slot) for each in types for slot in range(1, 80)], numpy.ufunc.__flags__
        before, table = state(), {numpy.array, numpy.asarray, numpy.add, numpy.ndarray.copy}
        shmem.init()
        assert state() != before and {numpy.array, numpy.asarray, numpy.add, numpy.ndarray.copy} == table
        shmem.finalize()
        assert state() == before
    """
    result = job(program)
    assert result.returncode == 0, result.stderr


def test_finalize_lets_go_of_the_job(job):
    program = """
        import gc, weakref
        from pyshmem._runtime.job import current_job
        gc.disable()
        job = weakref.ref(current_job())
        shmem.barrier_all()
        shmem.finalize()
        assert job() is None
    """
    result = job(program)
    assert result.returncode == 0, result.stderr


def test_disagreement_is_still_caught(job):
    program = """
        import sys
        from mpi4py import MPI
        for first, second in [
            (shmem.barrier_all, shmem.sync_all), (shmem.barrier_all, shmem.finalize), (None, shmem.finalize)
        ]:
            shmem.init()
            first = first or shmem.TEAM_WORLD.split_strided().sync
            MPI.COMM_WORLD.Barrier()
            try:
                (first, second)[shmem.my_pe()]()
            except shmem.Error as error:
                sys.stdout.write(f"{type(error).__name__}\\n")
            shmem.finalize()
    """
    result = job(program, PYSHMEM_TIMEOUT=60)
    assert sorted(result.stdout.split()) == ["MismatchError"] * 2 + ["PeerError"] * 4, result.stderr
