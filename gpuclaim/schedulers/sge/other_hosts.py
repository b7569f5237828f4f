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
from gpuclaim.schedulers.sge.request import BY_UUID, FACTS_VARIABLE, QUEUES_VARIABLE, Granted

_MOST_AT_ONCE, _MOST_NAMED = 128, 3
_LONGEST_WAIT, _QUICK_REFUSAL = 600, 30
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

    A slow host is waited for. If the job were requeued while it had a task there, that execd would
    never take the job again, and it would stay in state Rt.
    """

    def __init__(self, job: JobClaim, granted: Sequence[Granted], programs: Programs) -> None:
        self._job, self._granted, self._programs = job, granted, programs
        self._deadline = Deadline(_LONGEST_WAIT)

    def claim(
        self, hosts: Sequence[str], optional: Sequence[str], facts: Sequence[str]
    ) -> dict[str, str]:
        """Returns the CUDA_VISIBLE_DEVICES of each host. Either all or none of those are UUIDs.

        An `optional` host is left out if it has no shepherd hook.
        """
        devices = self._on_each(hosts, optional, facts)
        by_index = [host for host, names in devices.items() if names and "-" not in names]
        if by_index and any("-" in names for names in devices.values()):
            devices |= self._on_each(by_index, (), [*facts, BY_UUID])
        return devices

    def _on_each(
        self, hosts: Sequence[str], optional: Sequence[str], facts: Sequence[str]
    ) -> dict[str, str]:
        devices = {}

        def try_host(host: str) -> GpuClaimError | None:
            try:
                devices[host] = self._run_task(host, facts, host in optional)
            except GpuClaimError as error:
                is_spared = host in optional and isinstance(error, NoShepherdHookError)
                return None if is_spared else error
            return None

        with ThreadPoolExecutor(_MOST_AT_ONCE) as threads:
            errors = list(filter(None, threads.map(try_host, hosts)))
        if refusal := next((error for error in errors if isinstance(error, RequestError)), None):
            raise refusal
        if errors:
            more = [f"{len(errors) - _MOST_NAMED} more failed"] if errors[_MOST_NAMED:] else []
            raise OtherHostError("; ".join([*map(str, errors[:_MOST_NAMED]), *more]))
        return devices

    def _run_task(self, host: str, facts: Sequence[str], may_lack_claim: bool) -> str:
        job = self._job
        number, _, task = job.job.partition(".")
        prefix = [*_as_user(job.user or ""), "env", f"JOB_ID={number}", f"SGE_TASK_ID={task}"]
        queues = "/".join(f"{row.queue}:{row.slots}" for row in self._granted if row.host == host)
        qrsh = ["qrsh", "-inherit", "-nostdin", "-noshell", "-cwd"]
        qrsh += ["-v", f"{QUEUES_VARIABLE}={queues}", "-v", f"{FACTS_VARIABLE}={'/'.join(facts)}"]
        if (output := job.details.output) and not output.startswith("/dev/"):
            qrsh += ["-v", job_files.output_variable(output)]
        qrsh += [host, "/bin/sh", "-c", _SHOW_CLAIM]
        is_slow = False
        while True:
            quick = Deadline(_QUICK_REFUSAL)
            try:
                done = self._programs.run(qrsh, self._deadline, prefix)
            except SchedulerError as error:
                raise SchedulerError(f"{host} started no task: {error}") from None
            shown = re.search(r"(?m)^gpuclaim-claim=(\S*) devices=(\S*) fault=(.*)", done.stdout)
            # qrsh gives up after a minute. Its task may then still come, and take the only slot.
            is_slow = not quick.left or (is_slow and "accept task" in done.stderr)
            if shown or "gpuclaim: " in done.stderr or not (is_slow and self._deadline.pause(1)):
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
