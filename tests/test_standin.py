"""The verbs and mlx5 transports in real jobs, on the stand-in NIC of tests/standin."""

import signal

import pytest

from tests.native.build import gxx
from tests.standin.build import library
from tests.support import run


def nic(*switches):
    return {"PYSHMEM_TEST_RDMA_LIBRARY": library(), "PYSHMEM_TEST_RDMA": ",".join(switches)}


@pytest.fixture(scope="module")
def careless(tmp_path_factory):
    program = tmp_path_factory.mktemp("standin") / "careless"
    gxx("tests/standin/callers/careless.cpp", library(), "-o", program)
    # The shell only keeps an abort from leaving a core file.
    command = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", program]
    return lambda mistake: run([*command, mistake], 30, **nic("roce"))


@pytest.mark.parametrize(
    ("mistake", "outcome"),
    [
        ("none", "syndrome 0x00, word 42"),
        ("no-doorbell", "no CQE, word 0"),
        ("process-key", "syndrome 0x04, word 0"),
        ("rkey-as-lkey", "syndrome 0x04, word 0"),
        ("lkey-as-rkey", "syndrome 0x13, word 0"),
        ("past-end", "syndrome 0x13, word 0"),
        ("closed-region", "syndrome 0x13, word 0"),
        ("psn", "syndrome 0x15, word 0"),
    ],
)
def test_the_stand_in_answers_as_a_nic(careless, mistake, outcome):
    result = careless(mistake)
    assert result.returncode == 0, result.stderr
    assert result.stdout == f"4096 blocks, 2048 CQEs, register at 0x800, {outcome}\n"


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        ("rights", "lacks IBV_ACCESS_LOCAL_WRITE"),
        ("signal-all", "needs sq_sig_all 0"),
        ("scatter", "DISABLE_SCATTER_TO_CQE"),
        ("skip-init", "from RESET to RTR is no step"),
        ("short-mask", "from INIT to RTR lacks attributes 0x8000"),
        ("long-mask", "from RTR to RTS does not take attributes 0x20"),
        ("mtu", "path_mtu 5"),
        ("reads", "max_dest_rd_atomic 17"),
        ("no-grh", "without a GRH"),
        ("poll", "ibv_poll_cq on a queue that mlx5dv_init_obj has exported"),
        ("post", "ibv_post_send on a queue pair that mlx5dv_init_obj has exported"),
        ("other-number", "was rung with number"),
        ("overrun", "has overrun"),
        ("order", "a queue pair still uses the completion queue"),
        ("twice", "no live memory region"),
        ("leak", "a protection domain still uses the device context"),
    ],
)
def test_the_stand_in_catches_mistakes(careless, mistake, complaint):
    result = careless(mistake)
    assert result.returncode == -signal.SIGABRT and complaint in result.stderr, result.stderr
