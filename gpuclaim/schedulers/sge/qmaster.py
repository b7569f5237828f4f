"""Asks qmaster what a job requested, where execd's own file cannot be read."""

import re

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers.sge import qstat_xml
from gpuclaim.schedulers.sge.programs import Programs
from gpuclaim.schedulers.sge.request import OTHER_TASKS, ParallelEnvironment, Submission
from gpuclaim.schedulers.sge.spool import Spool


def ask(programs: Programs, spool: Spool, gpu_complex: str, deadline: Deadline) -> Submission:
    """Returns what was submitted, with the parallel environment's settings if they matter."""
    number = spool.job_and_task.partition(".")[0]
    submission = qstat_xml.decode(programs.ask_qmaster(["qstat", "-j", number, "-xml"], deadline))
    requests = submission.requests_for(gpu_complex)
    decide_count = any(request.scope == OTHER_TASKS for request in requests)
    if not (requests and spool.granted and (decide_count or len(spool.granted) > 1)):
        return submission
    shown = programs.ask_qmaster(["qconf", "-sp", spool.parallel_environment], deadline)
    if not (parallel := decode_parallel_environment(shown)) and decide_count:
        raise SchedulerError(f"qconf does not show the parallel environment: {shown.strip()}")
    return submission._replace(parallel=parallel)


def decode_parallel_environment(shown: str) -> ParallelEnvironment | None:
    """Returns the settings that `qconf -sp` shows, or None if it has failed."""
    flags = {key: word == "TRUE" for key, word in re.findall(r"(?m)^(\w+) +(TRUE|FALSE)\b", shown)}
    if "control_slaves" not in flags:
        return None
    keys = ("control_slaves", "job_is_first_task", "ign_sreq_on_mhost")
    return ParallelEnvironment(*(flags.get(key, False) for key in keys))
