"""Recognises a host that belongs to a cluster, but has no GPU of its own."""

import contextlib
import os

from gpuclaim import schedulers
from gpuclaim.base.errors import DriverError, GpuClaimError
from gpuclaim.base.text import short_host
from gpuclaim.node.presence import has_no_gpu
from gpuclaim.schedulers.client import BatchClient


def cluster_of_login_host(error: DriverError, scheduler: str | None = None) -> BatchClient | None:
    """Returns the cluster's client, if the driver has failed only because this is such a host."""
    with contextlib.suppress(GpuClaimError):
        if has_no_gpu(error):
            client, here = schedulers.client_for(scheduler), short_host(os.uname().nodename)
            if isinstance(client, BatchClient) and here not in map(short_host, client.gpu_hosts()):
                return client
    return None
