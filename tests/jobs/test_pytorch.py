"""The backend for torch.distributed, in real jobs. Each imports PyTorch, so all these tests are long."""

import os
import re
import sys
import textwrap
from importlib.util import find_spec

import pytest

from tests.jobs.failures.jobs import PROMISED_SECONDS
from tests.jobs.test_torchrun import torchrun
from tests.support import PYTHONPATH, missing, require_gpu, run, whole
from tests.support.suites import FAULT_INJECTION, TWO_HOSTS, run_suite, suite_files

pytest.importorskip("torch")
pytestmark = whole

CALLS = ("groups", "collectives", "overlap", "messages", "host_messages", "tensors")
LOCAL_GLOO = {"GLOO_SOCKET_IFNAME": "lo"}
QUICK = {"PYTEST_ADDOPTS": "-k 'not compile and not small'"}
SCENARIOS = (
    *("starting_again", "joining_a_running_job", "beside_gloo", "choosing_the_timeout"),
    *("messages_stay_in_their_group", "a_small_group_takes_a_large_ones_place"),
    *("a_send_comes_first", "a_subgroup_comes_first"),
    *("disagreeing", "disagreeing_on_a_message", "one_rank_has_an_unsupported_dtype"),
    *("a_future_carries_the_error", "a_callback_races_in_another_group", "ddp_raises_a_futures_error"),
    *("a_receives_future_times_out", "a_stuck_callback_times_out", "timing_out"),
    *("other_messages_do_not_put_off_a_timeout", "the_last_rank_receives_its_own_messages"),
    *("a_sender_has_left", "a_futures_sender_has_left", "finalizing_with_messages_pending"),
    *("aborting", "one_rank_skips_the_backward_pass"),
)


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        require_gpu()
    return request.param


@pytest.mark.parametrize(
    ("n", "transport", "names", "env"),
    [
        (
            3,
            "direct",
            (*CALLS, "training", "split_ops", "split_attention", "split_model", "transformers"),
            {},
        ),
        (2, "loopback", (*CALLS, "split_ops", "split_attention"), FAULT_INJECTION | QUICK),
        (4, "auto", (*CALLS, "training", "split_model"), TWO_HOSTS),
    ],
    ids=["direct", "loopback", "two-hosts"],
)
def test_the_suite(device, n, transport, names, env):
    run_suite(n, transport, device, files=suite_files("pytorch", names), limit=240, **LOCAL_GLOO, **env)


def test_a_send_goes_on_where_all_streams_share_a_hardware_queue():
    require_gpu()
    files = [*suite_files("pytorch", ["messages"]), "-k", "goes_on and not collective_first"]
    run_suite(2, "direct", "cuda", files=files, CUDA_DEVICE_MAX_CONNECTIONS=1)


def test_a_send_goes_on_without_mps():
    require_gpu()
    files = [*suite_files("pytorch", ["messages"]), "-k", "goes_on"]
    run_suite(2, "direct", "cuda", "--no-mps", files=files)


def test_pytorchs_own_tests():
    if not find_spec("expecttest"):
        missing("expecttest is not installed")
    job = run_suite(4, "direct", "cpu", files=suite_files("pytorch", ["upstream"]), limit=240, **LOCAL_GLOO)
    assert int(re.search(r"(\d+) passed", job.stdout)[1]) >= 106


@pytest.fixture(scope="module")
def scenarios(device):
    return run([sys.executable, "-m", "tests.jobs.pytorch.scenarios", device, *SCENARIOS], 400, **LOCAL_GLOO)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenario(scenarios, name):
    assert f"{name} [0, 0, 0]" in scenarios.stdout.splitlines(), scenarios.stdout + scenarios.stderr


def test_the_scenarios_that_need_a_gpu():
    require_gpu()
    names = "ended_receives_leave_no_entries", "too_many_messages", "a_graph_outlives_its_process_group"
    job = run([sys.executable, "-m", "tests.jobs.pytorch.scenarios", "cuda", *names], 200, **LOCAL_GLOO)
    assert job.stdout.splitlines() == [f"{name} [0, 0, 0]" for name in names], job.stdout + job.stderr


@pytest.fixture
def script(tmp_path):
    def write(program):
        (path := tmp_path / "program.py").write_text(textwrap.dedent(program))
        return path

    return write


@pytest.mark.parametrize("is_ordered", [True, False])
def test_the_checker_follows_a_cpu_message_and_the_tracer_shows_it(script, tmp_path, is_ordered):
    program = f"""
    import torch, torch.distributed as dist, pyshmem as shmem, pyshmem.torch
    dist.init_process_group("pyshmem")
    x, token = shmem.zeros(4), torch.ones(1)
    if dist.get_rank():
        dist.recv(token, 0)
        x.sum()
    else:
        {is_ordered} or dist.send(token, 1)
        shmem.put(x, 1.0, 1)
        shmem.quiet()
        {is_ordered} and dist.send(token, 1)
    shmem.barrier_all()
    dist.destroy_process_group()
    """
    trace = tmp_path / "trace.json"
    job = run([*torchrun(2), script(program)], PYTHONPATH=PYTHONPATH, PYSHMEM_CHECK=1, PYSHMEM_TRACE=trace)
    assert (job.returncode == 0, "RaceError" not in job.stderr) == (is_ordered, is_ordered), job.stderr
    assert not is_ordered or "post_message" in trace.read_text()


def test_a_killed_rank_ends_the_job_with_its_name(device, script, tmp_path):
    program = f"""
    import os, pathlib, time, torch, torch.distributed as dist, pyshmem.torch
    dist.init_process_group("pyshmem")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8, device="{device}"))
    for step in range(100):
        loss = model(torch.ones(8, device="{device}")).sum()
        if (step, dist.get_rank()) == (3, 1):
            pathlib.Path("{tmp_path}/killed").touch()
            os.kill(os.getpid(), 9)
        loss.backward()
    """
    job = run([*torchrun(2), script(program)], PYTHONPATH=PYTHONPATH)
    (tmp_path / "ended").touch()
    assert job.returncode and job.stderr.startswith("pyshmem: PE 1 was killed by SIGKILL"), job.stderr
    assert os.path.getmtime(tmp_path / "ended") - os.path.getmtime(tmp_path / "killed") < PROMISED_SECONDS


def test_a_failing_rank_does_not_wait_for_its_calls_in_finally(script):
    program = """
    import torch, torch.distributed as dist, pyshmem.torch
    dist.init_process_group("pyshmem")
    group = dist.new_group()
    try:
        if dist.get_rank():
            dist.all_reduce(torch.ones(1), group=group, async_op=True)
            1 / 0
        dist.barrier()
    finally:
        dist.destroy_process_group()
    """
    job = run([*torchrun(2), script(program)], 60, PYTHONPATH=PYTHONPATH)
    assert job.returncode and job.stderr.startswith("pyshmem: PE 1 ended with ZeroDivisionError"), job.stderr
    assert job.stderr.count("pyshmem: PE 1 ended") == 1, job.stderr


@pytest.mark.parametrize("wait", ["dist.barrier()", "dist.recv(torch.ones(1), 1)"])
def test_a_rank_that_exits_with_a_call_pending_leaves_no_other_waiting(script, wait):
    program = f"""
    import sys, torch, torch.distributed as dist, pyshmem.torch
    dist.init_process_group("pyshmem")
    group = dist.new_group()
    if dist.get_rank():
        dist.all_reduce(torch.ones(1), group=group, async_op=True)
        sys.exit(3)
    {wait}
    """
    job = run([*torchrun(2), script(program)], 60, PYTHONPATH=PYTHONPATH)
    cause = "exited with status 3" if sys.version_info >= (3, 12) else "(left the job|.* destroyed)"
    assert job.returncode and re.search(f"(PE|rank) 1 {cause}", job.stderr.splitlines()[0]), job.stderr


def test_the_name_alone_is_enough_under_spawn_and_pending_calls_finish_at_exit(script, tmp_path):
    program = f"""
    import sys, torch, torch.distributed as dist

    def main(rank):
        assert "pyshmem" not in sys.modules
        dist.init_process_group("pyshmem", "file://{tmp_path}/store", rank=rank, world_size=2)
        work = dist.all_reduce(x := torch.ones(1 << 20), async_op=True)
        if rank:
            print(work.wait(), x.unique().item(), flush=True)

    if __name__ == "__main__":
        torch.multiprocessing.spawn(main, nprocs=2)
    """
    job = run([sys.executable, script(program)], PYTHONPATH=PYTHONPATH)
    assert (job.returncode, job.stdout) == (0, "True 2.0\n"), job.stderr


@pytest.mark.parametrize("ending", ["dist.destroy_process_group()", "pass"])
def test_cancelling_a_listening_threads_receive_does_not_fail_the_job(script, ending):
    program = f"""
    import threading, time, torch, torch.distributed as dist, pyshmem.torch
    dist.init_process_group("pyshmem")
    if dist.get_rank() == 0:
        threading.Thread(target=dist.group.WORLD.recv([torch.ones(1)], 0, 0).wait, daemon=True).start()
    time.sleep(0.2 + dist.get_rank())
    {ending}
    """
    job = run([*torchrun(2), script(program)], 60, PYTHONPATH=PYTHONPATH)
    assert not job.returncode and "was destroyed before" in job.stderr, job.stderr
