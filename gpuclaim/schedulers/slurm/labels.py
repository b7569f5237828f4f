"""Reads a GPU's model, memory, capability and MIG profile from a GRES type or a node's feature.

Slurm knows none of these. It has only such labels, and each site spells them in its own way.
"""

import re
from collections.abc import Iterable

from gpuclaim.config import Config
from gpuclaim.node import models

# A profile with any separators, or none: a100_3g.40gb, a100.3g.40gb, a100-3g-40gb, mig1c3g20gb.
_PROFILE = re.compile(
    r"(?:^|[._:-]|(?<=mig)|(?<=00))(?:([1-8])c[._-]?)?([1-8])g[._-]?([0-9]{1,3})(?:gb?)?"
    r"(?:([+_-])((?:me|gfx)(?:\.all)?))?(?![0-9a-z])"
)
# A slice whose label does not give all of its profile: a100_mig, or a100_3g.
_UNSIZED_SLICE = r"(?<![a-z])(?<!no[_-])(?<!non[_-])mig(?![a-z])|[abh][0-9]00[._-][1-7]g$"
_SIZE = r"(?<![0-9a-z])([0-9]{1,4})gb?(?![0-9a-z.])"
_SIZE_IN_FEATURE = r"(?:vram|gpu_?mem)[:_-]?([0-9]{1,4})(?:gb?)?$"
# sm_80, cc8.0, gpu_cc:8.6, compute_120
_CAPABILITY = (
    r"(?<![0-9a-z])(?:gpu|cuda)?(?:sm|cc|compute|capability)[_:=-]?"
    r"([12][0-9]|[2-9])[._]?([0-9])[af]?$"
)
# The series that a number belongs to. Sites often leave it out.
_SERIES = {
    "gtx": r"(9|10|16)[5-8]0(ti|super)?",
    "rtx": r"[2-5]0[5-9]0(ti|super)?|8000|[0-9]{4}ada|pro[0-9]{4}",
}
# By short name. A model that is not here has no known capability.
_MODELS = {
    (3, 5): r"k[24]0[a-z]*",
    (3, 7): r"k80",
    (5, 2): r"m[46]0|gtx9[5-8]0(ti)?|(gtx)?titanx",
    (6, 0): r"g?p100",
    (6, 1): r"p40?|p[2456]000|gtx10[5-8]0(ti)?|titanxp(ascal)?",
    (7, 0): r"g?v100s?|titanv",
    (7, 5): r"t4g?|gtx16[56]0[a-z]*|rtx20[6-8]0[a-z]*|rtx[4568]000|titanrtx",
    (8, 0): r"a30|a[18]00[a-z]?",
    (8, 6): r"a(2|10g?|16|40)|a[2456][05]00|rtx30[5-9]0(ti)?",
    (8, 9): r"l(4|20|40s?)|rtx40[5-9]0[a-z]*|rtx[0-9]{4}ada",
    (9, 0): r"h(20|[128]00)[a-z]?|gh200",
    (10, 0): r"g?b[12]00",
    (10, 3): r"g?b300",
    (12, 0): r"rtx50[5-9]0(ti)?|rtxpro[0-9]{4}",
    (12, 1): r"gb10",
}
# The lowest capability of each architecture.
_ARCHITECTURES = {
    "kepler": (3, 0),
    "maxwell": (5, 0),
    "pascal": (6, 0),
    "volta": (7, 0),
    "turing": (7, 5),
    "ampere": (8, 0),
    "ada": (8, 9),
    "lovelace": (8, 9),
    "hopper": (9, 0),
    "blackwell": (10, 0),
}


def profile_of(kind: str) -> str | None:
    """Returns the MIG profile in a type, as the driver spells it."""
    if not (found := _PROFILE.search(kind.lower())):
        return None
    compute, slices, gib, sign, suffix = found.groups()
    extra = f"{'-' if sign == '-' else '+'}{suffix}" if suffix else ""
    return f"{f'{compute}c.' if compute else ''}{slices}g.{gib}gb{extra}"


def is_slice(kind: str) -> bool:
    return bool(profile_of(kind) or re.search(_UNSIZED_SLICE, kind.lower()))


def model_of(label: str, site: Config) -> str:
    """Returns the name that `status` shows for the model that a label stands for."""
    words, name = _words(label), usual_model_of(label)
    for renamed in site.model_names.values():
        if words == _words(renamed):
            return renamed
    # Of the models that the site has renamed by their full names, the label may describe one.
    described = {
        renamed
        for model, renamed in site.model_names.items()
        if model != name and _describes(label, model)
    }
    return described.pop() if len(described) == 1 else site.model_names.get(name, name)


def _describes(label: str, full_name: str) -> bool:
    """Whether the label has the model and the size of the driver's name, and nothing against it."""
    size = gib_in_type(full_name)
    if usual_model_of(label) != usual_model_of(full_name) or (size and gib_in_type(label) != size):
        return False
    boards = [{"sxm", "pcie", "nvl"} & set(_words(each)) for each in (label, full_name)]
    # With no size to go by, "H100 PCIe" differs from the other H100s by its board alone.
    return boards[0] == boards[1] or bool(size and not boards[0])


def usual_model_of(label: str) -> str:
    """Returns "rtx2080ti" for 2080ti, and "a6000" for rtxa6000, whatever the site has renamed."""
    words = [word for word in _words(label) if word != "mig" and not re.fullmatch(_SIZE, word)]
    if not words:
        return ""
    if set(words) == {"rtx", "titan"}:
        return "titanrtx"
    name = models.short_name(" ".join(words), {}) or ""
    if "ada" in words and re.fullmatch(r"(rtx)?[0-9]{4}", name):  # As in ada6000.
        name += "ada"
    number = re.sub(r"(?<=[0-9]{4})s$", "super", re.sub(r"^[gr]tx", "", name))
    series = (f"{each}{number}" for each, its in _SERIES.items() if re.fullmatch(its, number))
    return next(series, name)


def _words(label: str) -> list[str]:
    """Splits a label, less any profile, into its words. It may run them together: teslav100sxm2."""
    text = re.sub(r"nvidia|tesla|geforce|quadro|^gpu", " ", _PROFILE.sub(" ", label.lower()))
    text = re.sub(r"[gr]tx|titan|ada|mig|sxm|pcie|nvl|hbm", r" \g<0> ", text)
    text = re.sub(r"(?<=[0-9]{2})(16|24|32|40|48|80|94|96)gb?(?![0-9a-z])", r" \g<0>", text)
    return re.findall(r"[a-z0-9]+", text)


def gib_in_type(kind: str) -> int:
    """Returns 80 for a100_80gb or a100-80, and 0 for a type that names no size of a whole GPU."""
    text = " ".join(_words(kind))
    found = re.search(_SIZE, text) or re.search(r"[0-9]0[a-z]? (16|32|40|80|94|96)$", text)
    return int(found[1]) if found else 0


def gib_in_feature(feature: str) -> int:
    """Returns 40 for vram40 or gpu_mem:40GB, and 0 for any other feature."""
    found = re.search(_SIZE_IN_FEATURE, feature.lower())
    return int(found[1]) if found else 0


def capability_of(kind: str, features: Iterable[str], site: Config) -> tuple[int, int] | None:
    """Returns the compute capability that a GPU of this type has at least, if the labels tell."""
    if own := _stated_capability(kind) or _models_capability(kind, site):
        return own
    # Features that disagree may be those of different GPUs, so the lowest counts.
    features = list(features)
    stated = min(filter(None, map(_stated_capability, features)), default=None)
    implied = min(filter(None, (_models_capability(f, site) for f in features)), default=None)
    # Only a type is taken for an architecture: a feature "ampere" or "ada" may mean anything.
    lowest = (_ARCHITECTURES.get(word) for word in _words(kind))
    return max(filter(None, [stated, implied, *lowest]), default=None)


def _stated_capability(label: str) -> tuple[int, int] | None:
    found = re.search(_CAPABILITY, label.lower())
    return (int(found[1]), int(found[2])) if found else None


def _models_capability(label: str, site: Config) -> tuple[int, int] | None:
    """Goes by the model's name, or else by the models that the site calls by this label."""
    meant = (model for model, name in site.model_names.items() if _words(name) == _words(label))
    names = list(map(usual_model_of, meant)) or [usual_model_of(label)]
    known = [
        next((each for each, its in _MODELS.items() if re.fullmatch(its, name)), None)
        for name in names
    ]
    return min(filter(None, known)) if all(known) else None
