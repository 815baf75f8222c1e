"""Each example checks its own result against NumPy's, so these tests run them as a user would."""

import ast
import sys

import pytest

from tests.support import ROOT, has_gpu, run, run_job
from tests.support.nvrtc import compile_source

EXAMPLES = sorted((ROOT / "examples").glob("[0-9]*.py"))
KERNEL = ROOT / "examples" / "05_kernel.py"


@pytest.fixture(params=EXAMPLES, ids=lambda path: path.stem)
def example(request):
    if request.param == KERNEL and not has_gpu():
        pytest.skip("no GPU")
    return request.param


def assert_succeeded(job, n, examples=1):
    assert job.returncode == 0, job.stdout + job.stderr
    assert [line.partition(":")[0] for line in job.stdout.splitlines()] == [f"{n} PEs"] * examples


def test_in_a_job():
    assert_succeeded(run_job(3, "--transport", "direct", EXAMPLES[0], PYTHONPATH=ROOT), 3)


@pytest.mark.parametrize(("n", "transport"), [(3, "direct"), (2, "loopback")])
def test_on_several_pes(tmp_path, n, transport):
    """They share one job, because starting it takes longer than they do."""
    examples = [path for path in EXAMPLES if path != KERNEL or has_gpu()]
    script = tmp_path / "all.py"
    script.write_text("import runpy, sys\nfor path in sys.argv[1:]: runpy.run_path(path)")
    job = run_job(n, "--transport", transport, script, *examples, PYTHONPATH=ROOT)
    assert_succeeded(job, n, len(examples))


def test_under_plain_python(example):
    assert_succeeded(run([sys.executable, example], PYTHONPATH=ROOT), 1)


def test_the_kernel_compiles():
    constants = (node.value for node in ast.walk(ast.parse(KERNEL.read_text())) if type(node) is ast.Constant)
    (source,) = (text for text in constants if "__global__" in str(text))
    assert "diffuse" in compile_source(source)
