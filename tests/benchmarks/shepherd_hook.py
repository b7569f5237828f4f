"""Times the shepherd hook inside real jobs, from execd's call to the start of the shepherd."""

from tests.benchmarks.hooks import median_ms
from tests.lab.rig import machine
from tests.lab.rig.cell import NO_SENSOR, Cell
from tests.lab.rig.driver import Driver
from tests.lab.rig.machine import LAUNCHERS, WORK

NOTE_TIME = f'echo "$EPOCHREALTIME" >>{WORK}/times'
ONE_TASK = 'qrsh -inherit {} "$@"'.format


def measure(options):
    Driver()
    cell = Cell(set_up=NO_SENSOR)
    cell.add_node2()
    cell.define_consumables(gpu="YES")
    # One script notes the time before the hook, and another after it. Turn about, it is left out.
    last = machine.script(f"{NOTE_TIME}; exec /usr/lib/gridengine/sge_shepherd -bg", "/bin/bash")
    for host in ("node1", "node2"):
        (LAUNCHERS / f"gpuclaim-next-shepherd.{host}").write_text(f"{last}\n")
    choice = WORK / "choice"
    cell.reconfigure(
        shepherd_cmd=machine.script(
            f'read -r next <{choice}; {NOTE_TIME}; exec "$next"', "/bin/bash"
        )
    )

    def seconds(program, *request, **settings):
        """The time that each of one job's shepherds waited, in order."""
        choice.write_text(f"{program}\n")
        (WORK / "times").unlink(missing_ok=True)
        cell.submit("-masterq" if request else "-q", "all.q@node1", *request, **settings).finish()
        times = list(map(float, (WORK / "times").read_text().split()))
        return [after - before for before, after in zip(times[::2], times[1::2], strict=True)]

    hook, spread = LAUNCHERS / "gpuclaim-shepherd", ["-pe", "mpi", "2", "-l", "gpu=1"]
    rows = [
        (*seconds(last), *seconds(hook), *seconds(hook, *spread, script=ONE_TASK("node2"))[1:])
        for _ in range(options.rounds)
    ]
    cell.stop()
    without, *others = map(median_ms, zip(*rows, strict=True))
    print(f"What the shepherd hook adds, median of {options.rounds}, turn about")
    for title, ms in zip(("a job", "a host's first task", "a later task"), others, strict=True):
        print(f"  {title:20} {ms - without:5.1f} ms")
