"""Tells a host that has no GPU from one whose driver is broken."""

from gpuclaim.base import commands
from gpuclaim.base.errors import DriverError
from gpuclaim.node.gpus import NO_LIBRARY, NO_MODULE

HAS_GPU = "grep -qs '^pci:v000010DE.*bc03' /sys/bus/pci/devices/*/modalias"
"""A shell command that succeeds if the PCI bus has a display controller of NVIDIA's.

It needs neither the driver nor gpuclaim, so it can be sent to any host.
"""


def has_gpu_on_bus() -> bool:
    return not commands.run(["/bin/sh", "-c", HAS_GPU], {"PATH": "/usr/bin:/bin"}).returncode


def has_no_gpu(error: DriverError) -> bool:
    """Whether the driver has failed only for want of a GPU."""
    return (error.cause, error.remedy) in (NO_LIBRARY, NO_MODULE) and not has_gpu_on_bus()
