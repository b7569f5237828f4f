"""Ctrl-C at any step of a claim or a sweep leaks nothing."""

import pytest

from tests.lab.rig.programs import says

# Calls ACTION again and again, with Ctrl-C just after its first, second, ... step in the world.
AT_EVERY_STEP = """
import itertools, signal
from pathlib import Path
STEPS = "fork_exec posix_spawn link unlink rename".split()

def interrupt(frame, event, function):
    global left
    if event == "c_return" and function.__name__ in STEPS:
        left -= 1
        if left == 0:
            signal.raise_signal(signal.SIGINT)

def trials():
    children = Path("/proc/thread-self/children").read_text().split()
    return [pid for pid in children if "/runs/" in Path(f"/proc/{pid}/cmdline").read_text()]

leaks = {}
for step in itertools.count(1):
    left = step
    try:
        sys.setprofile(interrupt)
        ACTION
        sys.setprofile(None)
        break
    except KeyboardInterrupt:
        if leaked := [*map(str, Path("/tmp/gpuclaim").glob("*/GPU-*")), *trials()]:
            leaks[step] = leaked
say(step, leaks)
"""


@pytest.mark.parametrize(
    "action",
    [
        "gpuclaim.claim(2, placeholder=None).release()",
        "from gpuclaim import sweep; sweep.run(['true'], {}, out=f'runs/{step}')",
    ],
    ids=["claim", "sweep"],
)
def test_a_program_that_survives_ctrl_c_at_any_step_leaks_nothing(driver, action):
    steps, leaks = says(AT_EVERY_STEP.replace("ACTION", action))
    assert steps > 5
    assert leaks == {}
