"""Finds what an earlier release offered and today's code does not. Additions are allowed."""

from pathlib import Path

FOLDER = Path(__file__).parent
DESCRIBE = FOLDER / "describe.py"


def record_of(version):
    return FOLDER / f"surface-{version}.txt"


def parse_surface(text):
    """The facts of each subject, from what describe.py prints."""
    surface = {}
    for line in text.splitlines():
        if not line.startswith(" "):
            facts = surface[line] = set()
        else:
            facts.add(line.strip())
    return surface


def surface_breaks(old, new):
    """A line for each fact that has gone, and for each argument that is newly required."""
    breaks = [f"{subject} is gone" for subject in old if subject not in new]
    for subject in (subject for subject in old if subject in new):
        for fact in sorted(old[subject] ^ (new[subject] | _implied(new[subject], old[subject]))):
            is_demand = fact.endswith(" is required")
            if fact in old[subject] and not is_demand:
                breaks.append(f"{subject}: no longer true: {fact}")
            elif fact in new[subject] and is_demand:
                breaks.append(f"{subject}: new demand: {fact}")
    return breaks


def _implied(new, old):
    """The old facts that still hold of options which may now be repeated."""
    once = {fact.removesuffix(", and may be repeated") for fact in new} - new
    return old & (once | {f"{fact.split()[0]} defaults to ''" for fact in once})


def output_breaks(old, new, varying=(), path=""):
    """A line for each field of `old` that `new` lacks, or has with another type or value.

    The fields named in `varying`, such as times and wording, need only keep their type.
    """
    if type(old) is not type(new):
        return [f"{path}: {old!r} became {new!r}"]
    if isinstance(old, dict):
        breaks = [f"{path}/{key} is gone" for key in old if key not in new]
        for key in (key for key in old if key in new):
            breaks += output_breaks(old[key], new[key], varying, f"{path}/{key}")
        return breaks
    if isinstance(old, list) and len(old) == len(new):
        pairs = zip(old, new, strict=True)
        return [line for pair in pairs for line in output_breaks(*pair, varying, path)]
    may_vary = not isinstance(old, list) and path.rpartition("/")[2] in varying
    return [] if may_vary or old == new else [f"{path}: {old!r} became {new!r}"]


def assert_kept(old, new, varying=()):
    breaks = output_breaks(old, new, varying)
    assert not breaks, "\n".join(breaks)
