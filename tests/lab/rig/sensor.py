"""The load sensor, asked as execd asks it."""

import subprocess

from tests.lab.rig import machine
from tests.lab.rig.machine import BIN, wait_for


class Sensor:
    def __init__(self, folder=BIN):
        self.process = machine.start(folder / "gpuclaim-sensor", stdin=subprocess.PIPE)

    def ask(self):
        print(file=self.process.stdin, flush=True)
        begin, value, end = (self.process.stdout.readline().strip() for _ in range(3))
        assert begin == "begin"
        assert end == "end"
        return value

    def comes_to_report(self, count, name="gpu"):
        wait_for(lambda: self.ask() == f"node1:{name}:{count}", explain=self.ask)

    def quit(self):
        assert machine.finish(self.process, "quit\n").returncode == 0
