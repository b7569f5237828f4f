"""Either scheduler behind one face, for tests of what happens to a running job."""

import json
import re
from pathlib import Path

from tests.lab.rig import machine
from tests.lab.rig.machine import LOG, STATE, run, text_of, wait_for

HISTORY = Path("/var/lib/gpuclaim/history.jsonl")


def history():
    return list(map(json.loads, text_of(HISTORY).splitlines()))


def samples(job, state=STATE):
    """What the job's monitor has last written."""
    files = state.glob(f"claims/usage@*-{job.id}[.-]*")
    return "".join(map(text_of, files))


def wait_for_samples(job, count=2, state=STATE):
    """Returns once the job's monitor has begun and finished a look."""
    for _ in range(count):
        before = samples(job, state)
        job.wait_for(lambda before=before: samples(job, state) != before)


def wait_for_sample(field, least):
    def sampled():
        text = "".join(map(text_of, STATE.glob("claims/usage@*")))
        return any(float(n) >= least for n in re.findall(rf'"{field}": ([0-9.]+),', text))

    wait_for(sampled)


def logged(job, pattern=""):
    lines = text_of(LOG).splitlines()
    return [line for line in lines if re.search(rf" job={job.id}[. ].*{pattern}", line)]


def alive(job):
    return machine.alive(job.started().pid)


class Batch:
    def __init__(self, name, scheduler):
        self.name, self.scheduler = name, scheduler

    def submit(self, gpus=1, *options, **settings):
        sge, slurm = ["-l", f"gpu={gpus}"], [f"--gres=gpu:{gpus}"] if gpus else []
        return self.scheduler.submit(*(sge if self.name == "sge" else slurm), *options, **settings)

    def running(self, gpus=1, *options, **settings):
        """Returns a job that has contexts, and is being watched."""
        job = self.submit(gpus, *options, hold=True, open=True, **settings)
        job.started()
        if gpus:
            wait_for_samples(job, 1)
        return job

    def suspend(self, job):
        run(*(["qmod", "-sj"] if self.name == "sge" else ["scontrol", "suspend"]), job.id)

    def resume(self, job):
        run(*(["qmod", "-usj"] if self.name == "sge" else ["scontrol", "resume"]), job.id)

    def expect_drain(self):
        self.scheduler.may_drain = True

    def drain_reason(self):
        return run("sinfo", "-h", "-t", "drain", "-o", "%E").stdout.strip()

    def wait_until_in_service(self, index):
        wait_for(lambda: machine.states()[index] == "free", explain=lambda: text_of(LOG))
        if self.name == "slurm":
            wait_for(lambda: not self.drain_reason(), explain=lambda: text_of(LOG))
