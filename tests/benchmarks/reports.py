"""What a report costs, and the status of a large cluster."""

import itertools
import json
import os
import statistics
import sys
import time

from tests.lab.rig import machine
from tests.lab.rig.cell import Cell
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import WORK, run, wait_for
from tests.unit import made_up

PARSE = "import json\nfor line in open('history'): json.loads(line)"
HOSTS, RUNS = 500, 3


def cpu_and_memory(*command):
    """Returns a command's CPU seconds, and its peak in MiB."""
    with open(os.devnull, "w") as nowhere:
        _, status, used = os.wait4(machine.start(*command, stdout=nowhere).pid, 0)
    assert status == 0
    return used.ru_utime + used.ru_stime, used.ru_maxrss / 1024


def write_history(count):
    lines = itertools.islice(itertools.cycle(made_up.january(hosts=50)), count)
    with (WORK / "history").open("w") as file:
        for job, line in enumerate(lines):
            own = {"job": f"{job}.1", "shown_as": str(job), "user": f"user{job % 200}"}
            print(json.dumps({**line, **own}, separators=(",", ":")), file=file)


def measure_reports():
    kinds = ("--by user", "--by project", "--by model", "--by job --csv", "--html page.html")
    commands = {kind: ["gpuclaim", "report", "history", *kind.split()] for kind in kinds}
    commands = {"json.loads": [sys.executable, "-c", PARSE], **commands}
    for count in (100_000, 1_000_000):
        write_history(count)
        runs = [{n: cpu_and_memory(*c) for n, c in commands.items()} for _ in range(RUNS)]
        medians = {name: statistics.median(each[name] for each in runs) for name in commands}
        for name, (seconds, mib) in medians.items():
            ratio = seconds / medians["json.loads"][0]
            print(f"{count:,} lines, {name}: {seconds:.1f} s of CPU, {ratio:.2f}x, {mib:.0f} MiB")


def measure_status():
    """A script answers in place of qhost, with many copies of a real node's status."""
    driver, cell = Driver(uniform_node(8)), Cell()
    for _ in range(4):
        cell.submit("-l", "gpu=2", script="exec sleep 600")
    wait_for(lambda: len(driver.in_use()) == 8)
    status = json.loads(run("gpuclaim", "status", "--json").stdout)
    (WORK / "answer").write_text(made_up.qhost_answer({f"node{n}": status for n in range(HOSTS)}))
    (qhost := WORK / "qhost").write_text(
        f"#!/bin/sh\necho >>{WORK}/calls\nexec cat {WORK}/answer\n"
    )
    qhost.chmod(0o755)
    times, path = [], {"PATH": f"{WORK}:{os.environ['PATH']}"}
    for _ in range(RUNS):
        began = time.perf_counter()
        table = run("gpuclaim", "status", "--hosts", "@all", env=path).stdout
        times.append(time.perf_counter() - began)
        assert table.count(" claimed ") == 8 * HOSTS
    queries = len((WORK / "calls").read_text()) / RUNS
    print(f"Status of {HOSTS} nodes: {statistics.median(times):.2f} s, {queries:g} query")
    cell.end_jobs()
    cell.stop()


def measure(options):
    measure_status()
    measure_reports()
