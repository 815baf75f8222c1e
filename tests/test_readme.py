"""The README's programs run as they are."""

import re

import pytest

from tests.support import ROOT, has_gpu, run_job

HOST, KERNEL = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def printed(program, folder):
    (folder / "program.py").write_text(program)
    job = run_job(2, folder / "program.py")
    assert job.returncode == 0, job.stderr
    return job.stdout


def test_from_python(tmp_path):
    output = printed(HOST, tmp_path)
    assert "[1 1 1 1]" in output and "[0 0 0 0]" in output


def test_from_a_kernel(tmp_path):
    if not has_gpu():
        pytest.skip("no GPU")
    output = printed(KERNEL, tmp_path)
    assert "[1. 1. 1. 1.]" in output and "[0. 0. 0. 0.]" in output


def test_the_page_on_command_buffers(tmp_path):
    samples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/commands.md").read_text(), re.DOTALL)
    assert (
        printed("".join(samples) + "print(a.tolist())", tmp_path).count("[14, 7, 14, 14, 14, 14, 14, 14]")
        == 2
    )
