"""Runs a command on a terminal of its own, as a person would."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import termios

from tests.lab.rig import machine


class Terminal:
    def __init__(self, *command, columns=120, **options):
        self._keyboard, line = pty.openpty()
        fcntl.ioctl(line, termios.TIOCSWINSZ, struct.pack("4H", 40, columns, 0, 0))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), line)
        self.process = machine.start(
            *command,
            **streams,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            **options,
        )
        os.close(line)
        os.set_blocking(self._keyboard, False)
        self._screen = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)

    def screen(self):
        with contextlib.suppress(OSError):
            while chunk := os.read(self._keyboard, 1 << 16):
                self._screen += chunk
        return self._screen.decode(errors="replace")

    def expect(self, text):
        machine.wait_for(lambda: text in self.screen(), explain=self.screen)

    def type(self, text):
        os.write(self._keyboard, text.encode())


def on_terminal(*command, columns, env=None, **options):
    """What a person sees once the command has ended, without colours or an erased progress bar."""
    variables = {"COLUMNS": "", **(env or {})}
    with Terminal(*command, columns=columns, env=variables, **options) as terminal:
        machine.wait_for(
            lambda: (terminal.screen(), terminal.process.poll())[1] is not None,
            timeout=120,
            explain=terminal.screen,
        )
        return re.sub(r"\x1b\[[0-9;]*m|\r", "", terminal.screen().rpartition("\x1b[2K")[2])
