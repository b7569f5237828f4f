"""The monitor's loop, on a GPU that answers as the test wishes."""

import json
import threading

from gpuclaim.base import processes
from gpuclaim.claims import usage
from gpuclaim.claims.record import JobClaim
from gpuclaim.monitor.launch import MonitorOrders
from gpuclaim.monitor.loop import Monitor
from gpuclaim.node.nvml.monitor import Load

UUID = "GPU-1"


class Scripted:
    """Its list of processes always fails. It raises an Xid just as the job ends."""

    def __init__(self, is_over):
        self.is_over, self.looks = is_over, 0

    def listen(self):
        return True

    def load(self):
        return Load(50)

    def errors_and_fault(self):
        return 0, None

    def new_xids(self):
        return [31] if self.is_over.is_set() else []

    def processes(self):
        self.looks += 1
        if self.looks == 2:
            self.is_over.set()
        raise KeyError("no such user")


def test_it_outlasts_an_error_logs_that_once_and_takes_a_last_look(root):
    claim = JobClaim("scripted", "7", processes.current().id, (UUID,), "nobody")
    orders, is_over = MonitorOrders({UUID: ""}, {UUID: "0"}, {UUID: 0}, [], None), threading.Event()
    with (root / "seen").open("w") as output:
        Monitor(claim, orders, {UUID: Scripted(is_over)}, [output.fileno()]).run(is_over)

    seen = (root / "seen").read_bytes()
    assert json.loads(seen)[UUID]["utilization_percent"] == 50
    assert [(f.xid, f.was_told) for f in usage.decode_faults(seen, claim)] == [(31, False)]
    assert (root / "var/log/gpuclaim.log").read_text().count("goes on after KeyError") == 1
