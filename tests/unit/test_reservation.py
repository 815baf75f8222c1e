"""How jobs under one MPS divide a GPU's SMs."""

import multiprocessing
import random

import pytest

from pyshmem._cuda.reservation import Reservation

GPU, OTHER_GPU, SMS = "1f" * 16, "2e" * 16, 132


def held(reservation, pes):
    return reservation.sms_per_pe * max(pes - 1, 1)


@pytest.mark.parametrize(("pes", "each"), [(1, 99), (2, 66), (4, 33), (8, 14), (48, 2), (200, 1)])
def test_the_first_job_has_most(tmp_path, pes, each):
    assert Reservation(tmp_path, GPU, SMS, pes).sms_per_pe == each


@pytest.mark.parametrize(("pes", "at_least"), [(1, 12), (2, 14), (4, 8), (8, 5)])
def test_how_many_jobs_fit(tmp_path, pes, at_least):
    jobs = [Reservation(tmp_path, GPU, SMS, pes) for _ in range(40)]
    assert all(job.sms_per_pe for job in jobs[:at_least]) and not jobs[-1].sms_per_pe
    assert Reservation(tmp_path, OTHER_GPU, SMS, pes).sms_per_pe == jobs[0].sms_per_pe


def test_an_sm_is_always_free_as_jobs_come_and_go(tmp_path):
    choose, jobs = random.Random(0), []
    for _ in range(300):
        if jobs and choose.random() < 0.35:
            jobs.pop(choose.randrange(len(jobs)))
        else:
            pes = choose.choice([1, 2, 3, 4, 8])
            jobs.append((Reservation(tmp_path, GPU, SMS, pes), pes))
        assert sum(held(*job) for job in jobs) < SMS


def reserve_with_the_others(folder, barrier, counts):
    barrier.wait(30)
    reservation = Reservation(folder, GPU, SMS, 2)
    counts.put(reservation.sms_per_pe)
    barrier.wait(30)


def test_jobs_that_start_at_once_take_turns(tmp_path):
    fork = multiprocessing.get_context("fork")
    barrier, counts = fork.Barrier(6), fork.Queue()
    jobs = [fork.Process(target=reserve_with_the_others, args=(tmp_path, barrier, counts)) for _ in range(6)]
    for job in jobs:
        job.start()
    assert sorted(counts.get(timeout=30) for _ in jobs) == [5, 7, 9, 12, 16, 66]
    for job in jobs:
        job.join(30)
    assert Reservation(tmp_path, GPU, SMS, 2).sms_per_pe == 66


def test_a_forked_child_neither_frees_nor_keeps_the_sms(tmp_path):
    fork = multiprocessing.get_context("fork")
    kept, done = [Reservation(tmp_path, GPU, SMS, 2)], fork.Event()
    dropper, keeper = fork.Process(target=kept.clear), fork.Process(target=done.wait, args=(30,))
    dropper.start(), keeper.start(), dropper.join(30)
    assert Reservation(tmp_path, GPU, SMS, 2).sms_per_pe == 16
    kept.clear()
    assert Reservation(tmp_path, GPU, SMS, 2).sms_per_pe == 66
    done.set(), keeper.join(30)
