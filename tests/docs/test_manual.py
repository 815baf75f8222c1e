"""The samples of the README and docs/ work as they are, and the links lead somewhere."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.docs.manual import PAGES, block, programs, prose, source
from tests.support import ROOT, missing, run, run_job
from tests.support.nvrtc import compile_source

PROGRAMS = [program for page in PAGES for program in programs(page)]
SAMPLES = [sample for program in PROGRAMS for sample in program]
KERNELS = {str(sample): text for sample in SAMPLES for text in sample.strings if "__global__" in text}
PROMISE = re.compile(r"print\(.*# on 2 PEs: (.*)")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("printed")
    return folder, run_job(2, "-m", "tests.docs.manual", folder, limit=240, PYSHMEM_TIMEOUT=120)


def test_the_job_succeeds(launch):
    _, job = launch
    assert job.returncode == 0, job.stderr


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_a_sample_runs_and_prints_what_it_says(sample, launch):
    if sample.obstacle:
        pytest.skip(sample.obstacle)
    folder, job = launch
    files = list(folder.glob(f"{sample}.*"))
    assert len(files) == 2, job.stderr
    printed = {line for file in files for line in file.read_text().splitlines()}
    for promise in PROMISE.findall(sample.code):
        assert set(promise.split(" and ")) <= printed


def test_every_promised_output_is_compared():
    promised = sum(sample.code.count("on 2 PEs:") for sample in SAMPLES)
    assert sum(len(PROMISE.findall(sample.code)) for sample in SAMPLES) == promised > 0


@pytest.mark.parametrize("sample", KERNELS)
def test_a_kernel_compiles(sample):
    (name,) = re.findall(r"__global__ void (\w+)", KERNELS[sample])
    assert name in compile_source(KERNELS[sample])


def test_a_users_strict_mypy_accepts_the_samples_and_refuses_wrong_calls(tmp_path):
    if importlib.util.find_spec("mypy") is None:
        missing("mypy is not installed")
    for program in PROGRAMS:
        # Vulkan's side of a sample is left to the reader.
        lenient = "# mypy: disable-error-code=name-defined\n" if program[0].needs_vulkan else ""
        name = re.sub(r"\W", "_", str(program[0]))
        (tmp_path / f"{name}.py").write_text(source(program) + lenient)
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-cupy.*]\nignore_missing_imports=1\nfollow_imports=skip")
    shutil.copy(ROOT / "tests/data/typed_calls.py", tmp_path)
    # From another folder, mypy takes pyshmem for an installed package.
    command = [sys.executable, "-m", "mypy", "--strict", "--no-color-output", "."]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_checker_reports_the_tutorials_race_as_shown(tmp_path):
    page = ROOT / "docs/tutorial/2-signals.md"
    (tmp_path / "race.py").write_text(block(page, "shmem.put(data, [1, 2, 3], 1)\nelse:"))
    job = run_job(2, tmp_path / "race.py", PYSHMEM_CHECK=1, PYTHONPATH=ROOT)
    shown = block(page, "RaceError").partition("RaceError: ")[2].splitlines()
    report = job.stderr.replace(f"{tmp_path}/", "")
    assert len(shown) == 5 and [line for line in shown if line not in report] == [], job.stderr


def test_multiprocessing_starts_a_job(tmp_path):
    (tmp_path / "main.py").write_text(block(ROOT / "docs/running.md", "import multiprocessing"))
    job = run([sys.executable, tmp_path / "main.py"], PYTHONPATH=ROOT)
    assert (job.returncode, job.stdout) == (0, "[3]\n"), job.stderr


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the project."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert {page.resolve() for page in others} <= {file for file, _ in links(readme)}


def test_the_index_links_to_every_example():
    imported = {"pretrained.py", "renderer.py"}
    examples = {path for path in ROOT.glob("examples/**/*.py") if path.name not in imported}
    assert examples <= {file for file, _ in links(ROOT / "docs/examples.md")}
