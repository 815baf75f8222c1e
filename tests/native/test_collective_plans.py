"""The GPU's collectives are planned on the host, so teams far larger than any here can be checked."""

from tests.native.build import build
from tests.support import run

SOURCES = [
    "tests/native/collective_plans.cpp",
    *(f"csrc/rma/stream/{name}.cpp" for name in ("collective_plan", "gpu_layout")),
]


def test_plans_fit_their_teams_memory(tmp_path):
    result = run([build(tmp_path / "plans", [SOURCES], "-O1")], limit=60)
    assert result.returncode == 0, result.stderr
