"""Makes a cgroup in which only some GPUs can be opened, and proves that."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from gpuclaim.base import children, files, processes
from gpuclaim.base.errors import ConfinementError
from gpuclaim.confinement import cgroups
from gpuclaim.confinement.cgroups import Cgroup
from gpuclaim.node import device_files
from gpuclaim.node.gpus import Gpu


def confine(cgroup: Cgroup, own: Sequence[Gpu], pid: int | None) -> list[str]:
    """Makes the cgroup, and moves the process into it. Returns the files that it is denied."""
    try:
        files.make_folder(cgroup.path)
        with _moving(pid, cgroup):
            denied = restrict(cgroup, own)
        _prove(cgroup, own, denied)
    except OSError as error:
        remedy = "run the hooks as root@"
        if os.geteuid() == 0:
            remedy = "root must be allowed to make cgroups, and on cgroup2 to load BPF programs"
        place = error.filename or cgroup.path
        raise ConfinementError(f"{place}: {error.strerror}", remedy) from None
    return denied


def restrict(cgroup: Cgroup, own: Sequence[Gpu], spares_root: bool = False) -> list[str]:
    """Denies the cgroup all other GPUs and instances, and returns their files. It may be new.

    The control, UVM and NVSwitch devices stay open. Only cgroup v2 can tell root from others.
    """
    if unknown := [gpu for gpu in own if gpu.minor is None]:
        raise ConfinementError(
            f"the driver does not tell GPU {unknown[0].number}'s device file", "update the driver"
        )
    for gpu in own:
        if gpu.instance and not (len(gpu.instance.files) == 2 and device_files.capability_major()):
            raise ConfinementError(
                f"the driver does not tell GPU {gpu.label}'s files in /dev/nvidia-caps",
                "update the driver",
            )
    denied = device_files.of_other_gpus(own)
    numbers = {os.stat(path).st_rdev for path in denied} | device_files.numbers_of_later_files(own)
    files.make_folder(cgroup.path)
    if cgroup.version == 2:
        from gpuclaim.confinement import cgroup_v2

        cgroup_v2.deny(cgroup.path, numbers, spares_root)
    else:
        for number in numbers:
            rule = f"c {os.major(number)}:{os.minor(number)} rwm"
            files.append(f"{cgroup.path}/devices.deny", rule)
    return denied


@contextlib.contextmanager
def _moving(pid: int | None, cgroup: Cgroup) -> Iterator[None]:
    """Moves the process while the block runs. The kernel makes a first move wait for some 10 ms."""
    errors: list[OSError] = []

    def move() -> None:
        try:
            if pid:
                cgroup.add(pid)
        except OSError as error:
            errors.append(error)

    mover = children.start_thread(move)
    try:
        yield
    finally:
        mover.join()
    if errors:
        raise errors[0]


def _prove(cgroup: Cgroup, own: Sequence[Gpu], denied: Sequence[str]) -> None:
    """Enters the cgroup for a moment, and tries the files. A rule can be accepted and not hold."""
    home = cgroups.of(processes.current())
    own_files = [device_files.path_of(gpu.minor or 0) for gpu in own]
    cgroup.add(os.getpid())
    try:
        still_open = next((path for path in denied if not device_files.is_denied(path)), None)
        shut = [p for p in own_files if os.path.exists(p) and not os.access(p, os.R_OK | os.W_OK)]
        shut += filter(device_files.is_denied, device_files.of_own_instances(own))
    finally:
        home.add(os.getpid())
    if still_open:
        raise ConfinementError(
            f"{still_open} can still be opened in {cgroup.path}",
            "if a parent cgroup allows devices by a wildcard, list them one by one",
        )
    if shut:
        raise ConfinementError(
            f"its own {shut[0]} cannot be opened in {cgroup.path}",
            "check the parent cgroups' rules",
        )
