"""Finding cgroups and CPUs, on /proc and /sys as other machines have them."""

import os
from types import SimpleNamespace

import pytest

from gpuclaim.base import files
from gpuclaim.base.errors import ConfinementError
from gpuclaim.confinement import cgroups, cpus
from tests.unit.nodes import gpu

EXECD = SimpleNamespace(
    read=lambda _: (
        "5:cpu,devices:/system.slice\n1:name=systemd:/a\n0::/system.slice/execd.service\n"
    )
)


@pytest.fixture
def mounts(tmp_path, monkeypatch):
    """Takes each mount's folder, root, type and options, and a cgroup that is to be seen there."""

    def mount(*rows):
        lines = ["22 1 8:1 / / rw - ext4 /dev/sda1 rw"]
        for folder, root, kind, options, cgroup in rows:
            lines.append(
                f"30 22 0:9 {root} {tmp_path}/{folder} rw shared:9 - {kind} none {options}"
            )
            (tmp_path / folder / cgroup).mkdir(parents=True)
            (tmp_path / folder / cgroup / "cgroup.procs").touch()
        monkeypatch.setattr(files, "read_text", lambda _: "\n".join(lines))

    return mount


V1 = ("v1", "/", "cgroup", "rw,cpu,devices", "system.slice")
V2 = ("v2", "/", "cgroup2", "rw,nsdelegate", "system.slice/execd.service")


@pytest.mark.parametrize(
    ("rows", "folder"),
    [
        ([V1, V2], "v2/system.slice/execd.service"),
        ([V1], "v1/system.slice"),
        ([("v2", "/system.slice", "cgroup2", "rw", "execd.service")], "v2/execd.service"),
        ([("v2", "/user.slice", "cgroup2", "rw", "."), V1], "v1/system.slice"),
    ],
    ids=["hybrid", "legacy", "a container's part", "another's part"],
)
def test_version_2_is_used_wherever_it_shows_the_process(mounts, tmp_path, rows, folder):
    mounts(*rows)
    assert cgroups.of(EXECD).path == str(tmp_path / folder)


def test_a_node_with_no_usable_hierarchy_says_so(mounts):
    mounts(("memory", "/", "cgroup", "rw,memory", "system.slice"))
    with pytest.raises(ConfinementError, match="is mounted; mount one"):
        cgroups.of(EXECD)


@pytest.mark.parametrize(
    ("nodes", "allowed", "cores", "bound"),
    [
        ([0], range(16), 4, [0, 1, 2, 3, 8, 9, 10, 11]),
        ([0], range(16), 5, []),
        ([0, 1], range(16), 1, []),
        ([1], [0, 1, 4, 5], 2, [4, 5]),
        ([1], [0, 1], 1, []),
    ],
    ids=["fits", "threads are not cores", "both nodes", "within the mask", "outside the mask"],
)
def test_cpus_on_two_numa_nodes_of_four_cores(monkeypatch, nodes, allowed, cores, bound):
    gpus, masks = [gpu(number) for number in nodes], []
    sysfs = {
        f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}\n"
        for n in range(16)
    }
    for number, near in enumerate(["0-3,8-11\n", "4-7,12-15\n"]):
        sysfs[f"/sys/bus/pci/devices/{gpu(number).bus_id.lower()}/local_cpulist"] = near
    monkeypatch.setattr(files, "read_text", sysfs.__getitem__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, mask: masks.append(sorted(mask)))
    assert cpus.bind(1, gpus, cores) == bound
    assert masks == ([bound] if bound else [])
