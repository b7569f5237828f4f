"""The ids in a resource map, or RSMAP."""

import contextlib
import re

from gpuclaim.base.errors import SetUpError
from gpuclaim.node.names import parse_name


def gpu_name(rsmap_id: str) -> str:
    """Returns the name of the GPU that an id stands for."""
    with contextlib.suppress(ValueError):
        return parse_name(rsmap_id)
    if numbered := re.fullmatch(r"[A-Za-z_/-]+([0-9]{1,4})", rsmap_id):
        return parse_name(numbered[1])
    raise SetUpError(f"the RSMAP id {rsmap_id!r} names no GPU; use ids such as 0, gpu0 or a UUID")


def parse(complex_values: str, name: str) -> list[str]:
    """Returns the ids in a host's value, such as gpu=2(gpu0 gpu1) or gpu=4(0-3)."""
    # Univa's flavours put an id's properties in square brackets.
    bare = re.sub(r"\[[^\]]*\]", "", complex_values)
    if not (value := re.search(rf"(?:^|[, ]){re.escape(name)}=([0-9]{{1,4}})(?:\((.*?)\))?", bare)):
        return []
    if value[2] is None:
        return list(map(str, range(int(value[1]))))
    ids: list[str] = []
    for word in value[2].replace(",", " ").split():
        if span := re.fullmatch(r"([0-9]{1,3})-([0-9]{1,3})", word):
            ids += map(str, range(int(span[1]), int(span[2]) + 1))
        else:
            ids.append(re.sub(r":[SsCcTt]+$", "", word))  # What follows says which cores are near.
    return ids
