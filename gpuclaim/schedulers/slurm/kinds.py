"""Words a job's GPUs, slice or share in the types and features that the site has."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.base.text import comma_list
from gpuclaim.config import Config
from gpuclaim.node import models
from gpuclaim.node.names import gib_of_profile
from gpuclaim.schedulers.job_spec import JobSpec
from gpuclaim.schedulers.slurm import hostlist, labels, programs
from gpuclaim.schedulers.slurm.directives import value_in
from gpuclaim.schedulers.slurm.gres import parse as parse_gres

SINFO = ("sinfo", "--noheader", "--all", "--Node", "--format=%N %G %f %P")


class NodeGres(NamedTuple):
    """So many of one type of GRES on one node."""

    node: str
    gres: str
    type: str
    amount: int
    features: tuple[str, ...]
    """The node's."""
    is_alone: bool
    """The node has no other type, so its features describe this one."""
    is_default: bool
    """The node is in the default partition."""
    gpu_type: str
    """Its own type. Shards often have none, and then go by their node's GPUs."""

    @property
    def own_features(self) -> tuple[str, ...]:
        return self.features if self.is_alone else ()


class _Way(NamedTuple):
    """One way to ask: for a type or for any, on only the nodes where that gives nothing wrong."""

    type: str
    right: list[NodeGres]
    wrong_nodes: set[str]


def request(job: JobSpec, site: Config) -> list[str]:
    """Returns sbatch's options for the job's GPUs. The first is --gres."""
    partition = _partition(job)
    try:
        listed = programs.output(*SINFO, *([f"--partition={partition}"] if partition else []))
    except SchedulerError as error:
        return _guess_options(job, site, error)
    return options(job, site, parse(listed))


def _partition(job: JobSpec) -> str | None:
    named = job.queue or value_in(job.directives, "partition")
    return named or os.environ.get("SBATCH_PARTITION")


def _guess_options(job: JobSpec, site: Config, error: SchedulerError) -> list[str]:
    """Returns the usual words, for a script that is rendered away from its cluster."""
    is_no_type = job.model and (job.slice or not re.fullmatch(models.NAME, job.model))
    if job.min_memory or job.min_capability or is_no_type:
        raise RequestError(
            f"only the cluster's own types tell how to ask for {job.describe_gpus()}, "
            f"and sinfo cannot list them ({error})"
        )
    if kind := job.slice or job.model:
        message = "gpuclaim: sinfo cannot be asked, so check that the cluster has the type %s"
        logging.getLogger("gpuclaim").warning(message, kind)
    return [_gres_option(job, site, kind)]


def parse(listed: str) -> list[NodeGres]:
    """Reads what the SINFO command prints. A node is listed once for each of its partitions."""
    rows = re.findall(r"(?m)^(\S+) (\S+) (\S+) ?(\S*)", listed)
    in_default = {node for node, _, _, partition in rows if partition.endswith("*")}
    all_gres = []
    for node, gres, features in dict.fromkeys(row[:3] for row in rows):
        entries = parse_gres(gres)
        is_alone = len({each.type for each in entries if each.type}) <= 1
        own = tuple(features.split(",")) if features != "(null)" else ()
        types = {each.type for each in entries if each.name == "gpu"}
        only_type = types.pop() if len(types) == 1 else ""
        for name, kind, amount, *_ in entries:
            gpu_type = kind or (only_type if name == "shard" else "")
            all_gres.append(
                NodeGres(node, name, kind, amount, own, is_alone, node in in_default, gpu_type)
            )
    return all_gres


def options(job: JobSpec, site: Config, all_gres: Sequence[NodeGres]) -> list[str]:
    """Returns sbatch's options for the job's GPUs, or raises a RequestError that says why not."""
    offered = [entry for entry in all_gres if entry.gres == gres_of(job, site)]
    # Slurm counts a slice as a GPU, so a plain request is narrowed too, where there are any.
    if not job.asks_for_kind and not any(labels.is_slice(entry.type) for entry in offered):
        return [_gres_option(job, site)]
    fitting = _fitting(job, offered, site)
    # A request names one type at most. For several, it has to keep off the nodes with any other.
    types = list(dict.fromkeys(entry.type for entry in offered if entry in fitting))
    choices = [*types, ""] if len(types) > 1 else types
    ways = [way for kind in choices if (way := _way(job, kind, offered, fitting)).right]
    if not ways:
        raise RequestError(_why_not(job, site, offered, fitting))
    likely = _likely_nodes(job, offered)
    best = max(ways, key=lambda way: _merit(job, way, likely))
    return [_gres_option(job, site, best.type), *_keep_off(job, site, best, offered)]


def gres_of(job: JobSpec, site: Config) -> str:
    return "shard" if job.share else "gpu" if job.slice else site.slurm_gres or "gpu"


def _gres_option(job: JobSpec, site: Config, kind: str | None = None) -> str:
    return f"--gres={':'.join(filter(None, [gres_of(job, site), kind, str(job.gpus)]))}"


def _fitting(job: JobSpec, offered: Sequence[NodeGres], site: Config) -> set[NodeGres]:
    """Returns the entries of the right kind. A large cluster has many nodes, but few kinds."""
    kinds = {(entry.type, entry.gpu_type, entry.own_features): entry for entry in offered}
    right = {key for key, entry in kinds.items() if _fits(job, entry, site)}
    return {entry for entry in offered if (entry.type, entry.gpu_type, entry.own_features) in right}


def _fits(job: JobSpec, entry: NodeGres, site: Config) -> bool:
    if labels.profile_of(entry.type) != job.slice or (
        labels.is_slice(entry.type) and not job.slice
    ):
        return False
    kind = entry.gpu_type
    is_model = _is_model(labels.model_of(kind, site), site)
    words = [kind] if is_model else [kind, *entry.own_features]
    if job.model and not any(_names_model(job.model, word, site) for word in words):
        return False
    if job.min_capability and (_capability(entry, site) or (0, 0)) < job.min_capability:
        return False
    return not job.min_memory or (not job.share and 1024 * _gib(entry) >= job.min_memory)


def _names_model(pattern: str, label: str, site: Config) -> bool:
    """Whether a type or a feature, such as tesla_v100-sxm2, stands for a model that fits."""
    if not (name := labels.model_of(label, site)):
        return False
    # Users who know the site's labels may go by those.
    spellings = {name, label.lower(), models.short_name(label, {}), labels.usual_model_of(label)}
    if not models.matches(
        models.respelled(pattern, dict.fromkeys(filter(None, spellings), name)), name
    ):
        return False
    # A wildcard or a pattern like !v100 also fits words that are no model, such as avx512.
    return _is_model(name, site) or not spellings.isdisjoint(models.words_of(pattern))


def _is_model(name: str, site: Config) -> bool:
    return models.is_usual_name(name) or name in site.model_names.values()


def _gib(entry: NodeGres) -> int:
    """Returns the memory that the type or a feature tells of, or 0."""
    if profile := labels.profile_of(entry.type):
        return gib_of_profile(profile)
    sizes = [labels.gib_in_type(entry.type), *map(labels.gib_in_feature, entry.own_features)]
    return next(filter(None, sizes), 0)


def _capability(entry: NodeGres, site: Config) -> tuple[int, int] | None:
    return labels.capability_of(entry.gpu_type, entry.own_features, site)


def _way(job: JobSpec, kind: str, offered: Sequence[NodeGres], fitting: set[NodeGres]) -> _Way:
    reach = [entry for entry in offered if kind in ("", entry.type)]
    wrong, amounts = {entry.node for entry in reach if entry not in fitting}, _amounts(reach)
    right = [e for e in reach if e.node not in wrong and amounts[e.node] >= job.gpus]
    return _Way(kind, right, wrong)


def _amounts(entries: Sequence[NodeGres]) -> Counter[str]:
    """Adds up the entries by node."""
    amounts: Counter[str] = Counter()
    for entry in entries:
        amounts[entry.node] += entry.amount
    return amounts


def _likely_nodes(job: JobSpec, offered: Sequence[NodeGres]) -> set[str]:
    """Returns the nodes to which the job's directives or the default partition will send it."""
    likely = [entry for entry in offered if entry.is_default or _partition(job)] or offered
    if named := value_in(job.directives, "nodelist"):
        likely = [entry for entry in offered if hostlist.contains(named, entry.node)]
    if constraint := value_in(job.directives, "constraint"):
        features = set(re.split(r"[|&,*()\[\]]", constraint))
        likely = [entry for entry in likely if features.intersection(entry.features)]
    return {entry.node for entry in likely}


def _merit(job: JobSpec, way: _Way, likely: set[str]) -> tuple[int, int, int, bool]:
    """Ranks a way by the nodes that the job needs, then by the GPUs in reach, then by plainness."""
    amounts = _amounts(way.right)
    near = [amount for node, amount in amounts.items() if node in likely]
    return min(len(near), job.nodes), sum(near), sum(amounts.values()), not way.wrong_nodes


def _keep_off(job: JobSpec, site: Config, way: _Way, offered: Sequence[NodeGres]) -> list[str]:
    """Returns the option that keeps the job off the wrong nodes: by features, or else by name."""
    if not (wrong := way.wrong_nodes):
        return []

    def is_telling(feature: str) -> bool:
        return bool(
            (job.min_memory and labels.gib_in_feature(feature))
            or (job.min_capability and labels.capability_of("", [feature], site))
            or (job.model and _names_model(job.model, feature, site))
        )

    taken = {feature for entry in offered if entry.node in wrong for feature in entry.features}
    useful = [set(filter(is_telling, own)) - taken for own in {e.features for e in way.right}]
    option = f"--exclude={comma_list(sorted(wrong))}"
    if all(useful):
        option = f"--constraint={'|'.join(sorted(set().union(*useful)))}"
    if value_in(job.directives, option[2:].partition("=")[0]):
        raise RequestError(f"directives: one would replace {option}, which the job's GPUs need")
    return [option]


def _why_not(
    job: JobSpec, site: Config, offered: Sequence[NodeGres], fitting: set[NodeGres]
) -> str:
    gres = gres_of(job, site)
    place = f"partition {partition}" if (partition := _partition(job)) else "this cluster"
    if not offered:
        return f"{'share: ' if job.share else ''}{place} has no GRES {gres}"
    if any(not entry.type and entry.amount >= job.gpus for entry in fitting):
        return f"the {gres} that fits has no type, and its nodes have others too"
    if job.min_memory and job.share:
        return "min_memory: Slurm's shards have no size, so leave it out"
    if not (job.slice or job.share) and all(labels.is_slice(entry.type) for entry in offered):
        profiles = {labels.profile_of(entry.type) or entry.type for entry in offered}
        return (
            f"{place} has no whole GPU, only MIG slices; "
            f"ask for one with --slice: {', '.join(sorted(profiles))}"
        )
    if job.min_memory and not any(map(_gib, offered)):
        return (
            "min_memory: Slurm does not know the GPUs' memory. Ask for a model, or have an admin "
            "give the nodes features such as vram40"
        )
    if job.min_capability and not any(_capability(entry, site) for entry in offered):
        return (
            "min_capability: no type or feature tells the GPUs' compute capability. Ask for a "
            "model, or have an admin give the nodes features such as sm_80"
        )
    words = sorted({word for entry in offered for word in (entry.type, *entry.features) if word})
    return (
        f"no node of {place} has {job.describe_gpus()}; "
        f"its types and features are {', '.join(words) or 'none'}"
    )
