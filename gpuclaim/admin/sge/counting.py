"""How Grid Engine is to count one host's GPUs, so that its queues go on meaning the same.

The host's capacity does it wherever it can. But that applies to all of the host's queues alike. It
would give GPUs to a queue that had none, carry a forced or default request into that queue, and
keep a job from ever being sent to displace another. Nor can it count a model across queues.
There a quota counts instead, with a rule for each pool of queues, and limits from the sensor.
"""

import itertools
from collections.abc import Iterator, Sequence

from gpuclaim.admin.sge import quota_sets
from gpuclaim.admin.sge.cell_state import Cell
from gpuclaim.admin.sge.host_queues import amount
from gpuclaim.admin.sge.journal import Journal
from gpuclaim.admin.sge.model_queues import ModelQueues, Wanted
from gpuclaim.admin.sge.quota_sets import Rule
from gpuclaim.admin.sge.settings import Capacity, HostNote, HostRules, HostValue
from gpuclaim.base.errors import Problem
from gpuclaim.config import Config
from gpuclaim.schedulers.sge import resources
from gpuclaim.schedulers.sge.host_resources import GPUCLAIM, NOBODY, SITE, Pool, pool_name
from gpuclaim.schedulers.sge.resources import Offer

PREEMPT = "--preempt"


class Counting:
    """The plan for one host. `preempt` is the admin's wish, if they have stated one now."""

    def __init__(
        self,
        devices: Sequence[Offer],
        copies: ModelQueues,
        cell: Cell,
        config: Config,
        journal: Journal,
        preempt: bool | None = None,
    ) -> None:
        self._devices, self._copies, self._cell, self._config = devices, copies, cell, config
        self._journal, self.queues, self.host = journal, copies.queues, copies.queues.host
        self.gpu_capacity = Capacity(config.complex, self.host)
        is_counted = config.complex_type == "count"  # A resource map has its own ways.
        self._consumables = resources.consumables(devices, config) if is_counted else []
        self.preemption = self.queues.preemption() if is_counted else {}
        self.requeuer = self._choose_requeuer(preempt) if self.preemption else ""
        self._below = self.preemption if self.requeuer in (GPUCLAIM, SITE) else {}
        self._levels: dict[tuple[str, ...], list[str]] = {}
        """The GPU queues, by the queues below them."""
        for queue in self.queues.with_gpus:
            self._levels.setdefault(tuple(self._below.get(queue, ())), []).append(queue)
        has_cpu_queue = self.queues.counts_in_queues and self.queues.with_gpus != self.queues.names
        needs_pools = is_counted and (has_cpu_queue or self._below or copies.originals[1:])
        self.pools = list(self._make_pools()) if needs_pools else []

    def notes(self) -> Wanted:
        """Returns what the host's hooks and sensor must know."""
        subordinates = (
            f"{name}={','.join(low for each in lower for low in self._copies.with_copies(each))}"
            for queue, lower in self._below.items()
            for name in self._copies.with_copies(queue)
        )
        return {
            HostNote(self.host, "pools"): " ".join(map(str, self.pools)) or None,
            HostNote(self.host, "subordinates"): " ".join(subordinates) or None,
            HostNote(self.host, "requeuer"): self.requeuer or None,
        }

    def capacities(self) -> Wanted:
        """Returns the host's own capacities. Each level of preemption may book all that it has."""
        levels = max(1, len(self._levels))
        wanted: Wanted = {
            Capacity(each.name, self.host): str(int(each.value(self._devices)) * levels)
            for each in self._consumables
        }
        if self.pools and self.queues.counts_in_queues:
            wanted[self.gpu_capacity] = None
        return wanted

    def rules(self) -> Wanted:
        """Returns the quota's rules, and the limits that hold until the sensor reports."""
        rules = [
            Rule({"queues": ",".join(queues)}, {p.resource: f"${p.load_value}" for p in pools})
            for queues, pools in itertools.groupby(self.pools, lambda pool: pool.queues)
        ]
        parts = {each.name: "0" for each in self._consumables[1:]}
        if parts and (others := [q for q in self.queues.names if q not in self.queues.with_gpus]):
            rules.append(Rule({"queues": ",".join(others)}, parts))
        limits: Wanted = {}
        for pool in self.pools:
            resource = resources.of_pool(pool, self._config)
            limits[HostValue(pool.load_value, self.host)] = resource.value(self._devices)
        text = quota_sets.as_text(sorted(rules, key=str))
        return {**limits, HostRules(quota_sets.POOLS, self.host): text}

    def obstacles(self) -> Iterator[Problem]:
        """Yields each policy that cannot be kept."""
        if self.preemption and not self.requeuer and self._preempts_today():
            yield Problem(
                f"{self._who_preempts()}, but a suspended job keeps its GPUs",
                f"install with {PREEMPT} to requeue those whose GPUs are needed, or with "
                "--no-preempt to wait for them",
            )
        name, cell = self._config.complex, self._cell
        is_new = not (self.queues.capacity or self.queues.counts_in_queues or self.queues.limits)
        # Where other hosts have a capacity, the site means it to apply to all of a host's jobs.
        is_usual = any(name in values for values in cell.host_values.values())
        if self._consumables and is_new and not is_usual and (rule := self.rule_of_complex()):
            yield Problem(
                f"{rule}, which would now apply to every job",
                f"put {name}=N in the complex_values of its GPU queue, or of the host",
            )

    def rule_of_complex(self) -> str | None:
        """Says how the complex affects jobs that do not ask for it, if it does."""
        if not (entry := self._cell.complexes.get(self._config.complex)):
            return None
        if entry.requestable == "FORCED":
            return f"{entry.name} is forced"
        return f"{entry.name} defaults to {entry.default}" if amount(entry.default) else None

    def about_preemption(self) -> Problem | None:
        """Says what happens when a job needs the GPUs of a subordinate queue's."""
        if not self.preemption:
            return None
        then, advice = {
            GPUCLAIM: ("and requeue those whose GPUs they need", ""),
            SITE: (
                "and get the GPUs of those that your ckpt_list or suspend_method requeues",
                f"install with {PREEMPT} to have any job requeued whose GPUs are needed",
            ),
        }.get(
            self.requeuer, ("but wait for their GPUs", f"install with {PREEMPT} to requeue those")
        )
        return Problem(f"{self._who_preempts()}, {then}", advice)

    def _who_preempts(self) -> str:
        lower = dict.fromkeys(itertools.chain(*self.preemption.values()))
        return (
            f"jobs in {' and '.join(self.preemption)} suspend those in the subordinate "
            f"{' and '.join(lower)}"
        )

    def _choose_requeuer(self, preempt: bool | None) -> str:
        """A wish lasts, and holds for a host that is set up later too."""
        if preempt is not None:
            return GPUCLAIM if preempt else NOBODY
        wishes = {
            entry.ours
            for setting, entry in self._journal.entries.items()
            if isinstance(setting, HostNote) and setting.field == "requeuer"
        } & {GPUCLAIM, NOBODY}
        own = HostNote(self.host, "requeuer")
        noted = self._journal.our_value(own) or own.read(self._cell)
        if noted in (GPUCLAIM, NOBODY):
            return str(noted)
        if len(wishes) == 1:
            return str(wishes.pop())
        lower = set(itertools.chain(*self.preemption.values()))
        is_sites = self._preempts_today() and all(map(self.queues.frees_gpus_when_suspended, lower))
        return SITE if is_sites else ""

    def _preempts_today(self) -> bool:
        """Whether Grid Engine sends a job here although a subordinate queue has all the GPUs."""
        gpus = int(self._consumables[0].value(self._devices))
        if not self.queues.capacity:
            return any(self.queues.limits.values())
        return amount(self.queues.capacity) > gpus

    def _make_pools(self) -> Iterator[Pool]:
        numbers = itertools.count(1)
        for level in self._levels.values():
            by_model: dict[str, list[str]] = {}
            for queue in level:
                for name, model in (self._copies.of(queue) or {queue: ""}).items():
                    by_model.setdefault(model, []).append(name)
            for (model, queues), each in itertools.product(by_model.items(), self._consumables):
                yield Pool(pool_name(next(numbers)), each.name, model, tuple(queues))
