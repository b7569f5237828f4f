"""Runs a scheduler's client programs for a user, in the user's own environment."""

import shlex
import subprocess

from gpuclaim.base.errors import SchedulerError

_TIMEOUT = 60


def run(*command: str, stdin: str = "") -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            command, input=stdin, capture_output=True, errors="replace", timeout=_TIMEOUT
        )
    except OSError as error:
        raise SchedulerError(f"cannot run {command[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise SchedulerError(f"`{shlex.join(command)}` gave no answer in {_TIMEOUT} s") from None


def output(*command: str) -> str:
    done = run(*command)
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).split())
        raise SchedulerError(f"`{shlex.join(command)}` failed: {said}")
    return done.stdout
