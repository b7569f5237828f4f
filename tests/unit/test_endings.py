"""What the schedulers' records mean for a job's status."""

import pytest

from gpuclaim.schedulers.sge.watch import parse_accounts
from gpuclaim.schedulers.slurm.watch import ending_of
from gpuclaim.schedulers.watch import CANCELLED, Ending, of_tasks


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


def account(failed, status, seconds=1, task="undefined"):
    lines = [f"taskid  {task}", f"failed  {failed}", f"exit_status  {status}"]
    return "\n".join(["=" * 62, *lines, f"ru_wallclock  {seconds}s", ""])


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
    assert parse_accounts(text, time_limit=60).get("") == ending


def test_an_array_has_its_highest_status_and_names_a_task_that_was_cut_short():
    endings = {"1": Ending(0), "2": Ending(3), "10": CANCELLED}
    assert of_tasks(endings) == (3, "ended, but 2 of its 3 tasks did not succeed: 10 was cancelled")
