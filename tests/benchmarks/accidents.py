"""The soak's accidents. One after another befalls the whole node, and lasts a few seconds."""

import contextlib
import os
import random
import signal
import time
from collections import Counter

from tests.lab.rig import machine
from tests.lab.rig.driver import UNKNOWN_ERROR
from tests.lab.rig.machine import CONFIG, USER_STATE, run

PAUSE, LENGTH = (2, 12), (1, 4)


class Accidents:
    def __init__(self, system, driver):
        self._names, self._driver, self._environment = system.accidents, driver, system.environment
        self._states = system.states
        self._current, self._next_change = None, time.monotonic() + random.uniform(*PAUSE)
        self.count = Counter()

    def go_on(self, may_begin):
        """Begins or ends an accident, if it is time to."""
        if time.monotonic() < self._next_change:
            return
        if self._current:
            self.end()
        elif may_begin:
            self.count[name := random.choice(self._names)] += 1
            self._current = contextlib.ExitStack()
            getattr(self, "_" + name.replace(" ", "_").replace("-", "_").lower())(self._current)
        self._next_change = time.monotonic() + random.uniform(*(LENGTH if self._current else PAUSE))

    def end(self):
        if self._current:
            self._current.close()
        self._current = None

    def _upgrade(self, undo):
        undo.callback(machine.finish, self._environment.start_upgrade())

    def _environment_gone(self, undo):
        undo.enter_context(self._environment.without(random.choice(["", "gpuclaim", "pynvml.py"])))

    def _tidy_up(self, undo):
        if not self._environment:  # A user's stopped holder can be found only by its file.
            for pid in machine.holders():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
        run("rm", "-rf", *self._states, USER_STATE, check=False)

    def _typo(self, undo):
        text = machine.text_of(CONFIG)
        CONFIG.parent.mkdir(exist_ok=True)
        machine.write_atomically(CONFIG, f'{text}polcy = "pci"\n')
        undo.callback(lambda: machine.write_atomically(CONFIG, text) if text else CONFIG.unlink())

    def _driver_fault(self, undo):
        self._driver.load(error=UNKNOWN_ERROR)
        undo.callback(self._driver.load)

    def _unhealthy_gpu(self, undo):
        index = random.randrange(len(self._driver.gpus))
        self._driver.change(index, ecc_errors=1)
        undo.callback(self._driver.change, index, ecc_errors=0)
