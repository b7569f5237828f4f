"""The installer on a real qmaster with many hosts. A script answers for each in place of ssh."""

import json
import resource
import time

from gpuclaim.admin.sge.journal import Change, Journal
from gpuclaim.hosts.remote import MARK
from tests.lab.rig import machine
from tests.lab.rig.cell import BARE, INSTALL, Cell, edited, load, qconf
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import WORK, run, text_of

_STAGES = 4


def add_hosts(cell, numbers):
    with open("/etc/hosts", "a") as file:
        file.writelines(f"127.1.{n // 250}.{n % 250 + 1} gpu{n}\n" for n in numbers)
    template = edited(qconf("-se", "node2"))
    keys = ("load_values", "processors")
    template = "".join(line for line in template.splitlines(True) if not line.startswith(keys))
    for number in numbers:
        load("-Ae", edited(template, hostname=f"gpu{number}"))
    cell.set_queue(hostlist=" ".join(f"gpu{n}" for n in range(numbers.stop)))


def journals_cpu():
    """The seconds that it takes to read the journal, and then to note and save all of it anew."""
    began = time.process_time()
    stored, journal = Journal.load(), Journal()
    for setting, entry in stored.entries.items():
        journal.note(Change(setting, entry.before, entry.ours), cell=None)
    for _ in range(_STAGES):
        journal.save()
    return time.process_time() - began, len(journal.entries)


def measure(options):
    Driver(uniform_node(4))
    cell = Cell(set_up=BARE)
    facts = json.loads(run("gpuclaim", "install", "node", "--inspect").stdout)
    (WORK / "facts").write_text(json.dumps(facts))
    answer = (
        f"echo; echo {MARK}; case $* in *--inspect*) cat {WORK}/facts;; esac; echo; echo {MARK}"
    )
    ssh = machine.wrapped("ssh", answer)["PATH"].partition(":")[0]
    spy = machine.wrapped("qconf", f'echo "$2" >>{WORK}/calls; exec "$@"')
    variables = {"PATH": f"{ssh}:{spy['PATH']}"}
    print("\nhosts  seconds  its CPU  qconf reads  writes  settings  journal's CPU")
    for before, count in ((0, 50), (50, 100), (100, 200)):
        add_hosts(cell, range(before, count))
        (WORK / "calls").write_text("")
        began, used = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
        run(*INSTALL, "--queue=all.q", "--force", env=variables, timeout=600)
        seconds, now = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = now.ru_utime + now.ru_stime - used.ru_utime - used.ru_stime
        calls = text_of(WORK / "calls").split()
        reads = sum(call.startswith("-s") for call in calls)
        journal, settings = journals_cpu()
        print(
            f"{count:5}  {seconds:7.1f}  {cpu:7.1f}  {reads:11}  {len(calls) - reads:6}  "
            f"{settings:8}  {journal:13.3f}"
        )
        cell.uninstall(env=variables)
    cell.stop()
