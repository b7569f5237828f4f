"""The real ledger and allocation, with real processes as owners and a model of the GPUs."""

import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.processes import Process, ProcessId
from gpuclaim.claims import allocation
from gpuclaim.claims.availability import Rules, assess
from gpuclaim.claims.choice import choose
from gpuclaim.claims.folder import RecordFolder
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.need import Need
from gpuclaim.claims.policies import Policy
from gpuclaim.claims.record import JobClaim, SchedulerDetails, decode_job_claim
from gpuclaim.node.gpus import GpuProcess
from tests.unit.nodes import gpu, node

GPUS = 4


def open_ledger(folder, on_end=lambda claim, ending, remove: remove()):
    def by_owner(claims):
        return [claim for claim in claims if not claim.owner.alive()]

    return Ledger(RecordFolder(str(folder), "claims", decode_job_claim), by_owner, on_end)


def claim(ledger, count, snapshot, owner, job="1.1"):
    def decide(gpus, others):
        return choose(Need(count), assess(gpus, others, Rules(0)), Policy("pci", {}))

    ledger.folder.prepare()
    return allocation.attempt(ledger, snapshot, decide, JobClaim("sge", job, owner), Deadline(30))


class Cluster(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp()
        self.jobs = []  # (process, claim, GPU numbers)
        self.outside_use = set()
        self.numbers = itertools.count(1)

    def teardown(self):
        for process, *_ in self.jobs:
            process.kill()
            process.wait()
        shutil.rmtree(self.folder)

    def snapshot(self):
        stranger = (GpuProcess(1, None),)
        return [gpu(n, processes=stranger * (n in self.outside_use)) for n in range(GPUS)]

    def take_job(self, position):
        return self.jobs.pop(position % len(self.jobs))

    @rule(count=st.integers(1, GPUS))
    def start_job(self, count):
        taken = self.outside_use.union(*(numbers for *_, numbers in self.jobs))
        free = [number for number in range(GPUS) if number not in taken]
        process = subprocess.Popen(["sleep", "600"])
        owner, job = Process.find(process.pid).id, f"{next(self.numbers)}.1"
        tried = claim(open_ledger(self.folder), count, self.snapshot, owner, job)
        chosen = [g.number for g in tried.decision.gpus]
        self.jobs.append((process, tried.claim, chosen))
        # Never a GPU that is taken, and never a refusal while enough are really free.
        assert chosen == (free[:count] if len(free) >= count else [])

    @precondition(lambda self: self.jobs)
    @rule(position=st.integers(0), files_lost=st.sets(st.integers(0, GPUS)))
    def crash(self, position, files_lost):
        """The owner dies, perhaps part way through adding or removing its files."""
        process, record, _ = self.take_job(position)
        process.kill()
        process.wait()
        for index, uuid in enumerate(record.uuids if record else ()):
            if index in files_lost:
                os.unlink(open_ledger(self.folder).folder.path(uuid, record.id))

    @precondition(lambda self: self.jobs)
    @rule(position=st.integers(0))
    def release(self, position):
        process, record, _ = self.take_job(position)
        if record:
            open_ledger(self.folder).end(record, Deadline(30))
            assert record.id not in [other.id for other in open_ledger(self.folder).live()]
        process.kill()
        process.wait()

    @rule(position=st.integers(0), junk=st.binary())
    def damage_a_record(self, position, junk):
        if paths := sorted(Path(self.folder).glob("claims/*")):
            paths[position % len(paths)].write_bytes(junk)

    @rule(number=st.integers(0, GPUS - 1))
    def outsider_comes_or_goes(self, number):
        self.outside_use ^= {number}

    @invariant()
    def the_live_claims_are_those_of_the_live_jobs_and_never_overlap(self):
        live = sorted(uuid for record in open_ledger(self.folder).live() for uuid in record.uuids)
        assert live == sorted({gpu(n).uuid for *_, numbers in self.jobs for n in numbers})


TestCluster = Cluster.TestCase
TestCluster.settings = settings(max_examples=40, stateful_step_count=30)


@pytest.mark.parametrize(("leaves_a_process", "expected"), [(True, 1), (False, 0)])
def test_a_claim_that_ends_during_the_probe_means_probing_again(
    tmp_path, leaves_a_process, expected
):
    me, folder, process = processes.current().id, str(tmp_path), (GpuProcess(1, None),)
    earlier = claim(open_ledger(folder), 1, lambda: node(2), me).claim
    before, after = ((), process) if leaves_a_process else (process, ())
    snapshots = iter([[gpu(0, processes=before), gpu(1)], [gpu(0, processes=after), gpu(1)]])

    def snapshot():
        open_ledger(folder).end(earlier, Deadline(30))
        return next(snapshots)

    assert claim(open_ledger(folder), 1, snapshot, me, "2.1").decision.gpus[0].number == expected


def test_of_two_processes_that_end_a_claim_one_reports_it(tmp_path):
    ended = []

    def on_end(claim, ending, remove):
        if remove():
            ended.append(claim)

    first, second = (open_ledger(tmp_path, on_end) for _ in range(2))
    record = claim(first, 2, lambda: node(2), processes.current().id).claim
    first.end(record, Deadline(30))
    second.end(record, Deadline(30))
    assert ended == [record]


@pytest.mark.parametrize("uuid", ["GPU-aa", "MIG-aa", "4f0e9a4e-aa"])
def test_a_device_with_any_kind_of_uuid_goes_to_one_claim(tmp_path, uuid):
    me, devices = processes.current().id, [gpu(0, uuid=uuid)]
    first = claim(open_ledger(tmp_path), 1, lambda: devices, me, "1.1").claim
    assert first.uuids == (uuid,)
    assert claim(open_ledger(tmp_path), 1, lambda: devices, me, "2.1").claim is None
    open_ledger(tmp_path).end(first, Deadline(30))
    assert list(tmp_path.glob("claims/*")) == []


def test_what_a_dead_owner_left_of_an_unfinished_claim_is_cleared(tmp_path):
    me, ledger = processes.current().id, open_ledger(tmp_path)
    ledger.folder.prepare()
    in_the_making = tmp_path / f"claims/draft@sge-2.1-{me.pid}-{me.start}"
    in_the_making.touch()
    (tmp_path / f"claims/draft@sge-1.1-{me.pid}-{me.start + 1}").touch()
    assert ledger.drop_dead(Deadline(30)) == []
    assert list(tmp_path.glob("claims/*")) == [in_the_making]


def test_a_claim_that_is_finished_while_it_is_judged_is_kept(tmp_path, monkeypatch):
    """A Slurm prolog owns its claim, and ends as soon as it has made it."""
    record = JobClaim("slurm", "7", ProcessId(41, 99), ("GPU-a",), created=1.0)
    ledger = Ledger(open_ledger(tmp_path).folder, lambda claims: [])
    ledger.folder.prepare()
    (tmp_path / f"claims/draft@{record.id}").touch()

    def finish_and_end(owner):
        open_ledger(tmp_path).add(record)
        return False

    monkeypatch.setattr(ProcessId, "alive", finish_and_end)
    ledger.drop_dead(Deadline(30))
    assert [kept.uuids for kept in ledger.read()] == [("GPU-a",)]


def test_a_version_1_record_opens_whole(tmp_path):
    (tmp_path / "claims").mkdir()
    for uuid in ("GPU-a", "GPU-b"):
        (tmp_path / "claims" / f"{uuid}@sge-7.2-41-99").write_text(
            '{"version": 1, "scheduler": "sge", "job": "7.2", "owner": [41, 99], '
            '"uuids": ["GPU-b", "GPU-a"], "user": "alice", "created": 1798186126.5, '
            '"boot": "b", "group_id": 20001, "shared": true}'
        )
    details = ("alice", 1798186126.5, "b", True, SchedulerDetails(group_id=20001))
    assert open_ledger(tmp_path).read() == [
        JobClaim("sge", "7.2", (41, 99), ("GPU-b", "GPU-a"), *details)
    ]


@pytest.mark.parametrize("content", [b"", b'{"version": 1, "uui', b"\xff\x00[", b'{"version": 99}'])
def test_a_damaged_record_still_has_its_job_and_its_gpus(content):
    claim = decode_job_claim("sge-7.1-40-900", ["GPU-a", "GPU-b"], content)
    assert (claim.job, claim.owner, claim.uuids) == ("7.1", (40, 900), ("GPU-a", "GPU-b"))
