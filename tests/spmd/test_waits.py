"""The _all, _any, _some and _vector forms of wait_until and test."""

import operator
import time

import numpy
import pytest

import pyshmem as shmem
from tests.spmd.helpers import host, pattern
from tests.spmd.test_atomics import WORDS

FORMS = ["all", "any", "some"]
COMPARISONS = ["eq", "ne", "gt", "ge", "lt", "le"]


def assert_answers(ivars, cmp, value, status):
    """Each test agrees with NumPy, and so does each wait that can return."""
    suffix = "_vector" if numpy.ndim(value) else ""
    watched = numpy.ones(ivars.size, bool) if status is None else numpy.asarray(status) == 0
    holds = getattr(operator, cmp)(host(ivars), value)
    met = numpy.flatnonzero(holds & watched).tolist()

    def ask(verb, form):
        return getattr(shmem, f"{verb}_{form}{suffix}")(ivars, cmp, value, status)

    assert ask("test", "all") is bool(holds[watched].all())
    if holds[watched].all():
        assert ask("wait_until", "all") is None
    for verb in ["test", "wait_until"] if met or not watched.any() else ["test"]:
        assert ask(verb, "any") in (met or [None])
        assert ask(verb, "some") == met


@pytest.mark.parametrize("dtype", WORDS)
def test_every_form_follows_numpy(device, dtype):
    rng = numpy.random.default_rng(WORDS.index(dtype))
    # As integers of the other signedness, these would compare differently.
    choices = numpy.array([-2, -1, 0, 1]).astype(dtype)
    ivars = shmem.array(rng.choice(choices, 5), device=device)
    for cmp in COMPARISONS if device == "cpu" else [COMPARISONS[WORDS.index(dtype)]]:
        for status in (None, rng.integers(0, 2, 5) * -3):
            assert_answers(ivars, cmp, rng.choice(choices).item(), status)
            assert_answers(ivars, cmp, rng.choice(choices, 5), status)


def test_an_empty_set_does_not_wait(device):
    ivars = shmem.zeros(3, "int64", device=device)
    assert_answers(ivars, "eq", 1, [1, True, 2])
    assert_answers(ivars[:0], "eq", 1, None)


def test_views_long_arrays_and_nan(device):
    ivars = shmem.array(numpy.arange(5000), device=device)
    assert_answers(ivars, "ge", 4998, None)
    assert_answers(ivars[::-7], "lt", 20, None)
    assert_answers(ivars[1:6:2], "eq", [1, 0, 5], None)
    floats = shmem.array([numpy.nan, -0.0], device=device)
    for cmp in ("eq", "ne", "le"):
        assert_answers(floats, cmp, 0.0, None)


@pytest.mark.parametrize("suffix", ["", "_vector"])
@pytest.mark.parametrize("form", FORMS)
def test_data_has_arrived_when_its_flag_is_reported(device, me, n, form, suffix):
    inbox, flags = shmem.zeros((n, 500), "int64", device=device), shmem.zeros(n, "uint64", device=device)
    stamps = numpy.arange(1, n + 1, dtype="uint64") if suffix else numpy.ones(n, "uint64")
    if me == n - 1:
        time.sleep(0.005)
    for pe in range(n):
        shmem.put_signal(inbox[me], pattern(me, 500), pe, flags[me : me + 1], stamps[me], shmem.SIGNAL_SET)
    wait, status = getattr(shmem, f"wait_until_{form}{suffix}"), numpy.zeros(n, "int32")
    while not status.all():
        answer = wait(flags, shmem.CMP_EQ, stamps if suffix else 1, status)
        arrived = {"all": range(n), "any": [answer], "some": answer}[form]
        assert arrived
        for pe in arrived:
            assert not status[pe] and (host(inbox[pe]) == pattern(pe, 500)).all()
            status[pe] = 1


def test_bad_arguments(device, xp):
    ivars, small = shmem.zeros(4, "int64", device=device), shmem.zeros(4, "int16", device=device)
    for error, text, call in [
        (ValueError, "not symmetric", lambda: shmem.test_all(xp.empty(4, "int64"), "==", 0)),
        (TypeError, "int16", lambda: shmem.wait_until_any(small, "==", 0)),
        (TypeError, "cmp", lambda: shmem.wait_until_all(ivars, shmem.SIGNAL_SET, 0)),
        (TypeError, "0.5", lambda: shmem.test_some(ivars, "==", 0.5)),
        (ValueError, "3.*4|4.*3", lambda: shmem.test_any(ivars, "==", 0, [0, 0, 0])),
        (ValueError, "3.*4|4.*3", lambda: shmem.wait_until_some_vector(ivars, "==", [0, 0, 0])),
        (TypeError, "float64", lambda: shmem.test_all_vector(ivars, "==", numpy.zeros(4))),
    ]:
        with pytest.raises(error, match=text):
            call()
