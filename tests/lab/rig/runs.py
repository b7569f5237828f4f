"""Starts workload.py and reads what it reports."""

import itertools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.lab.rig import machine


class Report(NamedTuple):
    pid: int
    host: str
    bus_ids: list
    uuids: list
    environment: dict
    began: float
    ended: float | None


class Workload:
    """A command for a job to run, and the folder where it and the job leave their output."""

    submitter = None
    """The gpuclaim process that has submitted it, if any has."""

    def __init__(self, *options):
        self.folder = Path(tempfile.mkdtemp(dir=machine.WORK))
        self.folder.chmod(0o777)
        script = [machine.BIN / "python", "-I", "-S", machine.LAB / "workload.py"]
        self.command = [str(word) for word in (*script, self.folder, *options)]

    @property
    def output(self):
        return "".join(map(machine.text_of, sorted(self.folder.glob("*.out"))))

    def reports(self):
        reports = []
        for path in self.folder.glob("*.json"):
            ended = json.loads(machine.text_of(path.with_suffix(".end")) or "null")
            reports.append(Report(**json.loads(path.read_text()), ended=ended))
        return sorted(reports, key=lambda report: report.began)

    def explain(self):
        return f"output:\n{self.output}\nlog:\n{machine.text_of(machine.LOG)}"

    def wait_for(self, condition, **options):
        return machine.wait_for(condition, explain=self.explain, **options)

    def started(self, count=1, **options):
        """The report of the `count`th run, once it has begun."""
        self.wait_for(lambda: len(list(self.folder.glob("*.json"))) >= count, **options)
        return self.reports()[count - 1]

    def grow(self):
        (self.folder / "grow").touch()

    def let_go(self):
        (self.folder / "go").touch()


def outsider(driver, *indices, user=machine.BOB):
    """The pid of a process that uses GPUs without asking anyone."""
    workload = Workload("open", "hold")
    visible = {"CUDA_VISIBLE_DEVICES": driver.uuids(*indices)}
    machine.start(*workload.command, user=user, env=visible, stdout=None, stderr=None)
    return workload.started().pid


def overlaps(reports):
    """The pairs of runs that had one GPU at the same time."""
    return [
        (first, second)
        for first, second in itertools.combinations(reports, 2)
        if first.host == second.host
        and first.began < second.ended
        and second.began < first.ended
        and set(first.uuids) & set(second.uuids)
    ]
