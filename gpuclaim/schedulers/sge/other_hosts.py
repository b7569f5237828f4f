"""What the prolog does about a parallel job's other hosts."""

import os
import pwd
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import (
    GpuClaimError,
    OtherHostError,
    RequestError,
    SchedulerError,
    SetUpError,
)
from gpuclaim.claims.record import JobClaim
from gpuclaim.schedulers.sge import job_files
from gpuclaim.schedulers.sge.programs import Programs
from gpuclaim.schedulers.sge.request import QUEUES_VARIABLE, Granted

_MOST_AT_ONCE, _MOST_NAMED = 128, 3
_SHOW_CLAIM = 'echo "gpuclaim-claim=$GPUCLAIM_CLAIM fault=$GPUCLAIM_FAULT"'


class NoShepherdHookError(SetUpError):
    """A host of the job's cannot give its tasks any GPUs."""

    def __init__(self, host: str) -> None:
        super().__init__(
            f"the job was also granted GPUs on other hosts, and {host} has no shepherd hook; "
            "have an admin run `gpuclaim install sge`, or use a parallel environment that stays "
            "on one host"
        )


def claim(
    job: JobClaim,
    hosts: Sequence[str],
    granted: Sequence[Granted],
    programs: Programs,
    deadline: Deadline,
    optional: Sequence[str],
) -> None:
    """Runs a short task on each host, whose shepherd hook then claims the job's GPUs there.

    An `optional` host is left out if it claims nothing, or has no shepherd hook.
    """

    def try_host(host: str) -> GpuClaimError | None:
        try:
            _run_first_task(job, host, granted, programs, deadline)
        except GpuClaimError as error:
            return None if host in optional and isinstance(error, NoShepherdHookError) else error
        return None

    with ThreadPoolExecutor(_MOST_AT_ONCE) as threads:
        errors = list(filter(None, threads.map(try_host, hosts)))
    if refusal := next((error for error in errors if isinstance(error, RequestError)), None):
        raise refusal
    if errors:
        more = [f"{len(errors) - _MOST_NAMED} more failed"] if len(errors) > _MOST_NAMED else []
        raise OtherHostError("; ".join([*map(str, errors[:_MOST_NAMED]), *more]))


def _run_first_task(
    job: JobClaim, host: str, granted: Sequence[Granted], programs: Programs, deadline: Deadline
) -> None:
    number, _, task = job.job.partition(".")
    prefix = [*_as_user(job.user or ""), "env", f"JOB_ID={number}", f"SGE_TASK_ID={task}"]
    queues = "/".join(f"{row.queue}:{row.slots}" for row in granted if row.host == host)
    qrsh = ["qrsh", "-inherit", "-nostdin", "-noshell", "-cwd", "-v", f"{QUEUES_VARIABLE}={queues}"]
    if (output := job.details.output) and not output.startswith("/dev/"):
        qrsh += ["-v", job_files.output_variable(output)]
    qrsh += [host, "/bin/sh", "-c", _SHOW_CLAIM]
    try:
        done = programs.run(qrsh, deadline, prefix)
    except SchedulerError as error:
        raise SchedulerError(f"{host} started no task: {error}") from None
    shown = re.search(r"(?m)^gpuclaim-claim=(\S*) fault=(.*)", done.stdout)
    if shown and shown[1].startswith(f"sge-{job.job}-"):
        return
    if shown and not shown[2]:
        raise NoShepherdHookError(host)
    said = " ".join((shown[2] if shown else done.stderr or done.stdout).split())[:2000]
    if shown or said.startswith("gpuclaim: "):
        raise SchedulerError(said.removeprefix("gpuclaim: "))
    raise SchedulerError(f"{host} started no task: {said or f'status {done.returncode}'}")


def _as_user(name: str) -> list[str]:
    """Returns the words that make a command run as the job's owner, as `qrsh -inherit` must."""
    try:
        user = pwd.getpwnam(name)
    except KeyError:
        raise SchedulerError(f"this host does not know the user {name}") from None
    if user.pw_uid == os.geteuid():
        return []
    if os.geteuid():
        raise RequestError("a job with GPUs on other hosts needs a prolog that runs as root@")
    identity = [f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--init-groups"]
    return ["setpriv", *identity, "env", f"HOME={user.pw_dir}"]


def reschedule(job: JobClaim, programs: Programs, deadline: Deadline) -> str:
    """Sends the job back to the queue. Returns why that is forbidden, or nothing.

    A prolog's exit status would do that too. But once qmaster has seen the job run, it would then
    keep the job off its other hosts for good, and make others with the same request wait.
    """
    said = programs.ask_qmaster(["qmod", "-f", "-rj", job.job], deadline)
    if "admin host" in said:
        return f"only an admin host can requeue such a job (`qconf -ah {os.uname().nodename}`)"
    return "an interactive job cannot be requeued" if "not restartable" in said else ""
