"""The `verbs` transport on Soft-RoCE, in a QEMU guest. All the steps share one boot.

To add a test, mark it with `step(script)` and give it the `result` fixture. A script that needs a file built
first can be a function, which takes a folder and returns the text. Tests with the same mark share its run.
"""

import json
import re
import shlex
import sys
import textwrap

import pytest

from pyshmem._tools.cli import mpirun
from tests.native.build import build, find_sources, require_header
from tests.native.poster import SYSTEM_PYTHON, against_pyverbs, require_pyverbs
from tests.network.cluster import guest
from tests.support import ROOT, missing, run, whole
from tests.support.snippets import PREAMBLE
from tests.support.suites import CPU_SUITE, spmd_arguments
from tests.support.tally import check_passed

SUITES = ("rma", "atomics", "atomics_nbi", "collectives", "add_at", "contexts", "locks", "ordering")
SUITES += ("reductions", "strided", "teams", "waits")
LINK_SOURCES = ("csrc/transport/verbs/*.cpp", "csrc/cuda/device.cpp")
BYTECODE = ROOT / "build/guest-bytecode"

# The first test waits for every step, and each has a limit of its own.
pytestmark = [whole, pytest.mark.timeout(0)]


def step(script, limit=120):
    return pytest.mark.guest_step.with_args(script, limit)


def compile_python():
    """The guest is slow to compile and can keep nothing, so the host goes through the same imports first."""
    arguments = spmd_arguments(SUITES, "every_dtype")
    env = CPU_SUITE | {"PYTHONPYCACHEPREFIX": BYTECODE, "PYTHONDONTWRITEBYTECODE": ""}
    run([sys.executable, *arguments], **env)


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """Boots the guest, and runs the steps of the tests that were selected."""
    if reason := guest.obstacle():
        missing(reason)
    compile_python()
    steps, unbuilt = {}, {}
    for test in request.session.items:
        if (mark := test.get_closest_marker("guest_step")) and mark.args not in steps | unbuilt:
            script, limit = mark.args
            try:
                text = script(tmp_path_factory.mktemp("step")) if callable(script) else script
                steps[mark.args] = guest.Step(text, limit)
            except (Exception, pytest.skip.Exception, pytest.fail.Exception) as error:
                unbuilt[mark.args] = error  # for that step's tests alone
    return guest.run_steps(steps) | unbuilt


@pytest.fixture
def result(request, results):
    outcome = results[request.node.get_closest_marker("guest_step").args]
    if isinstance(outcome, BaseException):
        raise outcome
    print(f"The step took {outcome.seconds} s.")
    return outcome


def job(n, *arguments, **env):
    """A step's script for `python *arguments` on `n` PEs. Finding mpirun here spares the slow guest that."""
    env = {
        "PYTHONPATH": ROOT,
        "OMP_NUM_THREADS": 1,
        "PYTHONPYCACHEPREFIX": BYTECODE,
        **CPU_SUITE,
        **env,
    }
    launcher = mpirun.command(n)
    if "--bind-to" in launcher:  # Open MPI, which would try every network that it knows
        launcher += ["--allow-run-as-root", "--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
    settings = [f"{name}={value}" for name, value in env.items()]
    return shlex.join(map(str, ["env", *settings, *launcher, sys.executable, *arguments]))


def program(folder, text):
    (folder / "program.py").write_text(PREAMBLE + textwrap.dedent(text))
    return folder / "program.py"


def two_pes(folder):
    """One job for three tests, because the guest takes longer to start Python than to run them."""
    text = """
        import pytest, resource

        os.environ["PYSHMEM_TEST_HOST_PES"] = "1"
        shmem.init()
        word, other = shmem.full(1, shmem.my_pe() + 7), 1 - shmem.my_pe()
        say(f"auto: {shmem.transport(other)} fetched {shmem.atomic_fetch(word, other)}")
        shmem.finalize()
        del os.environ["PYSHMEM_TEST_HOST_PES"]

        os.environ["PYSHMEM_TRANSPORT"] = "verbs"
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 << 10, -1))
        say(f"limited: {outcome(shmem.init)}")
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (-1, -1))

        sys.exit(pytest.main(sys.argv[3:]))  # after -m pytest
    """
    suites = spmd_arguments(SUITES, "not seventy_thousand")
    # Root may lock any amount of memory, unless it lacks this capability.
    return f"setpriv --bounding-set=-ipc_lock {job(2, program(folder, text), *suites)}"


in_two_pes = step(two_pes, limit=1800)


@in_two_pes
def test_auto_takes_verbs_between_hosts(result):
    assert sorted(re.findall("auto: (.*)", result.output)) == ["verbs fetched 7", "verbs fetched 8"], (
        result.output
    )


@in_two_pes
def test_a_low_limit_on_locked_memory_is_explained(result):
    advice = re.findall("limited: MemoryError: .* only 64 KiB .*`ulimit -l unlimited`", result.output)
    assert len(advice) == 2, result.output


@in_two_pes
def test_suites(result):
    assert result.status == 0, result.output
    check_passed(result.output, pes=2)


def between_hosts(folder):
    text = """
        shmem.init(timeout=60)
        me, word, total = shmem.my_pe(), shmem.zeros(1, int), shmem.zeros(3000, int)
        for _ in range(20):
            shmem.atomic_fetch_inc(word, 0)
        shmem.sum_reduce(total, numpy.full(total.size, me))
        routes = [shmem.transport(pe) for pe in range(3)]
        say(f"PE {me}: {routes} {shmem.atomic_fetch(word, 0)} {total.sum()}")
    """
    return job(3, program(folder, text), PYSHMEM_TEST_HOST_PES=2)


@step(between_hosts, limit=400)
def test_a_mixed_job(result):
    assert result.status == 0, result.output
    routes = [["direct", "direct", "verbs"]] * 2 + [["verbs", "verbs", "direct"]]
    for pe in range(3):
        assert f"PE {pe}: {routes[pe]} 60 9000\n" in result.output


def random_program(_):
    arguments = ["-m", "tests.fuzz.programs", "--operations", 10_000]
    return job(2, *arguments, PYSHMEM_TRANSPORT="verbs", PYSHMEM_TEST_FIRST_INDEX=2**32 - 300)


@step(random_program, limit=600)
def test_a_random_program(result):
    assert result.status == 0 and "Seed 1 passed on verbs" in result.output, result.output


def link_check(folder):
    require_header("infiniband/verbs.h", "libibverbs-dev or rdma-core-devel")
    units = [find_sources(*LINK_SOURCES), "csrc/cuda/driver.cpp", "tests/native/link_check.cpp"]
    checker = build(folder / "link_check", units, "-DCHECK_VERBS", link=["-ldl"])
    return shlex.join([str(checker), "verbs", "rxe0", "1", "1", "1024"])


@step(link_check, limit=300)
def test_the_link_keeps_its_contract(result):
    assert result.status == 0, result.output
    assert {"writes_and_reads", "waking", "wrong_key"} < set(result.output.splitlines())


@step(against_pyverbs)
def test_a_pyverbs_queue_pair_receives_what_wqes_send(result):
    assert result.status == 0, result.output
    reports = [line for line in result.output.splitlines() if line.startswith("pyshmem: ")]
    assert len(result.output.splitlines()) == 6 + len(reports)
    # Two of the cases make requests that only the NIC can refuse.
    assert [": remote access error (vendor syndrome" in report for report in reports] == [True] * 2


def pyverbs_alone(_):
    require_pyverbs()
    return f"{SYSTEM_PYTHON} pyshmem/_tools/doctor/probes/queue_pairs.py"


@step(pyverbs_alone)
def test_the_doctors_pyverbs_probe(result):
    assert result.status == 0, result.output
    (port,) = json.loads(result.output)["ports"]
    assert (port["nic"], port["passed"], port["error"]) == ("rxe0", ["write", "read", "atomic"], "")
    assert {"index": 1, "address": "10.77.0.1", "routable": True} in port["gids"]


def doctor(_):
    require_pyverbs()
    return job(1, "-m", "pyshmem", "doctor", "--transport", "verbs", "--timeout", 300)


@step(doctor, limit=400)
def test_the_doctor(result):
    assert result.status == 0, result.output
    assert "pyverbs alone: write, read, atomic passed" in result.output
    assert "takes rxe0:1, GID 1, MTU 1024" in result.output
    assert "put, get and atomic passed; rxe0:1" in result.output
