"""Each scheduler's signs of life, on a made-up /proc."""

import os

import pytest

from gpuclaim import schedulers
from gpuclaim.base import processes
from gpuclaim.base.processes import Process, ProcessId
from gpuclaim.claims.record import JobClaim, SchedulerDetails
from gpuclaim.schedulers import liveness
from gpuclaim.schedulers.liveness import ALIVE, DEAD, IN_DOUBT
from gpuclaim.schedulers.sge import job_files
from gpuclaim.schedulers.slurm.slurmd import Slurmd
from tests.unit.nodes import NO_SUCH_PID

ALICE, BOB, GROUP = 4_000_001, 4_000_002, 20001
OWNER = ProcessId(NO_SUCH_PID, 100)
SGE_JOB = JobClaim("sge", "7.1", OWNER, user=str(ALICE), details=SchedulerDetails(group_id=GROUP))
SLUID = "sEKNKTV3WPV500"
SLURM_JOB = JobClaim("slurm", "7", OWNER, user=str(ALICE), details=SchedulerDetails(sluid=SLUID))


class Proc:
    """The files of each process, by pid."""

    def __init__(self):
        self.files = {}

    def add(self, name, pid=None, start=200, uid=0, groups="", parent=None, **files):
        pid = pid or NO_SUCH_PID + len(self.files) + 1
        fields = ["S", parent.id.pid if parent else 0, *[0] * 15, 1, 0, start]
        stat = f"{pid} ({name}) {' '.join(map(str, fields))}"
        status = f"\nUid: {uid}\nGroups: {groups}\n"
        self.files[pid] = {"comm": f"{name}\n", "stat": stat, "status": status, **files}
        return Process.find(pid)


@pytest.fixture
def proc(monkeypatch):
    made = Proc()
    monkeypatch.setattr(processes, "_read", lambda pid, name: made.files.get(pid, {}).get(name, ""))
    monkeypatch.setattr(processes, "pids", lambda: list(made.files))
    monkeypatch.setattr(liveness, "_last_orphans", {})
    made.add("init", pid=1)
    return made


def judge(claim):
    jobs = schedulers.liveness_for(claim.scheduler)
    assert jobs.is_dead(claim) == (jobs.judge(claim) == DEAD)
    return jobs.judge(claim)


@pytest.mark.parametrize("claim", [SGE_JOB, SLURM_JOB, SGE_JOB._replace(scheduler="later")])
def test_a_claim_lives_with_its_owner_but_not_over_a_reboot(proc, claim):
    proc.add("owner", *OWNER)
    assert judge(claim._replace(boot=processes.boot_id())) == ALIVE
    assert judge(claim._replace(boot="an earlier boot")) == DEAD


def test_a_later_user_of_the_shepherds_pid_is_no_sign_of_life(proc):
    proc.add("sge_shepherd", OWNER.pid, start=OWNER.start + 1)
    assert judge(SGE_JOB) == DEAD


def test_an_orphan_with_the_group_id_keeps_a_grid_engine_claim(proc):
    proc.add("python", uid=ALICE, groups=f"100 {GROUP}")
    assert judge(SGE_JOB) == ALIVE


def test_the_group_id_means_nothing_on_an_older_process(proc):
    proc.add("python", start=OWNER.start - 1, groups=GROUP)
    assert judge(SGE_JOB) == DEAD


@pytest.mark.parametrize(("uid", "expected"), [(0, DEAD), (ALICE, ALIVE)])
def test_the_group_id_means_nothing_under_another_real_shepherd(proc, uid, expected):
    proc.add("python", groups=GROUP, parent=proc.add("sge_shepherd", uid=uid))
    assert judge(SGE_JOB) == expected


def test_under_hidepid_only_ones_own_job_can_be_seen_to_be_over(proc):
    del proc.files[1]
    assert judge(SGE_JOB) == IN_DOUBT
    assert judge(SGE_JOB._replace(user=processes.user_name(os.geteuid()))) == DEAD


@pytest.mark.parametrize(
    ("name", "details", "expected"),
    [
        ("slurmstepd", {"cmdline": "slurmstepd: [7.0]"}, ALIVE),
        ("slurmstepd", {"cmdline": "slurmstepd: [77.0]"}, IN_DOUBT),
        ("slurmstepd", {"cmdline": "slurmstepd: [7.0]", "uid": BOB}, IN_DOUBT),
        ("python", {"cgroup": "3:freezer:/slurm/uid_1/job_7/step_0"}, ALIVE),
        ("python", {"cgroup": "3:freezer:/slurm/uid_1/job_77/step_0"}, IN_DOUBT),
        ("python", {"cgroup": "3:freezer:/slurm_node1/uid_1/job_7"}, ALIVE),
        ("python", {"cgroup": "0::/system.slice/slurmstepd.scope/job_7/step_0/user"}, ALIVE),
        ("python", {"cgroup": "0::/system.slice/n1_slurmstepd.scope/job_7/step_0/user"}, ALIVE),
        ("python", {"cgroup": f"0::/system.slice/slurmstepd.scope/{SLUID}/step_0/user"}, ALIVE),
        ("python", {"cgroup": "0::/system.slice/slurmstepd.scope/s0000000000000/user"}, IN_DOUBT),
        ("python", {"cgroup": "0::/user.slice/user@5.service/slurmstepd.scope/job_7"}, IN_DOUBT),
        ("python", {"environ": "SLURM_JOB_ID=7\0", "uid": ALICE}, ALIVE),
        ("python", {"environ": "SLURM_JOB_ID=7\0", "uid": BOB}, IN_DOUBT),
    ],
)
def test_what_shows_that_a_slurm_job_is_alive(proc, name, details, expected):
    proc.add(name, **details)
    assert judge(SLURM_JOB) == expected


def test_the_slurm_step_that_lasts_the_job_is_preferred(proc):
    proc.add("slurmstepd", cmdline="slurmstepd: [7.0]")
    extern = proc.add("slurmstepd", cmdline="slurmstepd: [7.extern]")
    assert schedulers.liveness_for("slurm").find(SLURM_JOB) == (extern.id, True)


def test_the_claim_of_a_scheduler_that_only_a_later_release_knows_is_kept(proc):
    assert judge(SGE_JOB._replace(scheduler="later")) == IN_DOUBT


def test_a_process_is_traced_to_its_job(proc, root):
    job_files.write(SGE_JOB, {"A": "b"})
    step = proc.add("slurmstepd", cmdline="slurmstepd: [8.batch]")
    assert schedulers.job_of(proc.add("python", groups=GROUP)) == "7.1"
    assert schedulers.job_of(proc.add("python", parent=step)) == "8"
    assert schedulers.job_of(proc.add("python")) is None


def test_an_orphan_under_a_sluid_is_traced_through_a_step_of_its_job(proc):
    scope = f"0::/system.slice/slurmstepd.scope/{SLUID}"
    proc.add("slurmstepd", cmdline="slurmstepd: [8.batch]", cgroup=f"{scope}/step_batch/slurm")
    assert schedulers.job_of(proc.add("python", cgroup=f"{scope}/step_batch/user")) == "8"


def test_slurmd_is_told_from_its_forks_and_from_namesakes(proc, monkeypatch):
    line, joined = "slurmd\0-N\0node1\0", []
    monkeypatch.setattr("gpuclaim.base.files.append", lambda path, _: joined.append(path))
    proc.add("python", os.getpid())
    proc.add("slurmd", start=300, cmdline=line, cgroup="0::/fork")
    proc.add("slurmd", start=100, cmdline=line, cgroup="0::/daemon")
    proc.add("slurmd", start=50, cmdline="slurmd\0-G\0-N\0node1\0")
    proc.add("slurmd", start=50, cmdline="")  # It has ended, and is not yet reaped.
    proc.add("slurmd", start=50, uid=ALICE, cmdline="slurmd\0")
    Slurmd.only_one(None, None).take_in_this_process()
    assert joined == ["/sys/fs/cgroup/daemon/cgroup.procs"]
    proc.add("slurmd", cmdline="slurmd\0-N\0node2\0")
    assert Slurmd.only_one(None, None) is None
