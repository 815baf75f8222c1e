"""PYSHMEM_CHECK names the lines of an interpreted Triton kernel, and sees njit's calls."""

import numba
import numpy as np
import pytest
import triton.language as tl

import pyshmem as shmem
import pyshmem.numba
import pyshmem.triton as pt


@pt.jit
def exchange(ctx, inbox, signal, out, right, FENCE: tl.constexpr, WAIT: tl.constexpr):
    i = tl.arange(0, 8)
    pt.store(ctx, inbox + i, i, right)
    if FENCE:
        pt.fence(ctx)
    pt.signal(ctx, signal, 1, pt.SIGNAL_ADD, right)
    if WAIT:
        pt.wait_until(ctx, signal, pt.CMP_GE, 1)
    tl.store(out + i, tl.load(inbox + i, mask=i >= 2))


@pytest.mark.parametrize(("fence", "wait"), [(False, True), (True, False)])
def test_a_race_names_both_lines_of_the_kernel(fence, wait, right):
    exchange[(1,)](pt.ctx(), shmem.zeros(8, "int32"), shmem.new_signal(), np.zeros(8), right, fence, wait)
    with pytest.raises(shmem.RaceError) as raised:
        shmem.barrier_all()
    message = str(raised.value)
    assert "writes bytes 0 to 31" in message and "pt.store(ctx, inbox + i, i, right)" in message
    assert f"reads bytes 8 to 31 in tl.load at {__file__}" in message and "mask=i >= 2" in message


def test_a_race_in_njit_names_the_line_that_called_it():
    put = numba.njit(lambda target: shmem.put(target, 1, 0))
    put(shmem.zeros(4))
    with pytest.raises(shmem.RaceError, match=r"put\(shmem.zeros\(4\)\)"):
        shmem.barrier_all()
