"""Whether this user may make an install's changes. It is checked before the first is made."""

import os
from collections.abc import Iterator, Mapping

from gpuclaim.admin.node_setup import NodeFacts
from gpuclaim.base import processes
from gpuclaim.schedulers.sge import qconf
from gpuclaim.schedulers.sge.cell import common_folder


def missing(nodes: Mapping[str, NodeFacts]) -> Iterator[str]:
    """Yields a sentence for each right that this user lacks, in the cell or on these hosts."""
    if (user := processes.user_name(os.geteuid())) not in qconf.lines("-sm"):
        yield f"{user} is no manager of the cell; run this as root."
    if not os.access(common_folder(), os.W_OK):
        yield f"{user} cannot write the journal in {common_folder()}; run this where root can."
    for host, node in nodes.items():
        if folder := node.get("read_only"):
            yield f"on {host}, you cannot write to {folder}."
