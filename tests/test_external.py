"""pyshmem.external: runs tests/external and the example in real jobs, against real Vulkan drivers."""

import os
import re
import time
from pathlib import Path

import pytest

from tests.native.build import attempt
from tests.support import ROOT, has_gpu, missing, run_job

on_gpu = pytest.mark.skipif("not has_gpu()", reason="no GPU")
sharing = pytest.mark.parametrize("flags", [[], ["--no-mps"]], ids=["mps", "time-sliced"])


@pytest.fixture(scope="module", autouse=True)
def headers():
    if attempt("-E", "-include", "vulkan/vulkan.h", "-x", "c++", os.devnull).returncode:
        missing("vulkan/vulkan.h is not installed (libvulkan-dev or vulkan-loader-devel has it)")


def require_lavapipe():
    if not any(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json")):
        missing("lavapipe is not installed (mesa-vulkan-drivers has it)")


def run_checks(names, transport, *flags, least):
    # Loading Hypothesis, which they do not use, would take longer than running them.
    lean = ["--confcutdir=tests/external", "-p", "no:hypothesispytest", "-p", "no:cacheprovider"]
    files = [f"tests/external/check_{name}.py" for name in names]
    job = run_job(2, "--transport", transport, *flags, "-m", "pytest", "-q", "--color=no", *lean, *files)
    assert job.returncode == 0, job.stderr + job.stdout
    passed = re.findall(r"(\d+) passed", job.stdout)
    assert len(passed) == 2 and min(map(int, passed)) >= least, job.stdout


def test_cpu():
    require_lavapipe()
    run_checks(["host"], "loopback", least=11)


@on_gpu
@sharing
@pytest.mark.parametrize("transport", ["direct", "loopback"])
def test_gpu(transport, flags):
    run_checks(["memory", "semaphores"], transport, *flags, least=21)


@pytest.mark.parametrize("transport", ["direct", pytest.param("loopback", marks=on_gpu)])
def test_the_example(transport):
    if not has_gpu():
        require_lavapipe()
    job = run_job(3, "--transport", transport, "examples/vulkan/frames.py", PYTHONPATH=ROOT)
    assert job.returncode == 0 and job.stdout.startswith("3 PEs: Vulkan consumed"), job.stdout + job.stderr


@on_gpu
@sharing
@pytest.mark.parametrize(
    ("kind", "sequel", "told"),
    [
        ("timeline", "barrier", "TimeoutError"),
        ("timeline", "copy", "waiting for an imported semaphore to reach 7"),
        ("timeline", "exit", "TimeoutError"),
        ("timeline", "raise", "KeyError"),
        ("timeline", "replay", "TimeoutError"),
        ("binary", "copy", "waiting for an imported semaphore to be signalled"),
    ],
)
def test_a_job_ends_although_vulkan_never_signals(kind, sequel, told, flags):
    timeout = 2
    job = run_job(1, *flags, "-m", "tests.external.never_signalled", kind, sequel, PYSHMEM_TIMEOUT=timeout)
    assert job.returncode and told in job.stderr and "cannot end" not in job.stderr, job.stderr
    assert time.time() - float(job.stdout.split()[2]) < (sequel != "raise") * timeout + 5
