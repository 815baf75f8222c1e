"""The distributed tests in PyTorch's wheel, on the CPU. They need 4 ranks, and expecttest.

PyTorch starts new processes for each. Here they share the job, since starting takes longer than they do.
"""

import os
import unittest
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.jobs.pytorch.helpers import WORLD

torch.manual_seed(0)  # They make some of their models as they are imported.
# The tests choose themselves by the backend's name as they are imported, and Gloo's choice is the widest.
with mock.patch.dict(os.environ, BACKEND="gloo", WORLD_SIZE=str(WORLD.size)):
    from torch.testing._internal.common_distributed import TEST_SKIPS
    from torch.testing._internal.distributed import distributed_test

# The words in the names of tests that do not apply.
LEFT_OUT = {
    "monitored_barrier": "PyTorch refuses it for every backend but Gloo",
    "barrier_timeout": "a timeout fails the job, which the tests here share",
}


class Upstream(distributed_test.DistributedTest._DistTestBase, distributed_test.TestDistBackend):
    __test__ = False  # pytest would run its methods itself.

    def _barrier(self, *_, **__):
        WORLD.Barrier()


def applies(name):
    skipped = getattr(getattr(Upstream, name), "__unittest_skip__", False)
    return not (skipped or any(word in name for word in LEFT_OUT))


@pytest.mark.only("cpu")
@pytest.mark.parametrize("name", list(filter(applies, unittest.TestLoader().getTestCaseNames(Upstream))))
def test_upstream(device, name, monkeypatch, tmp_path, me, n):
    (tmp_path / "test_dir").mkdir()
    if "accumulate_gradients" not in name:  # These make a model only for a backend that they know.
        monkeypatch.setattr(distributed_test, "BACKEND", "pyshmem")
    # Unless this variable says "mpi", the tests of subgroups ask for 8 ranks, though they use 3.
    for variable, value in {"BACKEND": "mpi", "WORLD_SIZE": n, "TEMP_DIR": WORLD.bcast(tmp_path)}.items():
        monkeypatch.setenv(variable, str(value))
    case = Upstream(name)
    case.rank = me
    torch.manual_seed(0)
    try:
        getattr(Upstream, name)(case)
    except SystemExit as stop:
        reason = next(skip.message for skip in TEST_SKIPS.values() if skip.exit_code == stop.code)
        pytest.skip(reason.replace("CUDA", "GPU"))
    finally:
        for group in set(dist.distributed_c10d._world.pg_map) - {dist.group.WORLD}:
            dist.destroy_process_group(group)
    assert dist.get_backend() == "pyshmem"
