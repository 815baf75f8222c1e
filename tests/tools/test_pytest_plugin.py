"""The pytest plugin, on small projects as users would write them."""

import re
import sys
from xml.etree import ElementTree

import pytest

from tests.docs.manual import block
from tests.support import PYTHONPATH, ROOT, run, whole, with_whole

RUN = [sys.executable, "-m", "pyshmem", "run", "-n"]
HEADER = """
import os, time
import pytest
import pyshmem as shmem

ODD = os.environ.get("RANK", os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK"))) == "1"

@pytest.fixture(scope="module")
def table():
    array = shmem.zeros(1, "int64")
    yield array
    shmem.free(array)

def ring(table):
    me, n = shmem.my_pe(), shmem.n_pes()
    shmem.barrier_all()
    shmem.put(table, me + 10, (me + 1) % n)
    shmem.barrier_all()
    assert table[0] == (me - 1) % n + 10
"""
FIXTURE = """
@pytest.fixture(scope="{}", autouse=True)
def job():
    shmem.init()
    yield
    shmem.barrier_all()
    shmem.finalize()
"""
STARTS = {
    "session": FIXTURE.format("session"),
    "module": FIXTURE.format("module"),
    "import": "shmem.init(timeout=100)",
}
# For each test, how JUnit marks it, the start of its message, and its source.
QUICK = {
    "before": ("failure", "PE 1: AssertionError: mine", "(): assert not ODD, 'mine'; shmem.barrier_all()"),
    "between": (
        "failure",
        "PE 1: ZeroDivisionError",
        "(table): ring(table); 1 / (not ODD); shmem.sum_reduce(table, table)",
    ),
    "after": ("failure", "PE 1: assert not True", "(table): ring(table); print('said', ODD); assert not ODD"),
    "signal": (
        "failure",
        "PE 1: assert not True",
        "(): signal = shmem.new_signal(); assert not ODD; shmem.signal_wait_until(signal, '==', 1)",
    ),
    "first_pe": ("failure", "PE 0: assert False", "(): assert ODD; shmem.barrier_all()"),
    "everywhere": ("failure", "assert 1 == 2", "(): assert 1 == 2"),
    "mismatch": ("failure", "pyshmem.MismatchError", "(): shmem.zeros(1 + ODD)"),
    "caught": (None, "", "():\n    with pytest.raises(shmem.MismatchError): shmem.zeros(1 + ODD)"),
    "setup": ("error", 'failed on setup with "PE 1: assert not True', "(bad_setup): pass"),
    "teardown": ("error", 'failed on teardown with "PE 1: assert not True', "(bad_teardown): pass"),
    "skip_all": ("skipped", "nowhere", "(): pytest.skip('nowhere')"),
    "skip_unneeded": ("skipped", "PE 1: not here", "(): ODD and pytest.skip('not here')"),
    "skip_and_fail": ("failure", "PE 0: assert False", "(): ODD and pytest.skip('not here'); assert ODD"),
}
SLOW = {
    "skip_needed": ("skipped", "PE 1: not here", "(): ODD and pytest.skip('not here'); shmem.barrier_all()"),
    "xfail": ("skipped", "known", "(): ODD and pytest.xfail('known'); shmem.barrier_all()"),
    "returns": (
        "failure",
        "PE 0: pyshmem.PeerError: PE 1 finished its part",
        "(): signal = shmem.new_signal(); ODD or shmem.signal_wait_until(signal, '==', 1)",
    ),
    "takes_long": (None, "", "(): ODD or time.sleep(3)"),
    "subtest": (
        "failure",
        "PE 1: assert not True",
        "(subtests):\n    if ODD:\n        with subtests.test(): assert not ODD\n    shmem.barrier_all()",
    ),
}
BAD_FIXTURES = """
@pytest.fixture
def bad_setup():
    assert not ODD
    return shmem.zeros(1)

@pytest.fixture
def bad_teardown():
    yield
    assert not ODD
    shmem.barrier_all()
"""


@pytest.fixture
def project(tmp_path):
    """Writes files of tests and runs them. Returns the process, and the results that JUnit has."""

    def test(*options, launcher=(*RUN, 2), env=(), **files):
        (tmp_path / "pytest.ini").touch()
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text)
        junit = tmp_path / "junit.xml"
        common = "-m", "pytest", "--color=no", "-p", "_pyshmem_pytest", f"--junitxml={junit}"
        command = [*launcher, *common, *options, tmp_path]
        done = run(command, 100, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, PYTHONPATH=PYTHONPATH, **dict(env))
        results = {}
        for case in ElementTree.parse(junit).iterfind(".//testcase[@name]") if junit.exists() else ():
            marks = [(mark.tag, mark.get("message")) for mark in case]
            results.setdefault(case.get("name").removeprefix("test_"), []).extend(marks)
        return done, results

    return test


def check_cases(project, cases, start, **options):
    """A test that needs all PEs and a wider fixture follows each case."""
    tests = (
        f"def test_{name}{source}\ndef test_then_{name}(table): ring(table)\n"
        for name, (_, _, source) in cases.items()
    )
    done, results = project(test_it="\n".join([HEADER, STARTS[start], BAD_FIXTURES, *tests]), **options)
    assert done.returncode == 1 and len(results) == 2 * len(cases), done.stdout + done.stderr
    for name, (mark, message, _) in cases.items():
        found = [(tag, text[: len(message)]) for tag, text in results[name]]
        assert found == ([(mark, message)] if mark else []), done.stdout
        assert results[f"then_{name}"] == [], done.stdout
    assert done.stdout.count("short test summary info") == 1 and "pyshmem:" not in done.stderr
    return done


@pytest.mark.parametrize("start", with_whole(["session"], STARTS))
def test_each_test_has_one_result_and_later_ones_pass(project, start):
    done = check_cases(project, QUICK, start)
    assert re.search("Captured stdout call on PE 1 -+\nsaid True", done.stdout)


def test_the_manuals_sample_passes(project):
    done, results = project(test_it=block(ROOT / "docs/pytest.md", "def test_ring"))
    assert (done.returncode, results) == (0, {"ring": []}), done.stdout + done.stderr


@whole
@pytest.mark.parametrize(
    "env", [{}, {"PYSHMEM_TRANSPORT": "loopback", "PYSHMEM_CHECK": 1}], ids=["plain", "checked"]
)
def test_pes_are_released_once_all_wait(project, env):
    check_cases(project, QUICK | SLOW, "session", launcher=(*RUN, 3), env=env)


@whole
def test_under_torchrun(project):
    pytest.importorskip("torch")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    check_cases(project, QUICK, "session", launcher=[*torchrun, "--master-addr=127.0.0.1"])


@whole
def test_tests_that_start_their_own_jobs(project):
    tests = """
@pytest.mark.skipif(ODD, reason="not here")
def test_skipped(): shmem.init()
def test_before_init(): assert not ODD; shmem.init()
def test_finally():
    shmem.init(timeout=100)
    try:
        signal = shmem.new_signal()
        assert not ODD
        shmem.signal_wait_until(signal, "==", 1)
    finally:
        shmem.finalize()
def test_last(): shmem.init(transport="loopback"); ring(shmem.zeros(1, "int64")); shmem.finalize()
"""
    done, results = project(test_it=HEADER + tests)
    failed = [("failure", "PE 1: assert not True")]
    expected = {
        "skipped": [("skipped", "PE 1: not here")],
        "before_init": failed,
        "finally": failed,
        "last": [],
    }
    assert (done.returncode, results) == (1, expected), done.stdout + done.stderr


@whole
def test_a_run_without_failures_keeps_its_job(project):
    tests = """
shmem.init()
TABLE = shmem.zeros(1, "int64")
def test_skips(): pytest.skip()
@pytest.mark.xfail(strict=True)
def test_xfails(): assert not ODD
@pytest.mark.parametrize("size", [2, 1] if ODD else [1, 2])
def test_order(size): shmem.zeros(size); ring(TABLE)
"""
    skipped = HEADER + "ODD and pytest.skip('not here', allow_module_level=True)\ndef test_it(): assert 0"
    done, _ = project(test_it=HEADER + tests, test_skipped=skipped)
    assert done.returncode == 0 and "2 passed, 2 skipped, 1 xfailed" in done.stdout, done.stdout + done.stderr


@whole
@pytest.mark.parametrize(
    ("tests", "options", "status", "text"),
    [
        ("def test_a(): assert not ODD", ["-x"], 1, "stopping after 1 failures"),
        ("def test_a(): ODD and pytest.exit('enough', 7); shmem.zeros(1)", [], 7, "PE 1 stopped testing"),
        ("ODD and 1 / 0; shmem.init()", [], 2, "ZeroDivisionError"),
        ("if ODD:\n    def test_a(): pass", [], 4, "PE 1 collected test_it.py::test_a and PE 0 did not"),
        (
            "def test_a(): from mpi4py import MPI; assert not ODD, 'mine'; MPI.COMM_WORLD.Barrier()",
            [],
            1,
            "AssertionError: mine",
        ),
    ],
    ids=["exitfirst", "exit", "import", "other_tests", "blocked_in_mpi"],
)
def test_the_pes_stop_together(project, tests, options, status, text):
    source = f"{HEADER}{STARTS['session']}{tests}\ndef test_later(): pass"
    done, results = project(*options, test_it=source, env={"PYSHMEM_TIMEOUT": 5})
    assert done.returncode == status and text in done.stdout + done.stderr, done.stdout + done.stderr
    assert "later" not in results and "INTERNALERROR" not in done.stdout


@whole
def test_pytest_timeout_stops_the_slow_pe(project):
    tests = "@pytest.mark.timeout(2, func_only=False)\ndef test_slow(): ODD and time.sleep(60)\n"
    source = f"{HEADER}{STARTS['import']}\n{tests}def test_later(table): ring(table)"
    done, results = project("-p", "pytest_timeout", test_it=source)
    assert results["later"] == [] and "PE 1: Failed: Timeout" in results["slow"][0][1], done.stdout


def test_another_project_imports_nothing(project):
    source = "import sys\ndef test_it(): assert not {'pyshmem', 'mpi4py', 'numpy'} & sys.modules.keys()"
    launched = {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_RANK": 1}
    done, results = project(launcher=[sys.executable], env=launched, test_it=source)
    assert (done.returncode, results) == (0, {"it": []}) and "1 passed" in done.stdout, done.stdout
