"""Cells that were there before gpuclaim, with policies of their own."""

import json
import re

import pytest

from tests.lab.rig.cell import (
    HOSTS,
    add_queue,
    configuration,
    edited,
    listed,
    qconf,
    set_complexes,
)
from tests.lab.rig.machine import run, wait_for


def add_gpu_complex(columns="YES JOB 0"):
    """`columns` are requestable, consumable and default. No host gets a capacity."""
    set_complexes(f"{qconf('-sc')}gpu gpu INT <= {columns} 0\n")


def owners_and_scavengers(cell, subordinates="low.q=1", counted="JOB", **low):
    """Jobs in all.q suspend those in low.q. Each queue counts four GPUs, and no host any."""
    add_gpu_complex(f"YES {counted} 0")
    add_queue("low.q", complex_values="gpu=4", seq_no=10, **low)
    cell.set_queue(complex_values="gpu=4", subordinate_list=subordinates)


def install(*options, **settings):
    """Runs the README's command, and waits until the sensors report."""
    hosts = ",".join(sorted({name.partition("@")[2] for name in run("qselect").stdout.split()}))
    done = run("gpuclaim", "install", "sge", "--hosts", hosts, *options, **settings)
    for host in hosts.split(",") if not done.returncode and "--dry-run" not in options else ():
        wait_for(lambda host=host: re.search(r"gpu\w*=[1-9]", load_values(host)))
    return done


def load_values(host="node1"):
    return re.search(r"load_values +(.*)", edited(qconf("-se", host)))[1]


def comes_to_report(value, host="node1"):
    wait_for(lambda: value in load_values(host), explain=lambda: load_values(host))


def findings(*options):
    """What the doctor says, by level."""
    done = run("gpuclaim", "doctor", "--scheduler", "sge", "--json", *options, check=False)
    found = json.loads(done.stdout or pytest.fail(done.stderr))["findings"]
    return [f"{each['level']}: {each['message']}; {each['remedy']}" for each in found]


def amiss():
    return [finding for finding in findings() if not finding.startswith("ok")]


def has_been_passed_over(cell, job):
    """Whether the job still waits once the scheduler has started one that came after it."""
    cell.submit("-l", "gpu=0", "-p", "-1000").finish()
    return job.states() == ["qw"] and not job.output


def everything():
    """All of the cell's configuration that an install might touch."""
    shown = [qconf("-sc"), qconf("-ss"), run("qconf", "-srqs", check=False).stdout]
    shown += (qconf("-sq", queue) for queue in listed("-sql"))
    shown += map(configuration, ("global", *HOSTS))
    shown += (
        re.sub(r"(?m)^(load_values|processors).*", "", edited(qconf("-se", h))) for h in HOSTS
    )
    return [" ".join(line.split()) for line in "".join(shown).replace("\\\n", "").splitlines()]
