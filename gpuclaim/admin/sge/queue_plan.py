"""The changes that an install makes for one queue."""

from collections.abc import Iterator, Mapping, Sequence

from gpuclaim.admin.node_setup import NodeFacts
from gpuclaim.admin.sge import cell_settings, site_hooks, task_hook
from gpuclaim.admin.sge.cell_settings import QueueHook, Setting
from gpuclaim.admin.sge.exec_hosts import NodeFiles
from gpuclaim.admin.sge.gpu_complex import GpuComplex
from gpuclaim.admin.sge.journal import Change, Journal
from gpuclaim.admin.sge.kinds import Kinds
from gpuclaim.schedulers.sge import qconf

Nodes = Mapping[str, NodeFacts]


class QueuePlan:
    """The changes that one queue needs on its hosts with GPUs, in three stages."""

    def __init__(
        self, queue: str, nodes: Nodes, gpu: GpuComplex, journal: Journal, queue_per_model: bool
    ) -> None:
        self.queue, self._nodes, self._gpu, self._journal = queue, nodes, gpu, journal
        self.kinds = Kinds(queue, nodes, gpu.config, journal, queue_per_model)

    def groundwork(self, hooked: Sequence[str]) -> Iterator[Change]:
        """Yields the complexes, and what has to be on each host before a job calls a hook."""
        yield self._gpu.definition()
        yield from self.kinds.complexes()
        yield from self._gpu.configuration(self._nodes)
        for host, node in self._nodes.items():
            yield Change(NodeFiles(host), None if node["missing"] else "present", "present")
            yield from self.kinds.notes(host)
            if host in hooked:
                yield from task_hook.changes(host, node, self._journal)

    def hooks(self) -> Iterator[Change]:
        admin_hosts = qconf.lines("-sh")
        for host, node in self._nodes.items():
            wanted: list[tuple[Setting, str | None]] = [*self.kinds.queue_settings(host)]
            if host not in admin_hosts:
                wanted.append((cell_settings.SubmitHost(host), "yes"))
            for hook in ("epilog", "prolog"):
                sites_own = site_hooks.displaced(QueueHook(self.queue, host, hook), self._journal)
                command = site_hooks.chained(node.get("launchers", node["bin"]), hook, sites_own)
                names = (self.queue, *self.kinds.queues(host))
                wanted += [(QueueHook(name, host, hook), command) for name in names]
            yield from (Change(setting, setting.read(), value) for setting, value in wanted)

    def offers(self) -> Iterator[Change]:
        for host, node in self._nodes.items():
            wanted: list[tuple[Setting, str | None]] = []
            if self._gpu.config.complex_type == "count":
                sensors = [
                    *site_hooks.sensors(host, self._journal),
                    f"{node['bin']}/gpuclaim-sensor",
                ]
                wanted.append((cell_settings.LoadSensors(host), ",".join(sensors)))
                wanted.append(
                    (cell_settings.Capacity(self._gpu.entry.name, host), str(node["gpus"]))
                )
            wanted += self.kinds.offers(host)
            yield from (Change(setting, setting.read(), value) for setting, value in wanted)
