"""How the soak's jobs have really ended, set against what was told and what was recorded."""

from collections import Counter

from tests.lab.rig import machine
from tests.lab.rig.batch import history

# Neither a scheduler nor gpuclaim gives these of its own accord.
STATUSES = (0, 0, 0, 0, 3, 7, 42)
UNKNOWN = 125


def recording(work):
    """Returns a script that runs `work`, and notes its status in the workload's folder."""
    return f"""note=$5/${{SGE_TASK_ID-$SLURM_ARRAY_TASK_ID}}.status; : >"$note"
{work}
status=$?; echo $status >"$note"; exit $status"""


def true_status(job):
    """Returns the highest status of the job's scripts, or None if any did not get to its end."""
    noted = [machine.text_of(path).strip() for path in job.folder.glob("*.status")]
    return max(map(int, noted)) if len(noted) == job.tasks and all(noted) else None


def is_truthful(told, true, was_struck):
    """A job that was struck may have been cut short even after its script's last line."""
    if true is not None and told == true:
        return True
    if was_struck:
        return told not in STATUSES
    return true is None and told not in (*STATUSES, None, UNKNOWN)


def missing_from_history(jobs):
    """Returns a job and a host for each run that had GPUs there, and has no line."""
    claims = {(line["job"], line["host"], line["start"]) for line in history()}
    lines = Counter((job.partition(".")[0], host) for job, host, _ in claims)
    runs = Counter(
        (report.environment.get("SLURM_JOB_ID", job.id), report.host)  # Each task has its own.
        for job in jobs
        for report in (job.reports() if job.size else ())
    )
    return list((runs - lines).elements())
