"""What the schedulers' records mean for a job's status."""

import pytest

from gpuclaim.schedulers.sge import watch
from gpuclaim.schedulers.slurm.watch import ending_of, from_old_sacct
from gpuclaim.schedulers.watch import CANCELLED, JobResult, of_tasks


@pytest.mark.parametrize(
    ("state", "code", "ending"),
    [
        ("COMPLETED", "0", (0, "")),
        ("FAILED", "768", (3, "")),
        ("FAILED", "3:0", (3, "")),
        ("FAILED", "0:9", (137, "was killed by SIGKILL")),
        ("FAILED", "11", (139, "was killed by SIGSEGV")),
        ("FAILED", "0", (1, "failed to start")),
        ("CANCELLED", "0", (1, "was cancelled")),
        ("TIMEOUT", "0", (124, "reached its time limit")),
        ("OUT_OF_MEMORY", "0", (1, "ran out of host memory")),
        ("COMPLETING", "0", None),
        ("REQUEUED", "256", None),
    ],
)
def test_slurms_states(state, code, ending):
    assert ending_of(state, code) == ending


def account(failed, status, seconds=1, **others):
    fields = {"taskid": "undefined", "granted_pe": "NONE", "failed": failed, **others}
    fields.update(exit_status=status, ru_wallclock=f"{seconds}s")
    return "".join(["=" * 62, *(f"\n{key}  {value}" for key, value in fields.items()), "\n"])


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        (account("0", "137"), (137, "")),
        (account("100 : assumedly after job", "139 (Segv)"), (139, "was killed by SIGSEGV")),
        (account("100 : assumedly after job", "137", 60), (124, "reached its time limit")),
        (account("37 : qmaster enforced h_rt", "137", 61), (124, "reached its time limit")),
        (account("37 : qmaster enforced h_rt", "137"), (137, "went over a limit, such as h_vmem")),
        (account("26 : opening input/output file", "0"), (1, "failed: opening input/output file")),
        (account("25 : rescheduling", "99") + account("0", "0"), (0, "")),
        (account("25 : rescheduling", "99"), None),
    ],
)
def test_grid_engines_accounts(text, ending):
    record = watch.parse_accounts(text, time_limit=60, only_masters=True).get("")
    assert (record and record.ending) == ending


def test_a_refusal_may_not_be_a_jobs_last_run():
    refused = account("30 : application error returned", "0")
    assert not watch.parse_accounts(refused, None, True)[""].is_last
    assert watch.parse_accounts(refused + account("0", "0"), None, True) == {"": ((0, ""), True)}


def test_a_parallel_jobs_task_does_not_pass_for_the_job_in_any_flavour():
    marked = account("0", "0", granted_pe="mpi", pe_taskid="1.node2")
    own = account("0", "3", granted_pe="mpi", pe_taskid="NONE")
    assert watch.parse_accounts(marked, None, False) == {}
    assert watch.parse_accounts(own + marked, None, False) == {"": ((3, ""), True)}
    assert not watch.parse_accounts(account("0", "0", granted_pe="mpi"), None, False)[""].is_last


def test_an_older_sacct_leaves_a_failures_status_in_doubt():
    assert from_old_sacct(JobResult(9)).status == 9
    assert "status 9 or 137" in from_old_sacct(JobResult(9)).reason
    assert [from_old_sacct(each) for each in (JobResult(0), CANCELLED)] == [JobResult(0), CANCELLED]


def test_an_array_with_an_unknown_task_is_no_success_and_fails_only_by_another():
    unknown = JobResult(None, "left no record")
    assert of_tasks({"1": JobResult(0), "2": unknown}) == (
        None,
        "has ended, but its task 2 left no record",
    )
    assert of_tasks({"1": JobResult(3), "2": unknown}).status == 3


def test_an_array_has_its_highest_status_and_names_a_task_that_was_cut_short():
    endings = {"1": JobResult(0), "2": JobResult(3), "10": CANCELLED}
    assert of_tasks(endings) == (
        3,
        "ended, but 2 of its 3 tasks did not succeed: task 10 was cancelled",
    )


@pytest.mark.parametrize(
    ("result", "state"),
    [
        (JobResult(124, "reached its deadline"), "timeout"),
        (JobResult(124), "failed"),
        (JobResult(1, "did not run, since job 7 did not succeed"), "cancelled"),
        (JobResult(1, "did not run, since its node lacks /home/alice"), "failed"),
    ],
)
def test_the_word_for_an_ending(result, state):
    assert result.state == state
