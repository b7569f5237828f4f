"""The soak's accidents. One after another befalls the whole node, and lasts a few seconds."""

import contextlib
import os
import random
import signal
import time
from collections import Counter
from typing import NamedTuple

from tests.lab.rig import machine
from tests.lab.rig.driver import GPU_IS_LOST, RESET, UNKNOWN_ERROR
from tests.lab.rig.machine import CONFIG, USER_STATE, run

PAUSE, LENGTH = (2, 12), (1, 4)
# A GPU that has broken gives no context. It stays so for long enough to meet many jobs.
OUTAGE_LENGTH = (6, 12)
OUTAGES = {
    # CUDA goes on counting it. Otherwise a job that is just starting would get its neighbour.
    "lost GPU": ({"failing_call": "nvml", "call_error": GPU_IS_LOST}, 79),
    "GPU that needs a reset": ({"recovery_action": RESET}, 119),
    "GPU with no context": ({}, None),
}
HARMLESS_XIDS = (13, 31, 43, 63, 94)


class Outage(NamedTuple):
    name: str
    bus_id: str
    began: float
    ended: float


class Accidents:
    def __init__(self, system, driver):
        self._names, self._driver, self._environment = system.accidents, driver, system.environment
        self._states = system.states
        self._current, self._next_change = None, time.monotonic() + random.uniform(*PAUSE)
        self.count, self.outages = Counter(), []

    def go_on(self, may_begin):
        """Begins or ends an accident, if it is time to."""
        if time.monotonic() < self._next_change:
            return
        length = LENGTH
        if self._current:
            self.end()
        elif may_begin:
            self.count[name := random.choice(self._names)] += 1
            self._current = contextlib.ExitStack()
            if name in OUTAGES:
                length = OUTAGE_LENGTH
                self._outage(name, self._current)
            else:
                getattr(self, "_" + name.replace(" ", "_").replace("-", "_").lower())(self._current)
        self._next_change = time.monotonic() + random.uniform(*(length if self._current else PAUSE))

    def end(self):
        if self._current:
            self._current.close()
        self._current = None

    def _upgrade(self, undo):
        undo.callback(machine.finish, self._environment.start_upgrade(), timeout=600)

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

    def _xids(self, undo):
        for index in range(len(self._driver.gpus)):
            self._driver.xid(index, random.choice(HARMLESS_XIDS))

    def _outage(self, name, undo):
        (settings, xid), began = OUTAGES[name], time.monotonic()
        index = random.randrange(3)  # The first GPUs get the most jobs.
        gpu = self._driver.gpus[index]
        undo.callback(
            lambda: self.outages.append(Outage(name, gpu.bus_id, began, time.monotonic()))
        )
        undo.callback(self._driver.change, index, **{key: getattr(gpu, key) for key in settings})
        undo.callback(self._driver.change, index, no_context=False)
        if xid:
            self._driver.xid(index, xid)
        self._driver.change(index, no_context=True, **settings)
