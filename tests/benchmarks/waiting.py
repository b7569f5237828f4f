"""Measures what a queue of users' claims costs, as it grows step by step."""

import os
import time

from tests.benchmarks.claims import timed
from tests.benchmarks.hooks import median_ms
from tests.lab.rig import machine
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import run
from tests.lab.rig.programs import Program, holding, wait_until_queued

GPUS, LENGTHS, SECONDS = 8, (10, 30, 100, 200), 60
WAITER = """
import time
with gpuclaim.claim(wait=True, placeholder=None):
    say(time.monotonic())
    input()
"""


def cpu_seconds():
    """Of every process in the lab but this one."""
    others = (machine.stat_fields(pid) for pid, _ in machine.command_lines() if pid != os.getpid())
    ticks = sum(int(field) for fields in others if fields for field in fields[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def join_queue(waiters):
    waiters.append(Program(WAITER))
    wait_until_queued(waiters[-1].pid)


def measure(options):
    Driver(uniform_node(GPUS))
    owners, waiters = [holding("placeholder=None") for _ in range(GPUS)], []
    print(f"Waiters for {GPUS} claimed GPUs: CPU over {SECONDS} s, with their probes")
    for length in LENGTHS:
        while len(waiters) < length:
            join_queue(waiters)
        before = cpu_seconds()
        time.sleep(SECONDS)
        percent = 100 * (cpu_seconds() - before) / SECONDS
        status = median_ms([timed(run, "gpuclaim", "status") for _ in range(3)])
        delays = []
        for _ in range(options.rounds):
            released = time.monotonic()
            owners.pop(0).end()
            owners.append(waiters.pop(0))
            delays.append(owners[-1].hear() - released)
            join_queue(waiters)
        print(
            f"  {length:3}: {percent:4.1f}% of a core, status {status:.0f} ms, hand-over "
            f"{median_ms(delays):.0f} ms (most {1000 * max(delays):.0f})",
            flush=True,
        )
        if percent > 100:
            print("  A longer queue could overload this machine.")
            break
