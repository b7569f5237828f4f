"""A hook that is killed at any step leaks no GPU, spares the queue, and loses no history."""

import pytest

from tests.lab.rig import machine
from tests.lab.rig.batch import history
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.helpers import assert_all_free
from tests.lab.rig.machine import BIN, configure, wait_for

# Runs a hook, and dies just before the first of its steps at which no hook has died yet. A hook
# that survives has therefore taken only steps at which another one was killed.
#
# A step is an action on the world from one call stack. In a loop, each further path makes a further
# step, but a retry does not. Paths are only counted, since they differ from task to task.
SUICIDAL_INTERPRETER = """
import hashlib, os, runpy, signal, sys, traceback
deaths, sys.argv, me = sys.argv[1], sys.argv[4:], os.getpid()
ACTIONS = "os.link os.remove os.rename os.chmod os.kill os.posix_spawn fcntl.lockf".split()
paths_at = {}
def audit(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if os.getpid() != me or not (writes or event in ACTIONS):
        return
    stack = [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(sys._getframe(1))]
    place = hashlib.sha256(repr(stack).encode()).hexdigest()
    paths = paths_at.setdefault((event, place), set())
    paths.add(tuple(path for path in arguments if isinstance(path, str)))
    try:
        os.mkdir(f"{deaths}/{event}-{place}-{len(paths)}")
    except FileExistsError:
        return
    signal.raise_signal(signal.SIGKILL)  # os.kill would count as another step.
sys.addaudithook(audit)
runpy.run_module(sys.argv[0], run_name="__main__")
"""


@pytest.mark.timeout(400)
@pytest.mark.parametrize("hook", ["prolog", "epilog"])
def test_a_hooks_python_killed_at_every_step(cell, hook):
    batch = 8
    driver = Driver(uniform_node(2 * batch))
    configure(holder="driver", wait=30, deadline=90)
    cell.define_consumables(capacity=2 * batch, gpu="JOB")
    deaths = machine.WORK / "deaths"
    deaths.mkdir()
    program = machine.script(SUICIDAL_INTERPRETER)
    hooks = machine.hooks_with_interpreter(f'exec {BIN}/python -I {program} {deaths} "$@"')
    cell.set_queue(**{hook: f"root@{hooks}/gpuclaim-{hook}"})

    def run_batch():
        """Runs an array job, and returns how many of its hooks died."""
        job = cell.submit("-t", f"1-{batch}", "-l", "gpu=2")
        wait_for(lambda: set(job.states()) <= {"Eqw"}, timeout=150, explain=job.explain)
        died = job.output.count(f"the {hook} failed")
        ran = batch - died if hook == "prolog" else batch
        assert [len(report.bus_ids) for report in job.reports()] == [2] * ran
        jobs.update(f"{job.id}.{report.environment['SGE_TASK_ID']}" for report in job.reports())
        return died

    failures, survivors, jobs = 0, 0, set()
    while not survivors:
        died = run_batch()
        failures, survivors = failures + died, batch - died
        assert failures == len(list(deaths.iterdir()))  # No hook failed for another reason.
    assert failures > 5  # Fewer would mean that the interpreter no longer notices steps.
    cell.use_hooks()
    assert_all_free(cell, driver)
    assert not jobs - {line["job"] for line in history()}
