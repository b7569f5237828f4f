import asyncio
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuclaim.base import interrupts


@pytest.fixture
def events():
    """What has happened, in order. SIGTERM adds to it."""
    happened = []
    before = signal.signal(signal.SIGTERM, lambda *_: happened.append("stopped"))
    yield happened
    signal.signal(signal.SIGTERM, before)


def test_one_request_to_stop_waits_for_the_block(events):
    with interrupts.postponed(), interrupts.postponed():
        signal.raise_signal(signal.SIGTERM)
        events.append("noted")
    signal.raise_signal(signal.SIGTERM)
    assert events == ["noted", "stopped", "stopped"]


def test_only_ctrl_c_cuts_it_short(events):
    before = signal.signal(signal.SIGINT, lambda *_: events.append("interrupted"))
    try:
        with interrupts.postponed():
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
            events.append("noted")
            signal.raise_signal(signal.SIGINT)
            events.append("too late")
    finally:
        signal.signal(signal.SIGINT, before)
    assert events == ["noted", "interrupted", "stopped", "stopped", "too late"]


def test_an_event_loop_hears_of_a_signal_once():
    async def heard():
        calls, done, loop = [], asyncio.Event(), asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, calls.append, "stopped")
        loop.add_signal_handler(signal.SIGUSR1, done.set)
        with interrupts.postponed():
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGUSR1)
        await done.wait()
        return calls

    assert asyncio.run(heard()) == ["stopped"]


def test_children_and_other_threads_notice_nothing():
    def childs_signals():
        with interrupts.postponed():
            return subprocess.check_output(command)

    command = ["grep", "-E", "SigIgn|SigBlk", "/proc/self/status"]
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)  # As under nohup.
    try:
        with ThreadPoolExecutor() as threads:
            in_a_thread = threads.submit(childs_signals).result()
        assert childs_signals() == in_a_thread == subprocess.check_output(command)
    finally:
        signal.signal(signal.SIGHUP, before)
