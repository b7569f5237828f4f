"""The load sensor, asked as execd asks it."""

import itertools
import subprocess

from tests.lab.rig import machine
from tests.lab.rig.machine import BIN, wait_for


class Sensor:
    def __init__(self, folder=BIN):
        self.process = machine.start(folder / "gpuclaim-sensor", stdin=subprocess.PIPE)

    def values(self):
        """Each line of one report, such as node1:gpu:4."""
        print(file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "begin\n"
        lines = (line.strip() for line in self.process.stdout)
        return list(itertools.takewhile(lambda line: line != "end", lines))

    def ask(self):
        """The line for whole GPUs."""
        return self.values()[0]

    def comes_to_report(self, count, name="gpu"):
        wait_for(lambda: f"node1:{name}:{count}" in self.values(), explain=self.values)

    def quit(self):
        assert machine.finish(self.process, "quit\n").returncode == 0
