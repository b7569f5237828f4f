"""Clusters the rows of a .npy file with k-means, and saves the centres."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import counted
from gpuclaim.pool import ThreadPool
from gpuclaim.workloads import _npy
from gpuclaim.workloads._options import Parser, at_least
from gpuclaim.workloads._seeding import first_centres

__all__ = ["run"]

# How many coordinates and distances a worker handles at once.
_BATCH_VALUES = 1 << 22
# Sums of squares of larger values could overflow.
_LARGEST = 1e140
# Distances this close are a tie, which rounding must not decide: it varies with the worker count.
_TIE = 64 * float(np.finfo(np.float64).eps)


def _parser() -> Parser:
    parser = Parser("kmeans", description=__doc__)
    parser.add_argument("data", metavar="DATA.npy", help="one row for each point")
    parser.add_argument("-k", type=at_least(1), required=True, help="the number of centres")
    parser.add_argument("--out", default="centres.npy", help="default: %(default)s")
    parser.add_argument(
        "--iterations", type=at_least(1), default=100, metavar="N", help="at most; default: 100"
    )
    parser.add_argument("--seed", type=at_least(0), default=0, metavar="S", help="default: 0")
    return parser


def _check_values(path: str, points: NDArray[Any]) -> None:
    """Raises RequestError, naming the first value that is not finite or is too large."""
    if points.dtype.kind != "f":
        return
    step = max(1, _BATCH_VALUES // points.shape[1])
    limit = min(_LARGEST, float(np.finfo(points.dtype).max))
    for start in range(0, len(points), step):
        usable = np.abs(points[start : start + step]) <= limit
        if not usable.all():
            row, column = np.unravel_index(usable.argmin(), usable.shape)
            raise RequestError(
                f"{path} holds {points[start + row, column]} in row {start + row}, column "
                f"{column}: values must be finite and at most {_LARGEST:g} in size"
            )


class _Batches:
    """The points, in batches split over the workers. Those that fit stay on the GPUs."""

    def __init__(self, pool: ThreadPool, points: NDArray[Any], k: int) -> None:
        self._pool = pool
        self._points = points
        self._step = pool.num_workers * max(1, _BATCH_VALUES // (points.shape[1] + k))
        self._resident: dict[int, list[Any]] = {}
        self._resident_rows = 0
        if pool.xp is not np:
            free = min(pool.map(lambda: pool.xp.cuda.runtime.memGetInfo()[0]))
            self._resident_rows = free // 2 * len(set(pool.workers)) // points[0].nbytes

    def __iter__(self) -> Iterator[list[Any]]:
        for start in range(0, len(self._points), self._step):
            if not (parts := self._resident.get(start)):
                batch = self._points[start : start + self._step]
                # CuPy has no long double.
                parts = self._pool.split(batch.astype(np.float64) if batch.itemsize > 8 else batch)
                if start + len(batch) <= self._resident_rows:
                    self._resident[start] = parts
            yield parts


def _tally(part: Any, centres: Any, origin: Any, tally: Any, xp: Any) -> None:
    """Assigns each point to its nearest centre, and adds the totals to `tally`.

    A centre's row holds the sums of its points' coordinates, their number and their squared error.
    """
    if not len(part):
        return
    points = part.astype(np.float64) - origin
    lengths = xp.sum(points * points, axis=1, keepdims=True)
    distances = points @ (centres.T * -2.0)
    distances += xp.sum(centres * centres, axis=1)
    least = xp.min(distances, axis=1, keepdims=True)
    errors = xp.maximum(least + lengths, 0.0)
    labels = xp.argmax(distances <= least + (lengths + errors) * _TIE, axis=1)
    # A product adds in a fixed order, which a GPU's atomic scatter does not.
    members = (xp.arange(len(centres))[:, None] == labels).astype(np.float64)
    tally += members @ xp.concatenate([points, xp.ones_like(errors), errors], axis=1)


def run(pool: ThreadPool, args: list[str]) -> None:
    """Clusters the points that `args` names, saves the centres and prints a summary."""
    options = _parser().parse_args(args)
    points = _npy.open_points(options.data)
    (rows, features), k = points.shape, options.k
    if k > rows:
        raise RequestError(f"-k is {k}, but {options.data} has only {counted(rows, 'row')}")
    _npy.check_destination(options.out, options.data)
    _check_values(options.data, points)

    centres = first_centres(points, k, options.seed)
    # Far from the origin, the expanded form of a squared distance cancels to noise.
    origin = np.median(centres, axis=0)
    centres = centres - origin
    origins = pool.bcast(origin)
    batches = _Batches(pool, points, k)
    iterations, settled = 0, False
    while iterations < options.iterations and not settled:
        copies = pool.bcast(centres)
        tallies = pool.map(lambda: pool.xp.zeros((k, features + 2)))
        for parts in batches:
            pool.map(_tally, parts, copies, origins, tallies, xp=pool.xp)
        sums, counts, errors = np.split(pool.reduce_cpu(tallies), [features, features + 1], axis=1)
        moved = np.where(counts > 0, sums / np.maximum(counts, 1), centres)
        settled = np.array_equal(moved, centres)
        centres = moved
        iterations += 1

    _npy.save(options.out, centres + origin)
    print(
        f"kmeans: {counted(rows, 'point')}, {counted(features, 'feature')}, "
        f"{counted(pool.num_workers, 'worker')}: {'converged' if settled else 'not converged'} "
        f"after {counted(iterations, 'iteration')}, squared error {errors.sum():.6g}"
    )
    if unused := int((counts == 0).sum()):
        print(f"kmeans: {counted(unused, 'centre')} attracted no point")
    print(f"kmeans: saved {counted(k, 'centre')} to {options.out}")
