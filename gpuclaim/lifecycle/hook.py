"""Sets up one run of a hook: its scheduler, its settings and its deadline."""

import os
import signal

from gpuclaim import config, schedulers
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.processes import Process
from gpuclaim.claims import log
from gpuclaim.lifecycle import shell_settings
from gpuclaim.node.probe import Probe

# Not 0, which is also what an interpreter that has been truncated to an empty file gives.
_DONE = 90
# For what comes before this module runs, and again for ending in good order.
_MARGIN = 0.5


def run(probe: Probe, hook: str, scheduler: str, daemon_pid: str) -> int:
    """Runs the epilog, or the prolog of a job or a task. Returns the status for the hook script."""
    _limit_time(config.Config().deadline)
    signal.signal(signal.SIGVTALRM, signal.SIG_IGN)  # The hook script's guard against a hung start.
    daemon, script = Process.find(int(daemon_pid)), Process.find(os.getppid())
    if not daemon or not script:
        raise OSError("the scheduler's daemon has gone, or /proc hides it")
    settings, mistake = shell_settings.load_and_store()
    deadline, ledger = _limit_time(settings.deadline), schedulers.job_ledger()
    adapter = schedulers.adapter_for(scheduler, daemon, script, settings, is_task=hook == "task")
    try:
        if hook != "epilog":
            from gpuclaim.lifecycle.prolog import Prolog

            return Prolog(adapter, ledger, probe, settings, deadline).run(mistake) or _DONE
        from gpuclaim.lifecycle import epilog

        if mistake:
            log.write(adapter.job, f"the epilog uses the default settings: {mistake}")
        epilog.run(adapter, ledger, probe, settings, deadline)
    except Exception:
        import traceback

        log.write(adapter.job, f"the {hook} crashed: {traceback.format_exc()}")
        raise
    return _DONE


def _limit_time(seconds: float) -> Deadline:
    """Returns the hook's deadline. Should a step fail to keep it, SIGALRM ends the process."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, seconds - _MARGIN)
    return Deadline(seconds - 2 * _MARGIN)
