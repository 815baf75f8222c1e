"""Our declarations agree with the installed headers of libmlx5 and of the CUDA driver."""

import os
import sys
from pathlib import Path

import pytest

from tests.native.build import attempt, gxx
from tests.support import missing, run

SOURCE = "tests/native/headers.cpp"


def cuda_headers():
    """Each cuda.h of a toolkit or of an nvidia-cuda-runtime wheel."""
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda", "/usr"]
    in_wheels = [header for folder in sys.path for header in Path(folder).glob("nvidia/*/include/cuda.h")]
    in_toolkits = [Path(folder, "include/cuda.h") for folder in toolkits if folder]
    return [header for header in in_toolkits + in_wheels if header.is_file()]


def test_mlx5(tmp_path):
    if attempt("-E", "-include", "infiniband/mlx5dv.h", "-x", "c++", os.devnull).returncode:
        missing("infiniband/mlx5dv.h is not installed (libibverbs-dev or rdma-core-devel has it)")
    gxx("-O1", "-DCHECK_MLX5", SOURCE, "-o", tmp_path / "headers")
    result = run([tmp_path / "headers"], limit=30)
    assert result.returncode == 0, result.stderr


def test_cuda():
    if not (headers := cuda_headers()):
        pytest.skip("there is no cuda.h")
    result = attempt("-fsyntax-only", "-DCHECK_CUDA", "-isystem", headers[0].parent, SOURCE)
    assert result.returncode == 0, result.stderr
