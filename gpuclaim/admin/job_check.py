"""gpuclaim doctor --submit: a real job on this node, judged by what its CUDA sees."""

import contextlib
import json
import os
import pwd
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpuclaim import schedulers
from gpuclaim.admin import node_setup
from gpuclaim.admin.findings import FAULT, OK, Finding
from gpuclaim.base import children
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError, RequestError, SchedulerError
from gpuclaim.base.paths import RUNTIME_FOLDER
from gpuclaim.claims.availability import SHARE, WHOLE
from gpuclaim.config import Config
from gpuclaim.jobs import spec, submitting
from gpuclaim.jobs.job import Job, watch_of
from gpuclaim.node import cuda_view
from gpuclaim.node.gpus import Gpu, with_uuids
from gpuclaim.schedulers import environment
from gpuclaim.schedulers.client import Client, NotTakenError
from gpuclaim.schedulers.watch import ENDED, JobState

# A job that gpuclaim has confined must see no other GPU even without its variable.
# The job lists the ledger, since not every set-up gives it gpuclaim's variables.
_SCRIPT = (
    "grep -q /gpuclaim-sge- /proc/self/cgroup && echo is:confined && unset CUDA_VISIBLE_DEVICES; "
    f'seen=$("$0" -I -m {cuda_view.MODULE}); claims=$(ls {RUNTIME_FOLDER}/claims 2>/dev/null); '
    'echo "result:$CUDA_VISIBLE_DEVICES:$GPUCLAIM_UUIDS" $claims ":$seen:end"'
)
_JOB_TIME, _CANCEL_TIME = 180, 20
# The job gets the submitter's variables, and the rest of root's are no business of that user's.
_PASSED_ON = ("PATH", "LD_LIBRARY_PATH", "SGE_*", "SLURM_CONF*", "SBATCH_*")


class Outcome(NamedTuple):
    """How the trial job went."""

    finding: Finding
    was_confined: bool | None = None
    """Whether it ran in a cgroup of gpuclaim's. None if it did not get its GPU."""


def examine(client: Client, node: Sequence[Gpu], settings: Config) -> Outcome:
    """Submits a job for one GPU, and checks that its CUDA sees the one that it was given."""
    try:
        job, output = _run_as_permitted(client, _request(node, settings))
    except RequestError as error:
        return _failed(f"no job was submitted: {error}", "mend the faults above")
    except NotTakenError as error:
        return _failed(str(error), "run this as a user who may submit jobs here")
    if result := re.search(r"result:[^:]*:([\w-]*) (.*):(\[.*\]):end", output):
        claimed = re.findall(rf"(\S+)@{client.name}-{job}-", result[2])
        given = with_uuids(node, [result[1]] if result[1] else claimed)
        seen = cuda_view.decode(result[3]).devices
        if len(given) == len(seen) == 1 and seen[0].matches(given[0].identity):
            message = f"job {job} saw GPU {given[0].label}, and no other"
            return Outcome(Finding("job", OK, message), "is:confined" in output)
    said = " ".join(output.split())[-300:] or "it did not start"
    remedy = "mend the faults above, free a GPU, or run this as an ordinary user"
    return _failed(f"job {job} did not get exactly one GPU: {said}", remedy)


def _failed(message: str, remedy: str) -> Outcome:
    return Outcome(Finding("job", FAULT, message, remedy))


def _request(node: Sequence[Gpu], settings: Config) -> spec.JobOptions:
    """Returns the options for a whole GPU or, if the node offers none, for a slice or a share."""
    types = [offer.allocation_type for offer in node_setup.offers(node, settings)]
    if not types or WHOLE in types:
        return {}
    return {"share": True} if types[0] == SHARE else {"slice": types[0]}


def _run_as_permitted(client: Client, kind: spec.JobOptions) -> tuple[str, str]:
    """Does what `_run` does. Root may be barred, as by Grid Engine's stock `min_uid`."""
    try:
        return _run(client, kind)
    except NotTakenError:
        if os.geteuid() or not (user := _ordinary_user()):
            raise
    # The user's own templates are code, so they need a process that cannot become root again.
    command = children.module_command(__name__, client.name, json.dumps(kind))
    try:
        done = _run_as(user, command)
    except OSError as error:
        raise NotTakenError(f"root may not submit, and {user.pw_name} cannot: {error}") from None
    if done.returncode:
        raise NotTakenError(f"as {user.pw_name}: {' '.join(done.stderr.split())[-300:]}")
    job, _, output = done.stdout.partition("\n")
    return job, output


def _run(client: Client, kind: spec.JobOptions) -> tuple[str, str]:
    """Runs the job, and returns its id and output. If it does not end, it is cancelled."""
    # The epilog writes to the log too, so its folder has to stay until the job has gone.
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as unless_ended:
        log = Path(folder, "log")
        options: spec.JobOptions = {"name": "gpuclaim-doctor", "log": log, "time": "5m"}
        options["directives"] = client.on_this_host()
        job = submitting.send(
            spec.parse(["sh", "-c", _SCRIPT, sys.executable], {**options, **kind}),
            client,
            announce=lambda job: unless_ended.callback(_cancel, job),
            remember=False,
        )
        if _comes_to(["ended", "stuck"], job, _JOB_TIME) == ENDED:
            unless_ended.pop_all()
        return job.id, log.read_text(errors="replace") if log.exists() else ""


def _cancel(job: Job) -> None:
    with contextlib.suppress(SchedulerError):
        job.cancel()
    _comes_to(["ended"], job, _CANCEL_TIME)


def _comes_to(phases: Sequence[str], job: Job, seconds: float) -> JobState:
    """Returns the job's state, once it is in one of the phases or the time is up."""
    watch, timeout = watch_of(job), Deadline(seconds)
    while watch.state().phase not in phases and timeout.pause(0.2):
        pass
    return watch.state()


def main(scheduler: str, kind: str) -> None:
    """Prints the job's id on one line, and then its output."""
    try:
        print(*_run(schedulers.client_for(scheduler), json.loads(kind)), sep="\n")
    except GpuClaimError as error:
        sys.exit(str(error))


def _ordinary_user() -> pwd.struct_passwd | None:
    """Returns the user behind sudo, or else `nobody`."""
    for name in (os.environ.get("SUDO_USER", ""), "nobody"):
        with contextlib.suppress(KeyError):
            if (user := pwd.getpwnam(name)).pw_uid:
                return user
    return None


def _run_as(user: pwd.struct_passwd, command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Runs the command as the user. If we are interrupted, so is it, and it may clean up first."""
    variables = {name: os.environ[name] for name in environment.matching(_PASSED_ON)}
    process = subprocess.Popen(
        command,
        user=user.pw_uid,
        group=user.pw_gid,
        extra_groups=os.getgrouplist(user.pw_name, user.pw_gid),
        env={**variables, "HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name},
        cwd="/",
        start_new_session=True,  # It must not reach root's terminal.
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
    )
    try:
        said, complained = process.communicate()
    except BaseException:
        process.send_signal(signal.SIGINT)
        process.communicate()
        raise
    return subprocess.CompletedProcess(command, process.returncode, said, complained)


if __name__ == "__main__":
    main(*sys.argv[1:])
