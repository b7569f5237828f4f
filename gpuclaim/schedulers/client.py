"""What submitting a job needs from a scheduler."""

import contextlib
import logging
import os
import re
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import IO, NamedTuple

from gpuclaim import schedulers
from gpuclaim.base.errors import DriverError, GpuClaimError, SchedulerError
from gpuclaim.base.text import short_host
from gpuclaim.config import Config
from gpuclaim.node.presence import has_no_gpu
from gpuclaim.schedulers import environment
from gpuclaim.schedulers.directives import Directive
from gpuclaim.schedulers.job_records import Submission
from gpuclaim.schedulers.job_spec import JobSpec
from gpuclaim.schedulers.watch import JobState, Watch

# "7", from qsub "7.1-9:2" for an array, and from sbatch "7;NAME" for another cluster.
_JOB_ID = r"([0-9]+)(?:\.([0-9]+)-([0-9]+):([0-9]+)|\.\S*|;(\S+))?\s*"


class NotTakenError(SchedulerError):
    """qsub or sbatch has ended without submitting the job."""


class SubmittedJob(NamedTuple):
    """A run of qsub or sbatch that has printed the job's id."""

    job: str
    tasks: Sequence[int]
    """An array's, if the program has named them."""
    cluster: str
    """Empty unless the job went to another cluster."""
    process: subprocess.Popen[bytes]
    lines: Iterator[str]
    """What it goes on to print."""


class ListedJob(NamedTuple):
    """A job that has not ended, as the scheduler lists it."""

    id: str
    name: str
    state: JobState
    why_waiting: str
    gpus: int | None
    hosts: tuple[str, ...]
    submitted: float | None


def parse_time(text: str) -> float | None:
    """Reads a time in a scheduler's list, which has none for some jobs."""
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text).timestamp()
    return None


def start_submission(
    command: Sequence[str],
    cleanup: contextlib.ExitStack,
    script: IO[bytes] | None = None,
    environment: Mapping[str, str] | None = None,
) -> SubmittedJob:
    """Submits a job. If the program waits for that job, it is killed when `cleanup` is closed."""
    # Into a pipe, a waiting qsub would not print the job's id until the job had ended.
    reader, terminal = os.openpty()
    try:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=script or subprocess.DEVNULL,
            stdout=terminal,
            stderr=terminal,
            start_new_session=True,
        )
    except OSError as error:
        os.close(reader)
        raise NotTakenError(f"cannot run {command[0]}: {error.strerror}") from None
    finally:
        os.close(terminal)
    # Any gentler signal would make a waiting qsub delete the job.
    cleanup.callback(process.wait)
    cleanup.callback(process.kill)
    lines = _lines(reader)
    try:
        job, first, last, step, cluster = _read_job_id(lines, command[0]).groups("")
    except KeyboardInterrupt:
        message = "gpuclaim: %s was cut short, and may have submitted the job"
        logging.getLogger("gpuclaim").warning(message, command[0])
        raise
    tasks = range(int(first), int(last) + 1, int(step)) if first else ()
    return SubmittedJob(job, tasks, cluster, process, lines)


def _read_job_id(lines: Iterator[str], program: str) -> re.Match[str]:
    said = []
    for line in lines:  # Warnings may come first.
        if match := re.fullmatch(_JOB_ID, line):
            return match
        said += line.split()
    raise NotTakenError(f"{program} did not take the job: {' '.join(said)}")


def _lines(terminal: int) -> Iterator[str]:
    # The end of a terminal's output is an error.
    with open(terminal, errors="replace") as file, contextlib.suppress(OSError):
        yield from file


class Client(ABC):
    """A way to run a user's job script. Its template is templates/NAME.sh.j2."""

    name: str
    title: str
    checks_success = False
    """It can hold a job until another has succeeded, and not only ended."""

    def is_set_up(self) -> bool:
        """Whether this machine plainly belongs to a cluster of this kind."""
        return False

    def may_be_set_up(self) -> bool:
        """Whether to use it on a machine where no scheduler is plainly set up."""
        return False

    @abstractmethod
    def template_variables(self, spec: JobSpec, site: Config) -> dict[str, object]:
        """Returns what its template needs besides `job` and `site`."""

    @abstractmethod
    def gpu_options(self, spec: JobSpec, site: Config) -> list[str]:
        """Returns the options that ask for the job's model, memory, slice or share.

        It raises a RequestError if the site has no such thing.
        """

    @abstractmethod
    def submit(
        self, script: IO[bytes], spec: JobSpec, wait: bool, cleanup: contextlib.ExitStack
    ) -> Watch:
        """Hands the script over. With `wait`, the watch lasts only until `cleanup` is closed."""

    @abstractmethod
    def watch(self, job: str) -> Watch:
        """Returns a watch on a job of which only the id is known."""

    @abstractmethod
    def watch_again(self, submission: Submission) -> Watch:
        """Returns a watch on a job that another process has submitted."""

    @abstractmethod
    def cluster(self) -> str | None:
        """Returns what tells this cluster from others that share the home, if it can be asked."""

    def my_jobs(self) -> list[ListedJob]:
        """Returns this user's jobs that have not ended, from one question to the scheduler."""
        return []

    def save_environment(self, spec: JobSpec, is_rendered: bool) -> str:
        """Puts the job's variables in a private file, if it must, and returns that file's path."""
        return ""

    def finished(self, script: str) -> str:
        """Returns the rendered script with any changes that the scheduler needs."""
        return script

    def on_this_host(self) -> list[str]:
        """Returns the directives that send a job to this machine."""
        return []


class BatchClient(Client):
    """A real scheduler, which takes jobs through a program and has array jobs."""

    example: str
    """How a user asks it for GPUs, for messages."""
    prefix: str
    """What starts a directive's line."""

    @abstractmethod
    def read_directives(self, script: str, site: Config) -> list[Directive]:
        """Returns the script's directives on what `submit` has options for, in their order."""

    @abstractmethod
    def default_directives(self, site: Config) -> list[Directive]:
        """Returns the site's and the user's defaults, which hold where the script is silent."""

    def check_directives(
        self, spec: JobSpec, site: Config, wanted: list[Directive], merged: list[Directive]
    ) -> None:
        """Raises RequestError if one of `merged` changes what one of `wanted` means."""

    def as_directives(self, options: Iterable[str]) -> str:
        return "".join(f"{self.prefix} {text}\n" for text in options)

    @abstractmethod
    def gpu_hosts(self) -> list[str]:
        """Returns the hosts on which it offers GPUs."""

    @abstractmethod
    def former_gpu_hosts(self, since: float, until: float) -> dict[str, bool]:
        """Returns the hosts that may have run GPU jobs then, and whether its accounts say so."""

    @abstractmethod
    def queue_names(self) -> set[str]:
        """Returns the names of its queues or partitions."""

    @abstractmethod
    def project_names(self) -> set[str]:
        """Returns those of its projects or accounts. Raises SchedulerError if it will not tell."""

    @abstractmethod
    def hosts_in(self, group: str) -> list[str]:
        """Returns the hosts of a host group or a partition, or none if there is no such thing."""

    @abstractmethod
    def submit_command(self, wait: bool) -> list[str]:
        """Returns the command that reads a script on standard input, and prints the job's id."""

    @abstractmethod
    def follow(self, submission: SubmittedJob, spec: JobSpec, wait: bool) -> Watch: ...

    @abstractmethod
    def variables_of_enclosing_job(self) -> set[str]:
        """Returns the names of the variables that it has set, if this process is in its job."""

    def variables_against(self, script: str) -> set[str]:
        """Returns the names of the variables that would overrule the script, or be given away."""
        return set()

    def why_never(self, spec: JobSpec, render: Callable[[JobSpec], str]) -> str | None:
        """Says why no host can ever give the job's GPUs, if the scheduler would let it wait."""
        return None

    @abstractmethod
    def job_named(self, name: str) -> str | None:
        """Returns the id of a job that has this name, and has not ended."""

    @abstractmethod
    def array_limit(self) -> int:
        """Returns the most tasks that one array job may have."""

    @abstractmethod
    def after(self, job: str) -> str:
        """Returns the directive that holds a job until `job` has ended."""

    def submit(
        self, script: IO[bytes], spec: JobSpec, wait: bool, cleanup: contextlib.ExitStack
    ) -> Watch:
        variables = environment_for_job(self.variables_against(os.fsdecode(script.read())))
        script.seek(0)
        started = start_submission(self.submit_command(wait), cleanup, script, variables)
        return self.follow(started, spec, wait)


def environment_for_job(unwanted: Iterable[str] = ()) -> dict[str, str]:
    """Returns this process's variables, without those that describe its own job or GPUs."""
    stale = environment.matching(environment.OF_A_SCRIPT) | environment.of_enclosing_claim()
    stale |= environment.of_enclosing_launch()
    for client in schedulers.batch_clients():
        stale |= client.variables_of_enclosing_job()
    return environment.without(stale.union(unwanted))


def cluster_of_login_host(error: DriverError, scheduler: str | None = None) -> BatchClient | None:
    """Returns the cluster's client, if the driver has failed only because this is such a host."""
    with contextlib.suppress(GpuClaimError):
        if has_no_gpu(error):
            client, here = schedulers.client_for(scheduler), short_host(os.uname().nodename)
            if isinstance(client, BatchClient) and here not in map(short_host, client.gpu_hosts()):
                return client
    return None
