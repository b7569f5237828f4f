"""Researchers' own programs: Python scripts, and commands under `gpuclaim run`."""

import json
import subprocess
import tempfile
import textwrap
from pathlib import Path

from tests.lab.rig import machine
from tests.lab.rig.machine import ALICE, BIN, LAB, WORK
from tests.lab.rig.runs import Workload

PRELUDE = f"""
import json, os, sys
import gpuclaim
sys.path.append({str(LAB)!r})
from workload import visible_gpus

def say(*values):
    print(json.dumps(values[0] if len(values) == 1 else values), flush=True)

def failure(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except Exception as error:
        return f"{{type(error).__name__}}: {{error}}"
"""


def write_program(body, python=BIN / "python"):
    folder = Path(tempfile.mkdtemp(dir=WORK))
    folder.chmod(0o777)
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(body))
    return [python, folder / "train.py"]


class Program:
    """A script that can `say(value)`, and wait in `input()` until told to go on."""

    def __init__(self, body, user=ALICE, prefix=(), python=BIN / "python", **options):
        command = [*prefix, *write_program(body, python)]
        self._errors = command[-1].with_name("errors")
        with self._errors.open("w") as errors:
            self.process = machine.start(
                *command, user=user, stdin=subprocess.PIPE, stderr=errors, **options
            )
        self.pid = self.process.pid

    @property
    def errors(self):
        return self._errors.read_text()

    def hear(self):
        line = self.process.stdout.readline()
        assert line, self.errors
        return json.loads(line)

    def go_on(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def end(self):
        self.process.kill()
        self.process.wait()


def says(body, **options):
    """The first thing that a script says. It must then end well."""
    program = Program(body, **options)
    heard = program.hear()
    assert machine.finish(program.process).returncode == 0, program.errors
    return heard


def claimant(arguments="", **options):
    """A script that says which GPUs it got, and keeps them until told to go on."""
    return Program(f"with gpuclaim.claim({arguments}) as c: say(c.indices); input()", **options)


def holding(arguments="", **options):
    program = claimant(arguments, **options)
    program.indices = program.hear()
    return program


def gets(arguments="", **options):
    return says(f"say(gpuclaim.claim({arguments}).indices)", **options)


def refusal(arguments="", **options):
    return says(f"say(failure(gpuclaim.claim, {arguments}))", **options)


def gpuclaim_run(*options, work=("hold",), user=ALICE, **start):
    workload = Workload(*work)
    workload.process = machine.start(
        "gpuclaim", "run", *options, "--", *workload.command, user=user, **start
    )
    return workload


def queue():
    return json.loads(machine.run("gpuclaim", "status", "--json").stdout)["queue"]


def wait_until_queued(pid):
    machine.wait_for(lambda: any(machine.USER_STATE.glob(f"queue/GPU-*-{pid}-*")))


def with_nvidia_smi():
    """Variables for a program that runs nvidia-smi."""
    (LAB / "smi").mkdir(exist_ok=True)
    source = Path(__file__).with_name("nvidia_smi.py").read_text()
    machine.script(source, shell=f"{BIN}/python -I").rename(LAB / "smi/nvidia-smi")
    return {"PATH": f"{LAB}/smi:/usr/bin"}
