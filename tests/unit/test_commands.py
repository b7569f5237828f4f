"""The runner of commands keeps its deadline, whatever the program does."""

import threading
from pathlib import Path

import pytest

from gpuclaim.base import commands
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.base.processes import Process


def test_both_streams_are_text_whatever_their_bytes():
    done = commands.run(["sh", "-c", r"printf 'a\r\377'; printf é >&2; exit 3"])
    assert done.returncode == 3
    assert done.stdout == "a\r\ufffd"
    assert done.stderr == "é"


@pytest.mark.parametrize(
    "script",
    ["sleep 600", "exec >&- 2>&-; sleep 600", "sleep 600 &", "trap '' TERM; sleep 600"],
    ids=["plain", "closes its output", "a child keeps its output", "ignores SIGTERM"],
)
def test_a_program_that_never_ends_is_given_up(script):
    with pytest.raises(SchedulerError, match="gave no answer"):
        commands.run(["sh", "-c", script], deadline=Deadline(0.2))


def test_cancelling_kills_the_program_and_its_children(tmp_path):
    class OnceStarted(threading.Event):
        def is_set(self):
            return pid_file.exists()

    pid_file = Path(tmp_path, "pid")
    script = 'sleep 600 & echo $! >"$0.new"; mv "$0.new" "$0"; wait'
    with pytest.raises(SchedulerError):
        commands.run(["sh", "-c", script, str(pid_file)], cancel=OnceStarted())
    if child := Process.find(int(pid_file.read_text())):
        child.id.wait_until_gone(Deadline(60))
        assert not child.id.alive()


def test_failures_name_the_command_and_the_cause():
    with pytest.raises(SchedulerError, match="cannot run no-such-program: No such file"):
        commands.run(["no-such-program"])
    with pytest.raises(SchedulerError, match=r"`sh -c .*` failed: out of order"):
        commands.output("sh", "-c", "echo out of order >&2; exit 1")
