"""The prolog reads a job's request from execd's own file, and asks qstat on any doubt."""

import contextlib
import random
from pathlib import Path

import pytest

from gpuclaim.schedulers.sge import qstat_xml, spooled_job
from tests.lab.rig import machine
from tests.lab.rig.cell import SPOOL
from tests.lab.rig.machine import ALICE, BIN, run
from tests.lab.rig.runs import Workload

JOBS = SPOOL / "execd/node1/jobs"
pytestmark = pytest.mark.no_sensor
KINDS_OF_REQUEST = [
    [],
    ["-l", "gpu=0"],
    ["-l", "gpu=2"],
    ["-l", "g=2"],
    ["-l", "gpu"],
    ["-l", "gpu=0x2"],
    ["-l", "gpu=010"],
    ["-l", "gpu=1.0"],
    ["-l", "gpu=0.5"],
    ["-l", "gpu=0.0000001"],
    ["-l", "gpu=3", "-l", "g=1"],
    ["-l", "ngpu=3,h_rt=1:00:00,h_vmem=4G,hostname=node1"],
    ["-l", "gpu=1", "-soft", "-l", "arch=none"],
    ["-l", "gpu=1", "-q", "all.q", "-N", "a;b", "-ac", "k=v", "-binding", "env", "linear:1"],
    ["-l", "ngpu=0.3333333333", "-pe", "smp", "3"],
    ["-l", "gpu=1,ngpu=1", "-pe", "mpi", "2-4"],
    ["-l", "gpu=1", "-t", "7-70000:69993"],
    ["-l", "gpu=1", "-v", b"RAW=" + b"\x1b\xff\x01&]]><a>" * 2000],
]


def file_of(number, task):
    return JOBS / f"00/0000/{int(number):04}.{task}"


def assert_both_readers_agree(number, task=1):
    by_qstat = qstat_xml.decode(run("qstat", "-j", number, "-xml").stdout)
    by_file = spooled_job.decode(file_of(number, task).read_bytes(), int(number), task)
    assert by_file._replace(parallel=None, granted=()) == by_qstat
    assert by_qstat.owner == ALICE
    return by_qstat


@pytest.fixture
def hookless(cell):
    """A cell that also starts the jobs which the prolog would refuse."""
    cell.switch_off("prolog", "epilog")
    cell.define_consumables(capacity=99, gpu="JOB", ngpu="YES")
    return cell


def test_both_readers_agree_on_every_kind_of_request(hookless):
    jobs = [hookless.submit(*options, hold=True) for options in KINDS_OF_REQUEST]
    for job, options in zip(jobs, KINDS_OF_REQUEST, strict=True):
        tasks = (7, 70000) if "-t" in options else (1,)
        job.started(len(tasks))
        for task in tasks:
            found = assert_both_readers_agree(job.id, task)
            assert bool(found.requests) == bool(options)


def test_both_readers_agree_after_qalter(hookless):
    job = hookless.submit("-h", "-l", "gpu=1", hold=True)
    run("qalter", "-h", "U", "-l", "gpu=3,ngpu=2", job.id, user=ALICE)
    job.started()
    assert assert_both_readers_agree(job.id).requests_for("gpu")[0].amount == 3


def test_both_readers_agree_on_qrsh(hookless):
    work = Workload("hold")
    client = machine.start("qrsh", "-pty", "n", "-l", "gpu=2", *work.command, user=ALICE)
    try:
        found = assert_both_readers_agree(work.started().environment["JOB_ID"])
    finally:
        client.kill()
    assert found.requests_for("gpu")[0].amount == 2


def test_any_bytes_give_a_request_or_doubt(hookless):
    job = hookless.submit("-l", "gpu=2,h_rt=999", "-pe", "smp", "2", hold=True)
    job.started()
    real, chance = file_of(job.id, 1).read_bytes(), random.Random(0)

    def decode(content, number=job.id, task=1):
        with contextlib.suppress(ValueError):
            return spooled_job.decode(content, int(number), task)
        return None

    whole = decode(real)
    assert whole.requests_for("gpu")[0].amount == 2
    assert decode(real, task=2) is None
    assert decode(real, number=int(job.id) + 1) is None
    assert decode(real + b"\0") is None
    assert not any(decode(real[:length]) for length in range(len(real)))
    assert not any(decode(real[:16] + chance.randbytes(size)) for size in range(2000))
    for _ in range(5000):
        start, junk = chance.randrange(len(real)), chance.randbytes(chance.randrange(9))
        if found := decode(real[:start] + junk + real[start + chance.randrange(9) :]):
            assert len(found.requests) == len(whole.requests)


def test_a_job_starts_without_qstat(cell, driver):
    with machine.mounted("--bind", "/bin/false", Path("/usr/lib/gridengine/qstat").resolve()):
        report = cell.submit("-l", "gpu=2").started()
    assert driver.indices(report.bus_ids) == [0, 1]


@pytest.mark.parametrize("damage", ["rm", "truncate -s 999", "truncate -s +1"])
def test_qstat_is_asked_if_the_file_is_in_doubt(cell, driver, damage):
    prolog = machine.script(f"{damage} {JOBS}/*/*/* && exec {BIN}/gpuclaim-prolog")
    cell.set_queue(prolog=f"root@{prolog}")
    assert driver.indices(cell.submit("-l", "gpu=2").finish().bus_ids) == [0, 1]
