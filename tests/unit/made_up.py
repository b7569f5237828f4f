"""A department's history, and a large cluster's status, for pages and benchmarks."""

import json
import random
import time
from datetime import datetime

from gpuclaim.schedulers.sge import published

# Each user's project, usual number of GPUs, and usual utilisation.
USERS = {
    "alice": ("vision", 4, 88),
    "bob": ("speech", 2, 24),
    "carol": ("vision", 2, 71),
    "dave": ("proteins", 1, 55),
    "erin": ("speech", 1, 80),
    "frank": ("teaching", 1, 9),
}
MODELS = {"NVIDIA A100-SXM4-40GB": 40960, "NVIDIA H100 80GB HBM3": 81559, "Tesla V100": 16384}
XID = {"kind": "xid", "xid": 79, "cause": "Xid 79 (it fell off the bus)", "blame": "hardware"}


def january(hosts=6):
    """Yields the lines of hosts with four GPUs each, on which one batch of jobs follows another."""
    choose, job = random.Random(1), 0
    for number in range(hosts):
        model, now = list(MODELS)[number % len(MODELS)], datetime(2026, 1, 1).timestamp()
        while (day := datetime.fromtimestamp(now)).month == 1:
            is_quiet = day.weekday() > 4 or day.day < 5
            seconds, free = choose.randrange(2 * 3600, 20 * 3600), [0, 1, 2, 3]
            for user in choose.sample(list(USERS), 1 if is_quiet else 4):
                project, count, usual = USERS[user]
                taken, free, job = free[:count], free[count:], job + 1
                percent = max(0, min(100, round(choose.gauss(usual, 9))))
                use = {"model": model, "sampled_seconds": seconds, "utilization_percent": percent}
                use["peak_memory_mib"] = MODELS[model] * (percent + 10) // 120
                use["energy_joules"] = seconds * (60 + 2.5 * percent)
                gpus = [{"uuid": f"GPU-{number}-{n}", "index": str(n), **use} for n in taken]
                if gpus and job % 400 == 0:
                    gpus[0]["faults"] = [{**XID, "count": 1, "time": now + seconds}]
                line = {"version": 1, "host": f"node{number + 1}", "job": f"{job}.1", "user": user}
                line.update(shown_as=str(job), name="train", project=project, queue="gpu.q")
                line.update(start=now, end=now + seconds, end_is_upper_bound=False, gpus=gpus)
                if gpus:
                    yield line
            now += seconds + choose.randrange(3 * 3600)


def write_history(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def qhost_answer(statuses, age=0):
    """What `qhost -F -xml` prints of hosts whose sensors have reported these."""
    entries = []
    for name, status in statuses.items():
        packed = published.pack(json.dumps([time.time() - age, status, None]).encode())
        others = (f"<resourcevalue name='v{n}' dominance='hl'>0</resourcevalue>" for n in range(40))
        entries.append(
            f"<host name='{name}'>\n<hostvalue name='load_avg'>0.1</hostvalue>\n{''.join(others)}\n"
            f"<resourcevalue name='gpu_status' dominance='hl'>{packed}</resourcevalue>\n</host>\n"
        )
    return f"<?xml version='1.0'?>\n<qhost>\n{''.join(entries)}</qhost>\n"
