"""Words a job's model, memory, slice or share in the types and features that the site has."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.base.text import comma_list
from gpuclaim.config import Config
from gpuclaim.node import models
from gpuclaim.node.names import PROFILE, gib_of_profile
from gpuclaim.schedulers.job_spec import JobSpec
from gpuclaim.schedulers.slurm import programs
from gpuclaim.schedulers.slurm.gres import parse as parse_gres

SINFO = ("sinfo", "--noheader", "--all", "--Node", "--format=%N %G %f")

# Slurm knows no GPU's memory, but sites put it in names: a100_80gb, or vram40 and gpu_mem:32GB.
_SIZE_IN_TYPE = r"(?<![0-9a-z])([0-9]{1,4})gb?(?![0-9a-z.])"
_SIZE_IN_FEATURE = r"(?:vram|gpu_?mem)[:_-]?([0-9]{1,4})(?:gb?)?$"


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

    @property
    def own_features(self) -> tuple[str, ...]:
        return self.features if self.is_alone else ()

    @property
    def profile(self) -> str | None:
        found = re.search(rf"(?:^|_)({PROFILE})$", self.type.lower())
        return found[1] if found else None


def request(job: JobSpec, site: Config) -> list[str]:
    """Returns sbatch's options for the job's GPUs. The first is --gres."""
    if not job.asks_for_kind:
        return [f"--gres={gres_of(job, site)}:{job.gpus}"]
    partition = [f"--partition={job.queue}"] if job.queue else []
    try:
        listed = programs.output(*SINFO, *partition)
    except SchedulerError as error:
        return _guess_options(job, site, error)
    return options(job, site, parse(listed))


def _guess_options(job: JobSpec, site: Config, error: SchedulerError) -> list[str]:
    """Returns the usual words, for a script that is rendered away from its cluster."""
    if job.min_memory or (job.model and (job.slice or not re.fullmatch(models.NAME, job.model))):
        raise RequestError(
            f"only the cluster's own types tell how to ask for {job.describe_gpus()}, "
            f"and sinfo cannot list them ({error})"
        )
    if kind := job.slice or job.model:
        message = "gpuclaim: sinfo cannot be asked, so check that the cluster has the type %s"
        logging.getLogger("gpuclaim").warning(message, kind)
    return [f"--gres={':'.join(filter(None, [gres_of(job, site), kind, str(job.gpus)]))}"]


def parse(listed: str) -> list[NodeGres]:
    """Reads what the SINFO command prints. A node is listed once for each of its partitions."""
    all_gres = []
    for node, gres, features in dict.fromkeys(re.findall(r"(?m)^(\S+) (\S+) (\S+)", listed)):
        entries = parse_gres(gres)
        is_alone = len({each.type for each in entries if each.type}) <= 1
        own = tuple(features.split(",")) if features != "(null)" else ()
        all_gres += [NodeGres(node, e.name, e.type, e.amount, own, is_alone) for e in entries]
    return all_gres


def options(job: JobSpec, site: Config, all_gres: Sequence[NodeGres]) -> list[str]:
    """Returns sbatch's options for the job's GPUs, or raises a RequestError that says why not."""
    gres = gres_of(job, site)
    offered = [entry for entry in all_gres if entry.gres == gres]
    fitting = [entry for entry in offered if _fits(job, entry, site, all_gres)]
    if not fitting:
        raise RequestError(_why_not(job, gres, offered))
    # A request names one type at most. For several, it has to keep off the nodes with any other.
    amounts = Counter(entry.type for entry in fitting)
    for kind in [*([""] if len(amounts) > 1 else []), amounts.most_common(1)[0][0]]:
        reach = [entry for entry in offered if kind in ("", entry.type)]
        wrong = {entry.node for entry in reach if entry not in fitting}
        if right := [entry for entry in reach if entry.node not in wrong]:
            request = ":".join(filter(None, [gres, kind, str(job.gpus)]))
            return [f"--gres={request}", *_keep_off(job, site, wrong, right, all_gres)]
    raise RequestError(f"the {gres} that fits has no type, and its nodes have others too")


def gres_of(job: JobSpec, site: Config) -> str:
    return "shard" if job.share else "gpu" if job.slice else site.slurm_gres or "gpu"


def _fits(job: JobSpec, entry: NodeGres, site: Config, all_gres: Sequence[NodeGres]) -> bool:
    # Shards often have no type, and then go by their node's GPUs.
    kinds = {s.type for s in all_gres if s.node == entry.node and s.gres == "gpu"}
    kind = entry.type or (kinds.pop() if job.share and len(kinds) == 1 else "")
    if entry.profile != job.slice or entry.amount < job.gpus:
        return False
    words = [kind] if _is_model(model_of(kind, site), site) else [kind, *entry.own_features]
    if job.model and not any(_names_model(job.model, word, site) for word in words):
        return False
    return not job.min_memory or (not job.share and 1024 * _gib(entry) >= job.min_memory)


def _names_model(pattern: str, word: str, site: Config) -> bool:
    """Whether a type or a feature, such as tesla_v100-sxm2, stands for a model that fits."""
    name = model_of(word, site)
    if not name or not (models.matches(pattern, name) or pattern == word.lower()):
        return False
    # A wildcard or a pattern like !v100 also fits words that are no model, such as avx512.
    return _is_model(name, site) or not {name, word.lower()}.isdisjoint(models.words_of(pattern))


def _is_model(name: str, site: Config) -> bool:
    return models.is_usual_name(name) or name in site.model_names.values()


def model_of(word: str, site: Config) -> str:
    """Returns the short name of the model that a type or a feature stands for."""
    if (word := re.sub(rf"_?{PROFILE}$", "", word.lower())) in site.model_names.values():
        return word
    return models.short_name(word, site.model_names) or ""


def _gib(entry: NodeGres) -> int:
    """Returns the memory that the type or a feature tells of, or 0."""
    if profile := entry.profile:
        return gib_of_profile(profile)
    sizes = [size for f in entry.own_features for size in re.findall(_SIZE_IN_FEATURE, f.lower())]
    return gib_in_type(entry.type) or (int(sizes[0]) if sizes else 0)


def gib_in_type(kind: str) -> int:
    """Returns 80 for a100_80gb, and 0 for a type that names no size."""
    found = re.search(_SIZE_IN_TYPE, kind.lower())
    return int(found[1]) if found else 0


def _keep_off(
    job: JobSpec,
    site: Config,
    wrong: set[str],
    right: Sequence[NodeGres],
    all_gres: Sequence[NodeGres],
) -> list[str]:
    """Returns the option that keeps the job off the wrong nodes: by features, or else by name."""
    if not wrong:
        return []

    def is_telling(feature: str) -> bool:
        if job.min_memory and re.search(_SIZE_IN_FEATURE, feature.lower()):
            return True
        return bool(job.model) and _names_model(job.model or "", feature, site)

    taken = {feature for entry in all_gres if entry.node in wrong for feature in entry.features}
    useful = [set(filter(is_telling, entry.features)) - taken for entry in right]
    option = f"--exclude={comma_list(sorted(wrong))}"
    if all(useful):
        option = f"--constraint={'|'.join(sorted(set().union(*useful)))}"
    flags = r"(?:^|\s)(--constraint|-C)" if "constraint" in option else r"(?:^|\s)(--exclude\b|-x)"
    if any(re.search(flags, directive) for directive in job.directives):
        raise RequestError(f"directives: one would replace {option}, which the job's GPUs need")
    return [option]


def _why_not(job: JobSpec, gres: str, offered: Sequence[NodeGres]) -> str:
    place = f"partition {job.queue}" if job.queue else "this cluster"
    if not offered:
        return f"{'share: ' if job.share else ''}{place} has no GRES {gres}"
    if job.min_memory and job.share:
        return "min_memory: Slurm's shards have no size, so leave it out"
    if job.min_memory and not any(map(_gib, offered)):
        return (
            "min_memory: Slurm does not know the GPUs' memory. Ask for a model, or have an admin "
            "give the nodes features such as vram40"
        )
    words = sorted({word for entry in offered for word in (entry.type, *entry.features) if word})
    return (
        f"no node of {place} has {job.describe_gpus()}; "
        f"its types and features are {', '.join(words) or 'none'}"
    )
