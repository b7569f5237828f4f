"""The route that each collective's data takes."""

from collections.abc import Sequence

import numpy as np

from gpuclaim.pool._crew import Lane
from gpuclaim.pool._devices import Array
from gpuclaim.pool._shapes import (
    DType,
    check_axis,
    check_same_shape,
    common_dtype,
    even_spans,
    joined,
    sum_dtype,
)
from gpuclaim.pool._traffic import Placed, Traffic, is_large

# Summing in chunks moves less data than two trees, but takes n times as many copies.
_CHUNKED_BYTES = 256 << 10


def broadcast(traffic: Traffic, array: Array) -> list[Array]:
    """Returns a copy of the array for each worker, starting from its own device if possible."""
    source = traffic.find(array, traffic.lanes[0])
    root = source.lane if source and source.lane in traffic.lanes else traffic.lanes[0]
    return _spread(traffic, traffic.copy_of(array, root))


def _spread(traffic: Traffic, root: Placed) -> list[Array]:
    """Returns `root` for its own worker, and a copy of it for each of the others.

    Each round doubles the number of devices that have a copy.
    """
    on_device = {root.lane.device: root}
    while missing := [lane for lane in traffic.lanes if lane.device not in on_device]:
        for source in list(on_device.values()):
            if lane := next((lane for lane in missing if lane.device not in on_device), None):
                on_device[lane.device] = traffic.copy(source, lane)
    # Workers that share a device each need a copy of their own.
    nearest = [(on_device[lane.device], lane) for lane in traffic.lanes]
    own = [near if near.lane is lane else traffic.copy(near, lane) for near, lane in nearest]
    return [placed.array for placed in own]


def scatter(traffic: Traffic, parts: Sequence[Array]) -> list[Array]:
    """Returns a copy of each part on its worker."""
    lanes = traffic.lanes
    found = [traffic.find(part, lane) for part, lane in zip(parts, lanes, strict=True)]

    def deliver(position: int) -> Array:
        if source := found[position]:
            return traffic.copy(source, lanes[position]).array
        return traffic.copy_of(parts[position], lanes[position]).array

    return traffic.crew.run(deliver, _worth_threads(traffic, parts, found))


def _worth_threads(traffic: Traffic, parts: Sequence[Array], found: list[Placed | None]) -> bool:
    """Returns whether to copy the parts on the workers' threads.

    They must be large, and none may lie on a device outside the pool: such a part is read on the
    caller's stream, which may belong to the calling thread alone.
    """
    return is_large(parts) and all(source.lane in traffic.lanes for source in found if source)


def gather(traffic: Traffic, parts: Sequence[Array], lane: Lane, axis: int) -> Array:
    """Returns the parts concatenated along `axis`, on `lane`."""
    shape, places = joined(parts, axis)
    out = traffic.empty(lane, shape, common_dtype(parts))
    for part, place, owner in zip(parts, places, traffic.lanes, strict=True):
        if source := traffic.find(part, owner):
            traffic.fill(lane, out[place], source)
        else:
            traffic.upload(lane, out[place], part)
    return out


def all_gather(traffic: Traffic, parts: Sequence[Array], axis: int) -> list[Array]:
    """Returns the parts concatenated along `axis`, once for each worker."""
    shape, places = joined(parts, axis)
    dtype = common_dtype(parts)
    sources = [traffic.packed(source, dtype) for source in traffic.place(parts)]
    outs = [traffic.empty(lane, shape, dtype) for lane in traffic.lanes]
    for receiver, sender in _all_pairs(len(parts)):
        traffic.fill(traffic.lanes[receiver], outs[receiver][places[sender]], sources[sender])
    return outs


def _all_pairs(count: int) -> list[tuple[int, int]]:
    """Returns every (receiver, sender), in rounds in which each worker receives and sends once."""
    return [(n, (n + shift) % count) for shift in range(count) for n in range(count)]


def gather_host(traffic: Traffic, parts: Sequence[Array], axis: int) -> Array:
    """Returns the parts concatenated along `axis`, as a NumPy array."""
    shape, places = joined(parts, axis)
    out = np.empty(shape, common_dtype(parts))
    found = [traffic.find(part, lane) for part, lane in zip(parts, traffic.lanes, strict=True)]

    def fetch(position: int) -> None:
        if source := found[position]:
            traffic.download(out[places[position]], source)
        else:
            out[places[position]] = parts[position]

    traffic.crew.run(fetch, _worth_threads(traffic, parts, found))
    return out


def reduce(traffic: Traffic, parts: Sequence[Array], lane: Lane) -> Placed:
    """Returns the sum of the parts, on `lane`."""
    check_same_shape(parts)
    return _sum(traffic, traffic.place(parts), lane, sum_dtype(parts))


def _sum(traffic: Traffic, terms: Sequence[Placed], goal: Lane, dtype: DType) -> Placed:
    """Returns the sum of the terms as a new array on `goal`.

    It adds neighbours round by round, so the order of additions depends only on the number of
    terms.
    """

    def add(left: Array, right: Array) -> Array:
        return traffic.xp.add(left, right, out=traffic.xp.empty(left.shape, dtype), dtype=dtype)

    if len(terms) == 1:
        only = traffic.within_reach(terms[0], goal)
        return traffic.compute(goal, lambda array: array.astype(dtype, order="C"), only)
    while len(terms) > 1:
        sums = []
        for left, right in zip(terms[::2], terms[1::2], strict=False):
            lane = goal if len(terms) == 2 or right.lane is goal else left.lane
            near = [traffic.within_reach(term, lane) for term in (left, right)]
            sums.append(traffic.compute(lane, add, *near))
        terms = [*sums, *terms[2 * len(sums) :]]
    return terms[0]


def allreduce(traffic: Traffic, parts: Sequence[Array]) -> list[Array]:
    """Returns the sum of the parts, once for each worker."""
    check_same_shape(parts)
    lanes, dtype = traffic.lanes, sum_dtype(parts)
    if len(lanes) <= 2 or parts[0].size * dtype.itemsize < _CHUNKED_BYTES:
        return _spread(traffic, reduce(traffic, parts, lanes[0]))
    # Each worker sums one chunk of every part, and then fetches the other workers' sums.
    sources = [traffic.packed(source) for source in traffic.place(parts)]
    flat = [source._replace(array=source.array.reshape(-1)) for source in sources]
    chunks = even_spans(parts[0].size, len(lanes))
    pairs = _all_pairs(len(lanes))
    terms = {}
    for receiver, sender in pairs:
        term = flat[sender].view(chunks[receiver])
        terms[receiver, sender] = traffic.within_reach(term, lanes[receiver])
    sums = []
    for receiver, lane in enumerate(lanes):
        own = [terms.pop((receiver, sender)) for sender in range(len(lanes))]
        sums.append(_sum(traffic, own, lane, dtype))
    outs = [traffic.empty(lane, parts[0].shape, dtype) for lane in lanes]
    for receiver, sender in pairs:
        traffic.fill(lanes[receiver], outs[receiver].reshape(-1)[chunks[sender]], sums[sender])
    return outs


def mean(traffic: Traffic, parts: Sequence[Array], lane: Lane, axis: int) -> Array:
    """Returns the mean along `axis` of the parts concatenated on it, on `lane`."""
    shape, _ = joined(parts, axis)
    axis = check_axis(axis, len(shape))
    if not shape[axis]:
        raise ValueError(f"there is no mean, because every part is empty along axis {axis}")
    dtype = common_dtype(parts)
    # A long sum in single precision would depend visibly on how the data was divided.
    wide = np.result_type(dtype, np.float64)
    xp = traffic.xp

    def subtotal(array: Array) -> Array:
        return xp.sum(array, axis=axis, dtype=wide, keepdims=True)

    def divide(total: Array) -> Array:
        return (total / shape[axis]).astype(wide if dtype.kind in "biu" else dtype, copy=False)

    subtotals = [traffic.compute(part.lane, subtotal, part) for part in traffic.place(parts)]
    return traffic.compute(lane, divide, _sum(traffic, subtotals, lane, wide)).array
