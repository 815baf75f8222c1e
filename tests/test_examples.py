"""Each example checks its own result against NumPy's, so these tests run them as a user would."""

import ast
import sys

import pytest

from tests.nvrtc import compile_source
from tests.support import ROOT, has_gpu, run, run_job

EXAMPLES = sorted((ROOT / "examples").glob("[0-9]*.py"))
KERNEL = ROOT / "examples" / "05_kernel.py"


@pytest.fixture(params=EXAMPLES, ids=lambda path: path.stem)
def example(request):
    if request.param == KERNEL and not has_gpu():
        pytest.skip("no GPU")
    return request.param


def assert_succeeded(job, n):
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.startswith(f"{n} PEs: ") and job.stdout.count("\n") == 1


@pytest.mark.parametrize(("n", "transport"), [(3, "direct"), (2, "loopback")])
def test_in_a_job(example, n, transport):
    assert_succeeded(run_job(n, "--transport", transport, example, PYTHONPATH=ROOT), n)


def test_under_plain_python(example):
    assert_succeeded(run([sys.executable, example], PYTHONPATH=ROOT), 1)


def test_the_kernel_compiles():
    constants = (node.value for node in ast.walk(ast.parse(KERNEL.read_text())) if type(node) is ast.Constant)
    (source,) = (text for text in constants if "__global__" in str(text))
    assert "diffuse" in compile_source(source)
