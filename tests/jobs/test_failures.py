"""However one PE ends, and whatever the others are doing, the job ends soon, names it, and leaves nothing."""

import itertools
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.jobs.failures.jobs import PROMISED_SECONDS, ROUTES, fail, is_open_mpi, settings
from tests.support import selected, snippets, with_whole
from tests.support.snippets import lines

job, gpu = snippets.job, snippets.gpu

DIED = (
    "(died|was killed by SIGKILL)"  # The launcher may reap a process before its neighbour sees how it ended.
)
CAUSES = {
    "exception": "ended with ZeroDivisionError: division by zero$",
    "in-thread": r"ended with ZeroDivisionError: .* \(in the thread 'loader'\)$",
    "beside-thread": r"ended with KeyError: 'it\\x1b\\nand more'$",
    "return": "left the job while",
    "exit-0": "left the job while",
    "exit-3": "exited with status 3$",
    "exit-text": "exited with status 1$",
    "_exit-0": "died",
    "_exit-3": "(died|exited with status 3)",
    "global_exit": r"called global_exit\(7\)$",
    "segv": "was killed by SIGSEGV$",
    "abort": "was killed by SIGABRT$",
    "kill": DIED,
    "kill-parent": DIED,
    "term": "was killed by SIGTERM$",
    "ctrl-c": "ended with KeyboardInterrupt$",
}
STATUSES = {
    **dict.fromkeys(["exception", "in-thread", "beside-thread", "return", "exit-0", "exit-text"], 1),
    "exit-3": 3,
    "global_exit": 7,
    "ctrl-c": 128 + signal.SIGINT,
}
# After the other endings the launcher chooses the status. MPICH's mixes in the signals that it sends itself.
OPEN_MPI_STATUSES = {
    "_exit-0": 1,
    "_exit-3": 3,
    "segv": 128 + signal.SIGSEGV,
    "abort": 128 + signal.SIGABRT,
    "kill": 128 + signal.SIGKILL,
    "kill-parent": 128 + signal.SIGKILL,
    "term": 128 + signal.SIGTERM,
}
ACTIVITIES = ("barrier", "wait", "put", "indexed", "sleep", "compute")

QUICK = [
    ("beside-thread", "barrier", "fabric"),
    ("in-thread", "wait", "direct"),
    ("exit-0", "wait", "hosts"),
    ("exit-3", "barrier", "loopback"),
    ("_exit-0", "sleep", "direct"),
    ("segv", "put", "hosts"),
    ("abort", "indexed", "fabric"),
    ("term", "compute", "direct"),
    ("ctrl-c", "wait", "loopback"),
]
# A PE that ends well while the others work has done nothing wrong.
PAIRS = [
    (ending, activity)
    for ending, activity in itertools.product(CAUSES, ACTIVITIES)
    if ending not in ("return", "exit-0") or activity in ("barrier", "wait")
]
ALL = [(*pair, route) for pair, route in zip(PAIRS, itertools.cycle(ROUTES))]
PHASES = ("start-up", "growth", "rma", "collectives", "locks", "finalize")


def pes(route):
    """Enough for the last to have a neighbour, without which MPICH's launcher is quicker than the news."""
    return 4 if route == "hosts" else 3


def check(job, seconds, pe, cause, after=""):
    assert job.returncode != 0 and "passed" not in job.stdout, job.stderr
    assert re.match(f"{after}pyshmem: PE {pe} {cause}", job.stderr, re.MULTILINE), job.stderr
    assert seconds < PROMISED_SECONDS, job.stderr


def run_cases(request, workers, function, *names):
    """Calls `function(folder, route, *values of names)` for each selected test, and returns the futures."""
    folders, cases = request.getfixturevalue("tmp_path_factory"), selected(request, "route", *names)
    for route, *_ in cases:
        settings(route)  # It may build the fake device, which the threads would all do at once.
    with ThreadPoolExecutor(workers) as pool:
        return {case: pool.submit(function, folders.mktemp("job"), *case) for case in cases}


@pytest.fixture(scope="module")
def endings(request):
    """Three at a time, because they mostly wait."""

    def end(folder, route, ending, activity):
        launcher = [] if activity == "barrier" else None
        return fail(folder, pes(route), "program.py", ending, activity, route=route, launcher=launcher)

    return run_cases(request, 3, end, "ending", "activity")


@pytest.mark.parametrize(("ending", "activity", "route"), with_whole(QUICK, ALL))
def test_an_ending(endings, ending, activity, route):
    job, seconds = endings[route, ending, activity].result()
    check(job, seconds, pes(route) - 1, CAUSES[ending], after="no input\n" if ending == "exit-text" else "")
    if ending not in OPEN_MPI_STATUSES:
        assert job.returncode == STATUSES[ending], job.stderr
    elif is_open_mpi():
        # It reports the first PE that it sees end, which may be one that has raised PeerError.
        assert job.returncode in (OPEN_MPI_STATUSES[ending], 1), job.stderr


def kill_cases(count, routes, size):
    """(seed, route, PEs), so that each phase meets each route."""
    chosen = [routes[(seed + seed // len(PHASES)) % len(routes)] for seed in range(count)]
    return [(seed, route, size(route)) for seed, route in enumerate(chosen)]


QUICK_KILLS = kill_cases(12, ROUTES[:4], lambda route: 4 if route == "hosts" else 2)


@pytest.fixture(scope="module")
def kills(request):
    def kill(folder, route, seed, n):
        victim, phase = random.Random(seed).randrange(n), PHASES[seed % len(PHASES)]
        return victim, phase, *fail(folder, n, "random_kill.py", victim, phase, seed, route=route)

    return run_cases(request, 2, kill, "seed", "n")


@pytest.mark.parametrize(("seed", "route", "n"), with_whole(QUICK_KILLS, kill_cases(100, ROUTES, pes)))
def test_a_kill_at_a_random_moment(kills, seed, route, n):
    victim, phase, job, seconds = kills[route, seed, n].result()
    assert job.returncode != 0 and seconds < PROMISED_SECONDS, job.stderr
    if phase not in ("start-up", "finalize"):  # Outside a running job, only the launcher can say.
        check(job, seconds, victim, DIED)


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), signal.SIGKILL)", "os._exit(0)"])
def test_a_slow_peer_still_reports_the_death(job, ending):
    """MPICH's launcher would kill it first, were it not for the connections that it holds open."""
    program = f"""
        import subprocess
        from mpi4py import MPI
        shmem.init()
        peer = MPI.COMM_WORLD.bcast(os.getpid())
        if shmem.my_pe():
            os.kill(peer, signal.SIGSTOP)
            quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True)
            subprocess.Popen(["sh", "-c", f"sleep 0.3; kill -CONT {{peer}}"], **quiet)
            {ending}
        time.sleep(60)
    """
    result = job(2, program)
    assert result.returncode != 0 and re.search(f"pyshmem: PE 1 {DIED}", result.stderr), result.stderr


def test_what_a_program_handles_is_no_failure(job):
    program = """
        import faulthandler
        from sys import exit
        heard = []
        signal.signal(signal.SIGTERM, lambda *_: heard.append("term"))
        threading.excepthook = lambda raised: heard.append("thread")
        shmem.init(timeout=20)
        faulthandler.enable()
        signal.signal(signal.SIGHUP, lambda *_: heard.append("hup"))
        signal.raise_signal(signal.SIGTERM), signal.raise_signal(signal.SIGHUP)
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start(), thread.join()
        try:
            sys.exit(5)
        except SystemExit as error:
            heard.append(error.code)
        for ending in (lambda: exit(4), lambda: 1 / 0, lambda: os.kill(os.getpid(), signal.SIGXCPU)):
            if os.fork() == 0:
                import resource
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                ending()
            heard.append(os.waitstatus_to_exitcode(os.wait()[1]))
        shmem.barrier_all()
        shmem.finalize()
        signal.raise_signal(signal.SIGHUP)
        say(heard)
    """
    result = job(2, program)
    assert lines(result) == ["['term', 'hup', 'thread', 5, 4, 1, -24, 'hup']"] * 2
    assert "pyshmem:" not in result.stderr


def test_a_pe_may_finish_long_before_the_others(job):
    """PE 0 waits all the while, but for a PE that is at work."""
    program = """
        shmem.init(timeout=0)
        word = shmem.zeros(1, int)
        if shmem.my_pe() == 0:
            shmem.wait_until(word, "==", 1)
            say("woken")
        elif shmem.my_pe() == 1:
            time.sleep(2.5)
            shmem.put(word, 1, 0)
    """
    assert lines(job(3, program)) == ["woken"]


def test_threads_may_fail_outside_a_job(job):
    """After an init that was refused, and when finalize pulls the job from under them."""
    program = """
        def start(*call):
            thread = threading.Thread(target=call[0], args=call[1:], daemon=True)
            thread.start()
            return thread

        outcome(shmem.init, transport="pigeon")
        start(lambda: 1 / 0).join()
        shmem.init()
        waiter = start(shmem.wait_until, shmem.zeros(1, int), "==", 1)
        time.sleep(0.1)
        activate = shmem._lifecycle.activate_job
        shmem._lifecycle.activate_job = lambda job: (waiter.join(), activate(job))  # The thread wins.
        shmem.finalize()
        say("done")
    """
    result = job(2, program)
    assert lines(result) == ["done"] * 2 and "pyshmem: " not in result.stderr, result.stderr


@pytest.mark.parametrize("status", [0, 7])
def test_a_slow_global_exit_still_sets_the_status(job, status):
    """The peer's PeerError comes second, however quickly."""
    program = f"""
        shmem.init()
        if shmem.my_pe():
            end = shmem._failure.abort.end
            shmem._failure.abort.end = lambda *arguments: (time.sleep(0.3), end(*arguments))
            shmem.global_exit({status})
        shmem.barrier_all()
    """
    result = job(2, program)
    assert result.returncode == status, result.stderr
    assert status or "PeerError" not in result.stderr, result.stderr


def test_finalizing_on_the_way_out_of_an_exception_names_it(job):
    program = """
        shmem.init(timeout=20)
        word = shmem.zeros(1, int)
        try:
            1 / 0 if shmem.my_pe() else shmem.wait_until(word, "==", 1)
        finally:
            shmem.finalize()
    """
    result = job(2, program)
    assert result.stderr.startswith("pyshmem: PE 1 ended with ZeroDivisionError"), result.stderr
    assert result.returncode == 1 and "ZeroDivisionError" in result.stderr, result.stderr


def test_a_timeout_says_what_each_missing_pe_was_doing(job):
    """PE 1 is PE 0's neighbour, and the rest are on other hosts."""
    program = """
        from mpi4py import MPI
        shmem.init(timeout=1.5 if MPI.COMM_WORLD.rank == 0 else 30)
        word, me, pids = shmem.zeros(1, int), shmem.my_pe(), MPI.COMM_WORLD.allgather(os.getpid())
        if me == 0:
            say(outcome(shmem.barrier_all))
            os.kill(pids[1], signal.SIGCONT)
        elif me == 1:
            shmem.fence(), shmem.atomic_inc(word, 1)
            os.kill(os.getpid(), signal.SIGSTOP)
        elif me == 2:
            outcome(shmem.wait_until, word, "==", 9)
        else:
            shmem.put(word, 1, 3)
        MPI.COMM_WORLD.Barrier()
        outcome(shmem.finalize)
    """
    (said,) = lines(job(4, program, PYSHMEM_TEST_HOST_PES=2))
    assert re.fullmatch(
        r"TimeoutError: barrier_all on PE 0 timed out after 1.5 s waiting for PEs 1, 2, 3; "
        r"PE 1 is stopped, and last called atomic_inc; PE 2 has waited in wait_until for [1-9]\.\d s; "
        r"PE 3 last called put, [1-9]\.\d s ago",
        said,
    ), said


@pytest.mark.parametrize(
    ("ending", "activity", "route", "launcher"),
    [
        ("exception", "gpu-copy", "direct", []),  # The only one under MPS, which a kill could wedge.
        ("exception", "gpu-stream", "loopback", ["--no-mps"]),
        ("kill", "gpu-stream", "direct", ["--no-mps"]),
        ("kill", "gpu-kernel", "loopback", ["--no-mps"]),
        ("exit-0", "gpu-copy", "direct", ["--no-mps"]),
    ],
)
def test_an_ending_while_the_gpu_waits(tmp_path, gpu, ending, activity, route, launcher):
    """Each also shows that the GPU works after the one before."""
    job, seconds = fail(tmp_path, 2, "program.py", ending, activity, route=route, launcher=launcher)
    check(job, seconds, 1, CAUSES[ending])


@pytest.mark.parametrize(("seed", "route"), [(0, "direct"), (1, "loopback"), (2, "direct")])
def test_a_kill_on_the_gpu_and_the_next_job(tmp_path, job, gpu, seed, route):
    killed = fail(tmp_path, 2, "random_kill.py", seed % 2, "gpu", seed, route=route, launcher=["--no-mps"])
    check(*killed, seed % 2, DIED)
    program = """
        shmem.init()
        a = shmem.ones(1000, int, device="cuda")
        shmem.sum_reduce(a, a)
        say(a.get().sum())
    """
    assert lines(job(2, program, "--no-mps")) == ["2000"] * 2


def test_gpu_collectives_name_pes_on_other_hosts(job, gpu):
    program = """
        from mpi4py import MPI
        me = MPI.COMM_WORLD.rank
        for mismatch in (True, False):
            # The first start may have to compile, which the second's short timeout would not allow.
            shmem.init(timeout=60 if mismatch else 4)
            a = shmem.zeros(8, int, device="cuda")
            shmem.quiet()
            MPI.COMM_WORLD.Barrier()
            if mismatch or me == 0:
                outcome(shmem.sum_reduce, a, a, 5 + (me == 2))
                said = outcome(shmem.quiet)
                if me == 0:
                    say(said)
            MPI.COMM_WORLD.Barrier()
            outcome(shmem.finalize)
    """
    mismatch, timeout = lines(job(3, program, PYSHMEM_TEST_HOST_PES=2))
    assert mismatch.startswith("MismatchError") and "PE 2 called reduce(6 elements" in mismatch, mismatch
    assert "called reduce(5 elements" in mismatch, mismatch
    expected = (
        r"TimeoutError: .* PEs 1, 2 in reduce\(5 elements.*; PE 1 last called quiet.*; PE 2 last called quiet"
    )
    assert re.match(expected, timeout), timeout
