"""Sets one run of a hook up: its scheduler, settings and deadline."""

import os
import signal

from gpuclaim import config
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import ConfigError
from gpuclaim.base.processes import Process
from gpuclaim.claims.ledger import Ledger
from gpuclaim.lifecycle import history, log
from gpuclaim.node.probe import Probe
from gpuclaim.schedulers.protocol import Adapter

# Not 0, which is also what an interpreter that has been truncated to an empty file gives.
_DONE = 90
_START_UP_TIME = 0.5


def _adapter(scheduler: str, daemon_pid: int, ledger: Ledger) -> Adapter:
    daemon, launcher = Process.find(daemon_pid), Process.find(os.getppid())
    if not daemon or not launcher:
        raise OSError("the scheduler's daemon has gone, or /proc hides it")
    if scheduler == "slurm":
        from gpuclaim.schedulers.slurm.adapter import Slurm

        return Slurm(daemon, launcher, ledger)
    from gpuclaim.schedulers.sge.adapter import GridEngine

    return GridEngine(daemon, launcher, ledger)


def _limit_time(seconds: float) -> Deadline:
    """Every step has a timeout. Should one fail to keep it, SIGALRM ends the process."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, seconds - _START_UP_TIME)
    return Deadline(seconds - 2 * _START_UP_TIME)


def _settings() -> tuple[config.Config, ConfigError | None]:
    try:
        return config.load(), None
    except ConfigError as error:
        return config.Config(), error


def _prolog(adapter: Adapter, ledger: Ledger, probe: Probe) -> int:
    from gpuclaim.lifecycle.prolog import Prolog

    settings, problem = _settings()
    prolog = Prolog(adapter, ledger, probe, settings, _limit_time(settings.deadline))
    if problem:
        prolog.decline(problem)
    else:
        prolog.run()
    return adapter.exit_status


def _epilog(adapter: Adapter, ledger: Ledger, probe: Probe) -> None:
    from gpuclaim.lifecycle import epilog

    settings, problem = _settings()
    if problem:
        log.write(adapter.job, f"the epilog uses the default settings: {problem}")
    epilog.run(adapter, ledger, probe, settings, _limit_time(settings.deadline))


def run(probe: Probe, hook: str, scheduler: str, daemon_pid: str) -> int:
    _limit_time(config.Config().deadline)
    signal.signal(signal.SIGVTALRM, signal.SIG_IGN)  # The launcher's guard against a hung start.
    ledger = Ledger(on_end=history.record)
    adapter = _adapter(scheduler, int(daemon_pid), ledger)
    try:
        if hook == "prolog":
            return _prolog(adapter, ledger, probe) or _DONE
        _epilog(adapter, ledger, probe)
    except Exception:
        import traceback

        log.write(adapter.job, f"the {hook} crashed: {traceback.format_exc()}")
        raise
    return _DONE
