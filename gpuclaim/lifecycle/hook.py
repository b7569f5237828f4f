"""Sets up one run of a hook: its scheduler, its settings and its deadline."""

import os
import signal

from gpuclaim import config, schedulers
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import ConfigError
from gpuclaim.base.processes import Process
from gpuclaim.claims import log
from gpuclaim.node.probe import Probe
from gpuclaim.schedulers.adapter import Adapter

# Not 0, which is also what an interpreter that has been truncated to an empty file gives.
_DONE = 90
# For what comes before this module runs, and again for ending in good order.
_MARGIN = 0.5


def run(probe: Probe, hook: str, scheduler: str, daemon_pid: str) -> int:
    """Runs the epilog, or the prolog of a job or a task. Returns the status for the launcher."""
    _limit_time(config.Config().deadline)
    signal.signal(signal.SIGVTALRM, signal.SIG_IGN)  # The launcher's guard against a hung start.
    daemon, launcher = Process.find(int(daemon_pid)), Process.find(os.getppid())
    if not daemon or not launcher:
        raise OSError("the scheduler's daemon has gone, or /proc hides it")
    adapter = schedulers.adapter_for(scheduler, daemon, launcher, is_task=hook == "task")
    try:
        if hook != "epilog":
            return _prolog(adapter, probe) or _DONE
        _epilog(adapter, probe)
    except Exception:
        import traceback

        log.write(adapter.job, f"the {hook} crashed: {traceback.format_exc()}")
        raise
    return _DONE


def _prolog(adapter: Adapter, probe: Probe) -> int:
    """Runs the prolog, and returns the exit status."""
    from gpuclaim.lifecycle.budget import Budget
    from gpuclaim.lifecycle.prolog import Prolog

    settings, problem = load_settings()
    budget = Budget(settings, _limit_time(settings.deadline))
    return Prolog(adapter, schedulers.job_ledger(), probe, settings, budget).run(problem)


def _epilog(adapter: Adapter, probe: Probe) -> None:
    """Runs the epilog, with default settings if the file is broken."""
    from gpuclaim.lifecycle import epilog

    settings, problem = load_settings()
    if problem:
        log.write(adapter.job, f"the epilog uses the default settings: {problem}")
    epilog.run(adapter, schedulers.job_ledger(), probe, settings, _limit_time(settings.deadline))


def load_settings() -> tuple[config.Config, ConfigError | None]:
    """Returns the site's settings, or else what can be saved of them and what is wrong."""
    try:
        return config.load(), None
    except ConfigError as error:
        return config.salvage(), error


def _limit_time(seconds: float) -> Deadline:
    """Returns the hook's deadline. Should a step fail to keep it, SIGALRM ends the process."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, seconds - _MARGIN)
    return Deadline(seconds - 2 * _MARGIN)
