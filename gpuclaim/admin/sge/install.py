"""gpuclaim install sge. It plans all first, so that a dry run fails where a real one would."""

import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from gpuclaim import config
from gpuclaim.admin.node_setup import NodeFacts
from gpuclaim.admin.sge import exec_hosts, site_hooks
from gpuclaim.admin.sge.cell_state import Cell
from gpuclaim.admin.sge.gpu_complex import GpuComplex
from gpuclaim.admin.sge.journal import Change, Editor, Journal
from gpuclaim.admin.sge.model_queues import Wanted
from gpuclaim.admin.sge.offers import OfferPlan
from gpuclaim.admin.sge.settings import (
    ConfigKey,
    HostNote,
    LoadSensors,
    LoginHook,
    NodeFiles,
    QueueHook,
    ShepherdCommand,
    SubmitHost,
    host_of,
)
from gpuclaim.admin.sge.site_quotas import SiteQuotas
from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import short_host
from gpuclaim.hosts import names
from gpuclaim.node.gpus import NO_LIBRARY, NO_MODULE
from gpuclaim.schedulers.sge import queues
from gpuclaim.schedulers.sge.cell import host_name
from gpuclaim.schedulers.sge.host_resources import original_of

Nodes = Mapping[str, NodeFacts]


def install(
    wanted_queues: Sequence[str],
    wanted_hosts: Sequence[str],
    dry_run: bool,
    force: bool,
    say: Callable[[str], None],
    consumable: str | None = None,
    queue_per_model: bool = False,
    complex_name: str | None = None,
    no_confine_logins: bool = False,
    preempt: bool | None = None,
) -> None:
    """Sets up the hosts that are picked, or all of the cell's. `say` hears of each change."""
    cell, journal = Cell(), Journal.load()
    hosts = pick_hosts(cell, wanted_queues, wanted_hosts)
    down = _survey(cell, hosts, may_be_down=not wanted_hosts)
    served = {h: node for h in hosts if (node := cell.nodes.get(h)) and node.devices}
    gpu = GpuComplex(complex_name, consumable, served, cell, journal)
    to_copy = wanted_queues if queue_per_model else None
    offers = OfferPlan(served, cell, gpu.config, journal, to_copy, preempt)
    plan = InstallPlan(served, cell, journal, gpu, offers, no_confine_logins)

    others = [host for host in hosts if host not in served and host not in down]
    remarks, doubtful = _left_out(others, cell, gpu)
    warnings = [*_warnings({**served, **doubtful}), *gpu.warnings(), *plan.obstacles]
    errors = [*journal.missing_rights(), *_errors(served)]
    stops = bool(errors or (warnings and not force))
    if stops and not dry_run:
        override = [] if errors else ["--force overrides this."]
        raise RequestError(
            "\n".join(["nothing was changed, because", *errors, *warnings, *override])
        )
    down_lines = (f"{host} is down, and left out. Run this again once it is up." for host in down)
    for line in [*(f"Warning: {each}" for each in [*errors, *warnings, *down_lines]), *remarks]:
        say(line)

    journal.hosts_without_gpus -= served.keys() | doubtful.keys()
    journal.hosts_without_gpus |= set(others) - doubtful.keys()
    editor = Editor(cell, journal, dry_run, say)
    plan.carry_out(editor)
    for line in [*plan.notes, editor.summary()]:
        say(line)
    if stops:
        unless = "" if errors else ", unless given --force"
        raise RequestError(f"a real run would stop at the warnings above{unless}")


def pick_hosts(
    cell: Cell, wanted_queues: Sequence[str], wanted: Sequence[str], former: Collection[str] = ()
) -> list[str]:
    """Returns the full names of the wanted hosts in these queues. None means all.

    `former` hosts may be picked although they have left the cell.
    """
    for queue in wanted_queues:
        if queue not in cell.queues:
            raise RequestError(f"there is no queue {queue!r}; there are {', '.join(cell.queues)}")
    members = list(dict.fromkeys([*cell.hosts, *former]))
    if wanted_queues:
        members = [h for h in members if not set(wanted_queues).isdisjoint(cell.queues_by_host[h])]
    by_short_name: dict[str, list[str]] = {}
    for host in members:
        by_short_name.setdefault(short_host(host), []).append(host)
    chosen = set()
    for word in filter(None, names.split(text.replace(" ", ",") for text in wanted)):
        # A host group may have other hosts too.
        named = map(short_host, names.expand([word], "sge"))
        if not (matches := [host for name in named for host in by_short_name.get(name, ())]):
            owner = " or ".join(wanted_queues) or "the cell"
            raise RequestError(f"{word!r} is not a host of {owner}; they are {', '.join(members)}")
        chosen.update([word] if word in matches else matches)
    return [host for host in members if host in chosen or not chosen]


class InstallPlan:
    """All that an install changes, in stages. It is safe to stop after any of them."""

    def __init__(
        self,
        nodes: Nodes,
        cell: Cell,
        journal: Journal,
        gpu: GpuComplex,
        offers: OfferPlan,
        no_confine_logins: bool,
    ) -> None:
        self._nodes, self._cell, self._offers = nodes, cell, offers
        self._prerequisites = [gpu.definition(), *offers.complexes(), *gpu.configuration()]
        self._logins: list[Change] = []
        self._shepherd_commands: list[Change] = []
        self._old_hooks = [s for s in journal.entries if type(s) is QueueHook and s.host in nodes]
        devices = [device for node in nodes.values() for device in node.devices]
        models = (each for copies in offers.copies.values() for each in copies.models.items())
        originals = {copy: original_of(copy, model) for copy, model in models}
        self._quotas = functools.partial(SiteQuotas, devices, originals, cell, gpu.config, journal)
        quotas = self._quotas()
        self._has_sums: dict[str, bool] = {}
        set_up, policies, capacities = Wanted(), Wanted(), Wanted()
        for host, node in nodes.items():
            files = Change(NodeFiles(host), None if node.missing else "present", "present")
            summed = " ".join([*quotas.summed(), *offers.copies[host].summed()])
            self._has_sums[host] = bool(summed)
            notes = {**offers.notes(host), HostNote(host, "quotas"): summed or None}
            self._prerequisites += [files, *self._changes(notes)]
            self._logins += _login_changes(host, cell, no_confine_logins)
            for change in site_hooks.shepherd_changes(host, cell, journal):
                is_command = isinstance(change.setting, ShepherdCommand)
                (self._shepherd_commands if is_command else self._prerequisites).append(change)
            set_up.update(offers.queue_settings(host))
            policies.update(offers.policies(host))
            if host not in cell.admin_hosts:
                set_up[SubmitHost(host)] = "yes"
            if gpu.config.complex_type == "count":
                sensors = site_hooks.sites_sensors(host, cell, journal)
                capacities[LoadSensors(host)] = ",".join([*sensors, f"{node.bin}/gpuclaim-sensor"])
            capacities.update(offers.capacities(host))
        self._set_up, self._policies, self._capacities = map(
            self._changes, (set_up, policies, capacities)
        )
        self.obstacles = [*offers.obstacles(), *(f"{each}." for each in quotas.obstacles())]
        """The site's policies that cannot be kept."""
        self.notes = [
            *self._note_on_queues(gpu),
            *self._notes_on_logins(),
            *gpu.explain(),
            *offers.explain(),
            *(f"Warning: {each}." for each in dict.fromkeys(quotas.unsummed())),
        ]
        """What the admin should know."""

    def _changes(self, wanted: Wanted) -> list[Change]:
        return [Change(each, each.read(self._cell), value) for each, value in wanted.items()]

    def carry_out(self, editor: Editor) -> None:
        editor.make(self._prerequisites)
        editor.make(self._shepherd_commands)
        # A new sensor counts too, since an earlier run may have been stopped during this wait.
        sensors = (each for each in self._capacities if isinstance(each.setting, LoadSensors))
        if self._old_hooks or any(c.is_needed for c in [*self._shepherd_commands, *sensors]):
            site_hooks.wait_for_execds(editor)
        # From here on, every new job has the hooks. A running one has its own copy of its epilog.
        editor.undo(self._old_hooks)
        editor.make([*self._set_up, *self._logins])
        # The site's quotas are planned anew, since someone may have edited them during the wait.
        editor.make([*self._policies, *self._quotas().changes()])
        editor.make(self._capacities)  # These draw jobs.
        for copies in () if editor.dry_run else self._offers.copies.values():
            copies.disable_like_originals(self._capacities, editor.say)

    def _note_on_queues(self, gpu: GpuComplex) -> Iterator[str]:
        """Names the queues whose jobs are to meet the hooks for the first time."""
        cell, unhooked = self._cell, set()
        changing = {host_of(each.setting) for each in self._prerequisites if each.is_needed}
        changing.update(hook.host for hook in self._old_hooks)
        for host in self._nodes:
            here = cell.queues_by_host[host]
            lacking = [q for q in here if not site_hooks.queue_runs("prolog", q, host, cell)]
            # Where queues name the prolog, the host's shepherd hook may be one that adds none.
            names_prolog = host in changing and lacking != here
            if names_prolog or not site_hooks.has_shepherd_hook(host, cell):
                unhooked.update(lacking)
        if unhooked:
            yield (
                f"Note: jobs in {', '.join(sorted(unhooked))} could open every GPU. After the "
                f"install, a new one sees only those that it asks for, with -l {gpu.entry.name}=N."
            )
        spans_hosts = len(self._nodes) > 1 and gpu.entry.consumable != "JOB"
        problems = (
            problem
            for host in self._nodes
            for problem in site_hooks.forbidden_by_jsv(
                host, spans_hosts, self._has_sums[host], cell
            )
        )
        yield from (f"Warning: {problem}." for problem in dict.fromkeys(problems))

    def _notes_on_logins(self) -> Iterator[str]:
        if any(isinstance(c.setting, LoginHook) and c.new and not c.old for c in self._logins):
            yield (
                "Note: an ssh login will join its user's GPU job, and end with it. With no job, it "
                "opens none of the GPUs that jobs get. --no-confine-logins leaves logins alone."
            )


def _login_changes(host: str, cell: Cell, leave_out: bool) -> Iterator[Change]:
    """Yields the changes to the host's login hook. A wish to leave it out lasts, as a setting."""
    node, key = cell.nodes[host], ConfigKey(host, "confine_logins")
    if leave_out and key.read(cell) == "true":
        raise RequestError(f"{key} is true; remove that line, or leave out --no-confine-logins")
    if leave_out and not key.read(cell):
        yield Change(key, None, "false")
    is_wanted = not leave_out and config.parse(node.settings).confines_logins and node.login_files
    yield Change(LoginHook(host), node.logins, "present" if is_wanted else None)


def _survey(cell: Cell, hosts: Sequence[str], may_be_down: bool) -> list[str]:
    """Asks the hosts, and this one. Returns those that are down, and raises if others fail."""
    cell.nodes, failures = exec_hosts.survey(list(dict.fromkeys([*hosts, host_name()])))
    silent = (host for host in hosts if host in failures and may_be_down)
    down = [host for host in silent if "load_avg" not in cell.load_values(host)]
    if others := [failure for host, failure in failures.items() if host not in down]:
        raise RequestError("\n".join(others))
    return down


def _left_out(hosts: Sequence[str], cell: Cell, gpu: GpuComplex) -> tuple[list[str], Nodes]:
    """Returns lines on the hosts that have nothing to offer, and those that may only be broken."""
    offering = {host for _, host in queues.with_gpus(gpu.config)} if hosts else set()
    lines, doubtful = [], {}
    for host in hosts:
        node = cell.nodes.get(host)
        # A node that shares its image with GPU nodes has the library, but cannot load the module.
        excuses = (NO_LIBRARY,) if host in offering else (NO_LIBRARY, NO_MODULE)
        if not node or (node.error in excuses and not node.has_gpu_on_bus):
            lines.append(f"{host}: left out, since it has no GPU")
        else:
            lines.append(f"{host}: left out, since it has no usable GPU")
            if node.error:
                doubtful[host] = node
        if host in offering:
            lines.append(f"Warning: Grid Engine offers GPUs on {host} all the same; set them to 0.")
    return lines, doubtful


def _warnings(nodes: Nodes) -> Iterator[str]:
    """Yields what would make the installation unsafe. --force overrides these."""
    for host, node in nodes.items():
        if node.writable:
            yield (
                f"on {host}, an ordinary user can change {node.writable}, and so what the hooks "
                "run as root; give it to root, and let nobody else write to it."
            )
        if node.error:
            yield f"on {host}, {node.error}."


def _errors(nodes: Nodes) -> Iterator[str]:
    """Yields what would keep it from working at all."""
    for host, node in nodes.items():
        if node.read_only:
            yield f"on {host}, you cannot write to {node.read_only}."
        if node.read_only_spool:
            yield f"on {host}, {site_hooks.read_only_spool(node.read_only_spool)}."
        if not re.fullmatch(r"[\w/.+-]+", node.bin):
            yield f"Grid Engine cannot run a load sensor in {node.bin}; use a plainer path."
