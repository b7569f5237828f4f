"""gpuclaim install sge. It plans all first, so that a dry run fails where a real one would."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from gpuclaim.admin.sge import cell_settings, exec_hosts, rights, targets, task_hook
from gpuclaim.admin.sge.gpu_complex import GpuComplex
from gpuclaim.admin.sge.journal import Change, Journal, summary
from gpuclaim.admin.sge.kinds import Kinds
from gpuclaim.admin.sge.queue_plan import Nodes, QueuePlan
from gpuclaim.base.errors import RequestError

Steps = list[tuple[str, Change]]
"""Changes, each with a queue that needs it."""


def install(
    wanted_queues: Sequence[str],
    hosts: Sequence[str],
    dry_run: bool,
    force: bool,
    say: Callable[[str], None],
    with_task_hook: bool = True,
    consumable: str | None = None,
    queue_per_model: bool = False,
    complex_name: str | None = None,
) -> None:
    """Sets the queues up on these hosts, or on all their hosts. `say` hears of each change."""
    journal, members = Journal(), targets.hosts_by_queue(wanted_queues, hosts)
    answers = exec_hosts.survey(list(dict.fromkeys(h for each in members.values() for h in each)))
    served = {h: n for h, n in answers.items() if n and (n["gpus"] or n.get("devices"))}
    gpu = GpuComplex(complex_name, consumable, served, journal)
    hooked = [h for h, node in served.items() if with_task_hook and task_hook.is_available(node)]
    plans = [
        QueuePlan(queue, {h: served[h] for h in own if h in served}, gpu, journal, queue_per_model)
        for queue, own in members.items()
    ]
    _check_split_once(plans)
    first = [(plan.queue, change) for plan in plans for change in plan.groundwork(hooked)]
    # Capacity draws jobs, so it comes after every queue's hooks. It is then safe to stop anywhere.
    last = [(plan.queue, change) for plan in plans for change in plan.hooks()]
    last += [(plan.queue, change) for plan in plans for change in plan.offers()]

    others = {host: node for host, node in answers.items() if host not in served}
    remarks, doubtful = targets.left_out(others, gpu.config)
    hazards = [*_hazards({**served, **doubtful}, served.keys() - hooked), *gpu.hazards()]
    obstacles = list(rights.missing(served))
    if not dry_run and (obstacles or (hazards and not force)):
        override = [] if obstacles else ["--force overrides this."]
        raise RequestError(
            "\n".join(["nothing was changed, because", *obstacles, *hazards, *override])
        )
    for line in [*(f"Warning: {each}" for each in [*obstacles, *hazards]), *remarks]:
        say(line)
    for host in (host for host in served if with_task_hook and host not in hooked):
        say(f"{host}: no task hook, since its gpuclaim is too old")

    journal.hosts_without_gpus -= answers.keys()
    journal.hosts_without_gpus |= others.keys() - doubtful.keys()
    maker = _Maker(journal, {plan.queue: plan.kinds for plan in plans}, dry_run, say)
    maker.make(first)
    if not dry_run and any(task_hook.is_changed_by(change) for _, change in first):
        task_hook.wait_for_execds(say)
    maker.make(last)
    notes = [*gpu.explain(), *(line for plan in plans for line in plan.kinds.explain())]
    for line in dict.fromkeys(notes):
        say(line)
    if len(hooked) > 1 and gpu.entry.consumable != "JOB":
        task_hook.mention_admin_hosts(hooked, say)
    say(summary(maker.count, dry_run))
    if obstacles or (hazards and not force):
        unless = "" if obstacles else ", unless given --force"
        raise RequestError(f"a real run would stop at the warnings above{unless}")


class _Maker:
    """Makes each change once, however many queues or hosts need it."""

    def __init__(
        self,
        journal: Journal,
        kinds: Mapping[str, Kinds],
        dry_run: bool,
        say: Callable[[str], None],
    ) -> None:
        self._journal, self._kinds, self._dry_run, self._say = journal, kinds, dry_run, say
        self._done: dict[str, str | None] = {}
        self.count = 0

    def make(self, steps: Steps) -> None:
        for queue, change in steps:
            if (key := str(change.setting)) in self._done:
                change = change._replace(old=self._done[key], new=self._done[key])
            self._done[key] = change.new
            if change.is_needed:
                self.count += 1
                self._say(str(change))
            if not self._dry_run:
                self._journal.note(change, queue)
                if change.is_needed:
                    change.setting.write(change.new)
                    self._kinds[queue].follow_up(change, self._say)


def _check_split_once(plans: Sequence[QueuePlan]) -> None:
    """Raises RequestError if a host is to get queues for its models from two of the queues."""
    hosts = [host for plan in plans for host in plan.kinds.split_hosts]
    if twice := [host for host in hosts if hosts.count(host) > 1]:
        raise RequestError(
            f"--queue-per-model: {twice[0]} is in several of the queues, and a set of copies for "
            "each would count its GPUs twice; give that option with one queue alone"
        )


def _hazards(nodes: Nodes, without_task_hook: set[str]) -> Iterator[str]:
    """Yields what would make the installation unsafe."""
    if (user := cell_settings.admin_user()) and not all(map(task_hook.is_set, without_task_hook)):
        yield f"{task_hook.terminal_bug(user)}; {task_hook.terminal_remedy()}."
    for host, node in nodes.items():
        if node["writable"]:
            yield (
                f"on {host}, an ordinary user can change {node['writable']}, and so what the hooks "
                "run as root; give it to root, and let nobody else write to it."
            )
        if node["error"]:
            yield f"on {host}, {node['error']}."
        if not re.fullmatch(r"[\w/.+-]+", node["bin"]):
            raise RequestError(
                f"Grid Engine cannot run a hook in {node['bin']}; use a plainer path"
            )
