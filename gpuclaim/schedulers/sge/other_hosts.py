"""What the prolog does about a parallel job's other hosts."""

import contextlib
import os
import pwd
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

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
from gpuclaim.schedulers.sge.qmaster import RemoteJob
from gpuclaim.schedulers.sge.request import BY_UUID, FLAGS_VARIABLE, QUEUES_VARIABLE, Granted

_MOST_AT_ONCE, _MOST_NAMED = 128, 3
_LONGEST_WAIT, _QUICK_REFUSAL = 600, 30
_RETRY_INTERVAL, _DELETION_INTERVAL = 5, 10
_NO_HOOK = "no hook"
_SHOW_CLAIM = (
    'echo "gpuclaim-claim=$GPUCLAIM_CLAIM devices=$CUDA_VISIBLE_DEVICES'
    f' fault=${{GPUCLAIM_FAULT-{_NO_HOOK}}}"'
)


class NoShepherdHookError(SetUpError):
    """A host of the job's cannot give its tasks any GPUs."""

    def __init__(self, host: str) -> None:
        super().__init__(
            f"the job was also granted GPUs on other hosts, and {host} has no shepherd hook; "
            "have an admin run `gpuclaim install sge`, or use a parallel environment that stays "
            "on one host"
        )


class OtherHosts:
    """Runs a short task on each host, whose shepherd hook then claims the job's GPUs there.

    A host that is slow, or breaks off, is waited for. If the job were requeued while it had a task
    there, that execd would never take the job again, and it would stay in state Rt.
    """

    def __init__(self, job: JobClaim, granted: Sequence[Granted], programs: Programs) -> None:
        self._job, self._granted, self._programs = job, granted, programs
        self._deadline, self._deleted = Deadline(_LONGEST_WAIT), threading.Event()

    def claim(
        self, hosts: Sequence[str], optional: Sequence[str], flags: Sequence[str]
    ) -> dict[str, str]:
        """Returns the CUDA_VISIBLE_DEVICES of each host. Either all or none of those are UUIDs.

        An `optional` host is left out if it has no shepherd hook. So is any that has not answered
        when the job is deleted, since the shepherd kills a job only once its prolog is over.
        """
        devices = self._on_each(hosts, optional, flags)
        by_index = [host for host, names in devices.items() if names and "-" not in names]
        if by_index and any("-" in names for names in devices.values()):
            devices |= self._on_each(by_index, (), [*flags, BY_UUID])
        return devices

    def _on_each(
        self, hosts: Sequence[str], optional: Sequence[str], flags: Sequence[str]
    ) -> dict[str, str]:
        devices = {}

        def try_host(host: str) -> GpuClaimError | None:
            try:
                devices[host] = self._run_task(host, flags, host in optional)
            except GpuClaimError as error:
                is_spared = host in optional and isinstance(error, NoShepherdHookError)
                return None if is_spared or self._deleted.is_set() else error
            return None

        with ThreadPoolExecutor(_MOST_AT_ONCE) as threads:
            tries = [threads.submit(try_host, host) for host in hosts]
            while wait(tries, _DELETION_INTERVAL).not_done:
                self._look_for_deletion()
        errors = [error for each in tries if (error := each.result())]
        if refusal := next((error for error in errors if isinstance(error, RequestError)), None):
            raise refusal
        if errors:
            more = [f"{len(errors) - _MOST_NAMED} more failed"] if errors[_MOST_NAMED:] else []
            raise OtherHostError("; ".join([*map(str, errors[:_MOST_NAMED]), *more]))
        return devices

    def _look_for_deletion(self) -> None:
        with contextlib.suppress(SchedulerError):
            deadline = Deadline(_DELETION_INTERVAL)
            remote = RemoteJob(self._job.job, deadline, self._programs.variables())
            if remote.is_deleted(self._job.user):
                self._deleted.set()

    def _run_task(self, host: str, flags: Sequence[str], may_lack_claim: bool) -> str:
        job = self._job
        number, _, task = job.job.partition(".")
        prefix = [*_as_user(job.user or ""), "env", f"JOB_ID={number}", f"SGE_TASK_ID={task}"]
        queues = "/".join(f"{row.queue}:{row.slots}" for row in self._granted if row.host == host)
        qrsh = ["qrsh", "-inherit", "-nostdin", "-noshell", "-cwd"]
        qrsh += ["-v", f"{QUEUES_VARIABLE}={queues}", "-v", f"{FLAGS_VARIABLE}={'/'.join(flags)}"]
        if (output := job.details.output) and not output.startswith("/dev/"):
            qrsh += ["-v", job_files.output_variable(output)]
        qrsh += [host, "/bin/sh", "-c", _SHOW_CLAIM]
        may_have_task = False
        while True:
            quick = Deadline(_QUICK_REFUSAL)
            try:
                done = self._programs.run(qrsh, self._deadline, prefix, self._deleted)
            except SchedulerError as error:
                raise SchedulerError(f"{host} started no task: {error}") from None
            shown = re.search(r"(?m)^gpuclaim-claim=(\S*) devices=(\S*) fault=(.*)", done.stdout)
            # qrsh gives up after a minute. Its task may then still come, and take the only slot.
            may_have_task |= not quick.left or done.returncode < 0 or "read error" in done.stderr
            if shown or "gpuclaim: " in done.stderr or not may_have_task:
                break
            if self._deleted.wait(_RETRY_INTERVAL) or not self._deadline.left:
                break
        if shown and shown[1].startswith(f"sge-{job.job}-"):
            return shown[2]
        if shown and may_lack_claim and not shown[3]:
            return ""
        if shown and shown[3] in ("", _NO_HOOK):
            raise NoShepherdHookError(host)
        said = " ".join((shown[3] if shown else done.stderr or done.stdout).split())[:2000]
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
