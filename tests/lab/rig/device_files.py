"""Device files beyond /dev/nvidiaN, and what the kernel module shows in /proc and /sys."""

import contextlib
import os
import stat
from pathlib import Path

from tests.lab.rig import machine

# Reserved for local use, so they are never real devices.
_MAJOR, _CAPABILITIES_MAJOR = 61, 62


def make(path, minor, major=_MAJOR):
    """Makes a device file in the lab's own /dev, and returns its path."""
    Path(path).parent.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.mknod(path, stat.S_IFCHR, os.makedev(major, minor))
        os.chmod(path, 0o666)
    return path


def render_node(number):
    """Returns the file of a GPU of any vendor."""
    return make(f"/dev/dri/renderD{128 + number}", 128 + number)


def capabilities(gpu, instance):
    """Returns the two files that a MIG instance has besides its GPU's."""
    first = _first_capability(gpu, instance.gpu_instance)
    minors = (first, first + 1 + instance.compute_instance)
    return [make(f"/dev/nvidia-caps/nvidia-cap{n}", n, _CAPABILITIES_MAJOR) for n in minors]


def _first_capability(gpu, gpu_instance):
    return 3 + 135 * gpu.minor + 9 * gpu_instance


@contextlib.contextmanager
def kernel_module(driver):
    """Provides the instances' files, and what Slurm's AutoDetect reads of them and of the GPUs."""
    proc, pci = Path("/proc/driver"), Path("/sys/bus")
    drivers = f"195 nvidia\n 63 nvidia-caps-imex-channels\n{_CAPABILITIES_MAJOR:3} nvidia-caps\n"
    _write(majors := machine.WORK / "devices", f"Character devices:\n{drivers}")
    with (
        machine.mounted("-t", "tmpfs", "lab", proc),
        machine.mounted("-t", "tmpfs", "lab", pci),
        machine.mounted("--bind", majors, "/proc/devices"),
    ):
        minors = ["config 1\n", "monitor 2\n"]
        for gpu, instances in zip(driver.gpus, driver.instances, strict=True):
            bus_id = gpu.bus_id.lower()
            facts = (
                f"Model: \t {gpu.model}\nGPU UUID: \t {gpu.uuid}\nDevice Minor: \t {gpu.minor}\n"
            )
            _write(proc / "nvidia/gpus" / bus_id / "information", facts)
            _write(
                pci / "pci/drivers/nvidia" / bus_id / "local_cpulist", f"0-{os.cpu_count() - 1}\n"
            )
            # The table is fixed, but only the instances that exist have files.
            for gi in range(15):
                parts = enumerate(
                    ["", *(f"ci{ci}/" for ci in range(8))], _first_capability(gpu, gi)
                )
                minors += [f"gpu{gpu.minor}/gi{gi}/{part}access {n}\n" for n, part in parts]
            for instance in instances:
                capabilities(gpu, instance)
        _write(proc / "nvidia-caps/mig-minors", "".join(minors))
        yield


@contextlib.contextmanager
def graphics_files(driver):
    """Gives each GPU a file in /dev/dri, and yields those. The last is another maker's card."""
    cards = [*((gpu.bus_id.lower(), "0x10de") for gpu in driver.gpus), ("0000:01:00.0", "0x1a03")]
    paths = [render_node(number) for number in range(len(cards))]
    with machine.mounted("-t", "tmpfs", "lab", root := Path("/sys/class")):
        for path, (bus_id, vendor) in zip(paths, cards, strict=True):
            _write(root / bus_id / "vendor", f"{vendor}\n")
            (entry := root / "drm" / Path(path).name).mkdir(parents=True)
            (entry / "device").symlink_to(f"../../{bus_id}")
        yield paths


@contextlib.contextmanager
def numa_nodes(driver, cpus, host=()):
    """Gives each NUMA node of the driver's one of these CPUs. `host` is a prefix for commands."""
    folder = machine.WORK / f"bus{len(host)}"
    for gpu in driver.gpus:
        place = folder / "pci/devices" / gpu.bus_id.lower()
        _write(place / "local_cpulist", f"{cpus[gpu.numa_node]}\n")
    machine.run(*host, "mount", "--bind", folder, "/sys/bus")
    try:
        yield
    finally:
        machine.run(*host, "umount", "/sys/bus")


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
