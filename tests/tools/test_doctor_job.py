"""`pyshmem doctor --job` on sound and faulty networks, and its report for jobs too large to start."""

import json
import re
import sys
import textwrap

import pytest

from pyshmem._tools.cli import main
from pyshmem._tools.doctor import report
from pyshmem._tools.doctor.job import findings, schedule
from pyshmem._tools.doctor.job.records import FAULTS, Exchange, Progress, Record, Timing
from tests.network.fake_device.build import nic
from tests.support import PYTHONPATH, ROOT, run, run_job, snippets, whole, with_whole
from tests.support.nvrtc import compile_source
from tests.support.suites import DC, TWO_HOSTS

gpu, job = snippets.gpu, snippets.job

KERNELS = ROOT / "pyshmem/_tools/doctor/job/exchange.cu"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
ROUTES = {"verbs": {}, "mlx5": {"PYSHMEM_NETWORK": "mlx5"}, "dc": {"PYSHMEM_NETWORK": "mlx5", **DC}}
TWO_RAILS = ("mlx5_0", "mlx5_1")


class Outcome:
    def __init__(self, result, file):
        self.status, self.page, self.stderr = result.returncode, result.stdout, result.stderr
        assert file.exists(), result.stderr
        self.text = file.read_text()
        self.document = json.loads(self.text)
        assert self.document["passed"] == (self.status == 0), self.page + self.stderr

    def found(self, section, status):
        """The findings' details and fixes, by name."""
        return {
            each["name"]: f"{each['detail']}\n{each['fix']}"
            for each in self.document["findings"]
            if (each["section"], each["status"]) == (section, status)
        }

    @property
    def failures(self):
        return self.found("Checks", "failed")


@pytest.fixture
def doctor(job, tmp_path):
    """Runs the command on `n` PEs, each of which first runs `prelude`."""

    def start(n, *options, prelude="", **env):
        file = tmp_path / "report.json"
        program = [
            'rank = int(os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK", 0))',
            textwrap.dedent(prelude),
            "from pyshmem._tools.cli import main",
            f"sys.exit(main({['doctor', '--job', '--output', str(file), *options]!r}))",
        ]
        return Outcome(job(n, "\n".join(program), **NO_GPU | env), file)

    return start


def test_a_job_under_the_launcher(tmp_path):
    file, secrets = tmp_path / "report.json", {"PYSHMEM_UPLOAD_PASSWORD": "hunter2", "TOKEN": "hunter2"}
    command = ["-m", "pyshmem", "doctor", "--job", "--output", file]
    outcome = Outcome(run_job(3, *command, **TWO_HOSTS, **NO_GPU, **secrets, PYSHMEM_NETWORK="fabric"), file)
    (warning,) = outcome.stderr.splitlines()
    assert outcome.status == 0 and "_PASSWORD' is not a setting" in warning and "hunter2" not in warning
    assert outcome.page.endswith(f"The job works. To report a problem, attach {file}.\n")
    assert outcome.page.count("3 PEs on 2 hosts") == 1
    assert list(outcome.found("Checks", "ok")) == ["init", "host calls"]
    assert list(outcome.found("Checks", "absent")) == ["kernels"]
    pes = outcome.found("PEs", "ok")
    assert "provider tcp" in pes["PE 0"] and "direct within its host, fabric between hosts" in pes["PE 0"]
    assert "route: fabric between hosts" in pes["PE 2"]
    assert "by fabric within one machine, so this is no measure of a network" in outcome.text
    assert "PYSHMEM_NETWORK=fabric" in outcome.page and "hunter2" not in outcome.text + outcome.page


@whole
@pytest.mark.parametrize("route", ROUTES)
def test_two_rails_under_adaptive_routing(doctor, route):
    prelude = """
        from pyshmem._tools.doctor.job import stages
        init = stages._init

        def init_and_tell(*arguments):
            init(*arguments)
            os.write(2, b"secret %d\\n" % stages.current_job().topology.secret)

        stages._init, stages._MIN_TRIALS = init_and_tell, 1
    """
    outcome = doctor(4, prelude=prelude, **nic("adaptive", names=TWO_RAILS), **TWO_HOSTS, **ROUTES[route])
    assert outcome.status == 0, outcome.page
    assert [pe["nic"] for pe in outcome.document["pes"]] == ["mlx5_0:1", "mlx5_1:1"] * 2
    assert [pe["exchanges"]["host calls"]["timing"]["peer"] for pe in outcome.document["pes"]] == [2, 3, 0, 1]
    assert "with 3 peers" in outcome.found("Checks", "ok")["host calls"]
    secret = int(re.search(r"secret (\d+)", outcome.stderr)[1])
    assert str(secret) not in outcome.text and f"{secret:x}" not in outcome.text


def test_a_flag_that_overtakes_its_data_is_found(doctor):
    outcome = doctor(2, "--transport", "mlx5", prelude="shmem.fence = lambda: None", **nic("adaptive"))
    assert re.match(
        r"a flag arrived before its data\nbetween PE \d on .* mlx5_0:1 and PE", outcome.failures["host calls"]
    )
    assert outcome.text.count('"failed"') == 1 and "Fix: Choose a PYSHMEM_SERVICE_LEVEL" in outcome.page


@whole
def test_wrong_data_is_found(doctor):
    prelude = """
        if rank == 1:
            shmem.put_nbi = lambda *_: None
        if rank == 2:
            shmem.atomic_fetch_add = lambda *_: 0
    """
    outcome = doctor(3, "--json", prelude=prelude)
    assert json.loads(outcome.page) == outcome.document and outcome.status == 1
    faults = [pe["exchanges"]["host calls"]["faults"] for pe in outcome.document["pes"]]
    assert faults == [{}, {"get": [2]}, {"put": [1], "atomic": [0]}]


def test_an_init_that_fails_on_one_pe_and_text_that_stays_text(doctor):
    prelude = """
        import socket
        socket.gethostname = lambda: "node\\x1b[2J\\nok"
        os.environ["PYSHMEM_NIC"] = "$(id)\\x1b[0m\\udcff" if rank else "mlx5_0"
    """
    outcome = doctor(2, "--transport", "verbs", prelude=prelude, **nic())
    assert outcome.failures["init"].startswith("PE 1 on node\\x1b[2J\\nok: TransportError: ")
    assert outcome.failures["init"].count("this host's ports are mlx5_0:1") == 1
    assert "PE 1: PYSHMEM_NIC='$(id)\\x1b[0m\\udcff'" in outcome.page
    assert "\x1b" not in outcome.page + outcome.text and "The job has failed." in outcome.page
    assert outcome.document["pes"][1]["settings"]["PYSHMEM_NIC"] == "$(id)\x1b[0m\udcff"


@whole
@pytest.mark.parametrize("route", ROUTES)
def test_isolated_rails(doctor, route):
    device = nic("isolated-rails", names=TWO_RAILS)
    outcome = doctor(4, "--timeout", "5", **device, **TWO_HOSTS, **ROUTES[route])
    assert re.match("PEs 0, 1, 2, 3: .* isolated.* PYSHMEM_NIC=mlx5_", outcome.failures["init"])


@whole
@pytest.mark.parametrize("route", ROUTES)
def test_a_port_that_fails_part_way(doctor, route):
    transport = "verbs" if route == "verbs" else "mlx5"
    outcome = doctor(2, "--transport", transport, "--timeout", "10", **nic("fail-after=300"), **ROUTES[route])
    assert re.search(r"TransportError: .* failed: .* was sending to PE \d", outcome.failures["host calls"])
    assert "The job has failed." in outcome.page


@whole
def test_a_nic_that_loses_writes(doctor):
    outcome = doctor(2, "--transport", "verbs", "--timeout", "10", **nic("lost-writes"))
    assert "data was lost or damaged" in outcome.failures["host calls"]


@whole
def test_a_pe_that_is_stuck(doctor):
    prelude = """
        from pyshmem._tools.doctor import job
        job._SLACK_SECONDS = 1
        if rank:
            shmem.get = lambda *_: time.sleep(100)
    """
    outcome = doctor(2, "--timeout", "1", prelude=prelude)
    assert "waiting for PE 1" in outcome.text and "nothing happened for 3 s" in outcome.failures["host calls"]
    assert "The job has failed." in outcome.page


@pytest.mark.parametrize("pe", with_whole([0], [1]))
def test_a_pe_that_dies_in_init_leaves_a_report(doctor, pe):
    outcome = doctor(2, prelude=f"if rank == {pe}: shmem.init = lambda **_: os.kill(os.getpid(), 9)")
    assert outcome.failures["init"].startswith("the job ended during this stage")
    assert len(outcome.document["pes"]) == 2


def test_a_core_that_does_not_load(doctor):
    outcome = doctor(None, prelude="sys.modules['pyshmem._core'] = None")
    assert re.search("no compiled core.*\nRun `pyshmem doctor`", outcome.failures["start"])


def test_one_pe_and_a_file_that_cannot_be_written(tmp_path):
    command = [sys.executable, "-m", "pyshmem", "doctor", "--job", "--output", tmp_path / "absent/report"]
    result = run(command, PYTHONPATH=PYTHONPATH, **NO_GPU)
    assert result.returncode == 1 and "cannot be written (No such file or directory)" in result.stderr
    assert "mpirun -n 16 pyshmem doctor --job" in result.stdout and result.stdout.endswith("The job works.\n")


def test_output_needs_job(capsys):
    with pytest.raises(SystemExit):
        main(["doctor", "--output", "report.json"])
    assert "--output needs --job" in capsys.readouterr().err


@whole
def test_the_kernels_compile():
    source = KERNELS.read_text()
    assert compile_source(source).count("Compiling entry function") == 2
    assert f"enum Fault {{ {', '.join(f'k{kind.title()}' for kind in FAULTS)}, kFaults }}" in source


def test_the_python_around_the_kernels(doctor):
    prelude = """
        from tests.tools import fake_cupy
        fake_cupy.install()
        fake_cupy.reported_faults[0] = rank
    """
    outcome = doctor(2, prelude=prelude)
    assert list(outcome.failures) == ["kernels"]
    assert re.match("a flag arrived before its data\nbetween PE 1 .* and PE 0 ", outcome.failures["kernels"])
    assert "GPU: Model at 0000:01:00.0" in outcome.found("PEs", "ok")["PE 1"]
    assert re.match(r"2.0 us .* 16 GB/s .* one block", outcome.found("Speed", "ok")["kernels"])


@pytest.mark.parametrize("route", ["direct", "fabric", "mlx5"])
def test_gpu_kernels(gpu, route, tmp_path):
    file = tmp_path / "report.json"
    env = {} if route == "direct" else {"PYSHMEM_NETWORK": route, **TWO_HOSTS}
    device = nic("mapped-uar") if route == "mlx5" else {}
    result = run_job(3, "-m", "pyshmem", "doctor", "--job", "--output", file, limit=240, **env, **device)
    print(result.stdout, result.stderr)
    outcome = Outcome(result, file)
    assert outcome.status == 0
    assert list(outcome.found("Checks", "ok")) == ["init", "host calls", "kernels"]
    assert all(" at " in pe["gpu"] for pe in outcome.document["pes"])
    assert "from one block" in outcome.text and f"carried by {route} within one machine" in outcome.text


LAYOUTS = {
    "one PE": [0],
    "one host": [0] * 8,
    "uneven": [0] * 5 + [5] + [6] * 3,
    "blocks": [pe // 8 * 8 for pe in range(1024)],
    "round robin": [pe % 128 for pe in range(1024)],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_pe_meets_every_host_and_rail_in_few_rounds(layout):
    hosts = LAYOUTS[layout]
    n, rails = len(hosts), schedule.rails(hosts, range(len(hosts)))
    shifts = schedule.shifts(hosts, rails)
    assert len(shifts) <= len(set(hosts)) + 4 * len(set(rails))
    for me in range(0, n, 1 + n // 50):

        def met(pes, me=me):
            others = [pe for pe in pes if pe != me]
            return {hosts[pe] for pe in others}, {(rails[pe], hosts[pe] == hosts[me]) for pe in others}

        assert met((me + shift) % n for shift in shifts) == met(range(n))
    timed = [pair for pairs in schedule.timed_pairs(hosts, rails) for pair in pairs.items()]
    if any(hosts):
        assert sorted(pe for pe, _ in timed) == list(range(n))
        assert all(hosts[pe] != hosts[peer] for pe, peer in timed)
    else:
        assert timed == [(0, 1 % n)]


def large_job(route="mlx5", port="mlx5_{}:1", link=""):
    progress = Progress(0)
    progress.stages = [findings.START, findings.INIT, findings.HOST, findings.FINALIZE]
    progress.records = []
    for pe in range(1024):
        record = Record(pe, f"node{pe // 8}", {}, host=pe // 8 * 8, machine=pe // 8 * 8)
        record.nic = link or port.format(pe % 8)
        record.link = link or f"{record.nic}, InfiniBand, LID {pe}"
        routes, timing = {findings.WITHIN: "direct", findings.BETWEEN: route}, Timing((pe + 8) % 1024, 3, 40)
        record.exchanges[findings.HOST] = Exchange(routes, 150, {}, timing)
        progress.records.append(record)
    return progress


def test_the_page_of_1024_pes_is_short(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    progress = large_job()
    progress.records[9].exchanges[findings.HOST].timing = Timing(17, 3, 10)
    page = report.page(findings.sections(progress), "")
    assert page.count("128 alike") == 8 and len(page.splitlines()) < 50
    assert "only 10 GB/s from PE 9 on node1 mlx5_1:1 to PE 17 on node2 mlx5_1:1" in page

    for record in progress.records:
        record.error, record.gpu = f"error {record.pe}", f"GPU {record.pe}"
        record.settings = {"PYSHMEM_NIC": record.gpu}
        record.local = [report.Finding("port", "failed", record.gpu)]
        record.exchanges[findings.HOST].faults = {kind: [0, 1, 2, 3] for kind in FAULTS}
    assert len(report.page(findings.sections(progress), "").splitlines()) < 170


@pytest.mark.parametrize(
    ("network", "carrier"),
    [
        ({}, "mlx5 between machines' RDMA ports; the NIC reads"),
        ({"route": "verbs"}, "verbs between machines' RDMA ports; a CPU thread posts"),
        ({"route": "verbs", "port": "rxe{}:1"}, "Soft-RoCE: software, not an RDMA NIC"),
        ({"route": "fabric", "link": "libfabric 2.5, provider tcp on eth0"}, "in software, not RDMA"),
    ],
)
def test_figures_say_what_carried_them(network, carrier):
    (finding,) = findings.sections(large_job(**network))["Speed"]
    assert carrier in finding.detail
