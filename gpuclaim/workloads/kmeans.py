"""Clusters the rows of a .npy file with k-means, and saves the centres."""

import math
import os
import stat
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuclaim.base import files
from gpuclaim.base.errors import GpuClaimError, RequestError
from gpuclaim.base.text import counted
from gpuclaim.pool import ThreadPool
from gpuclaim.workloads._options import Parser, at_least

__all__ = ["run"]

# How many coordinates and distances a worker handles at once.
_BATCH_VALUES = 1 << 22
# Sums of squares of larger values could overflow.
_LARGEST = 1e140
# Distances this close are a tie, which rounding must not decide: it varies with the worker count.
_TIE = 64 * float(np.finfo(np.float64).eps)
_REMEDY = "save one array of numbers with numpy.save"
_SAMPLE_ROWS = 10_000
_SAMPLE_ROWS_PER_CENTRE = 10
_SAMPLE_VALUES = 1 << 22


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
    points = open_points(options.data)
    (rows, features), k = points.shape, options.k
    if k > rows:
        raise RequestError(f"-k is {k}, but {options.data} has only {counted(rows, 'row')}")
    check_destination(options.out, options.data)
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

    save(options.out, centres + origin)
    print(
        f"kmeans: {counted(rows, 'point')}, {counted(features, 'feature')}, "
        f"{counted(pool.num_workers, 'worker')}: {'converged' if settled else 'not converged'} "
        f"after {counted(iterations, 'iteration')}, squared error {errors.sum():.6g}"
    )
    if unused := int((counts == 0).sum()):
        print(f"kmeans: {counted(unused, 'centre')} attracted no point")
    print(f"kmeans: saved {counted(k, 'centre')} to {options.out}")


def open_points(path: str) -> NDArray[Any]:
    """Maps a .npy file as a table with one row for each point. A 1-D array is one column."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise RequestError(f"{path} is not a regular file")
        points: NDArray[Any] = np.lib.format.open_memmap(path, "r")
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError) as error:
        raise RequestError(f"{path} is not a whole .npy file ({error}); {_REMEDY}") from error
    if points.dtype.kind not in "biuf":
        raise RequestError(f"{path} holds dtype {points.dtype}, not real numbers")
    if points.ndim not in (1, 2):
        raise RequestError(f"{path} has shape {points.shape}: reshape it to (points, features)")
    if not points.size:
        raise RequestError(f"{path} holds no data: its shape is {points.shape}")
    return np.asarray(points[:, None] if points.ndim == 1 else points)


def check_destination(path: str, input_path: str) -> None:
    """Raises RequestError if the result could not be saved. Call it before the work."""
    folder = os.path.dirname(real := os.path.realpath(path))
    if path.endswith("/") or (os.path.exists(real) and not os.path.isfile(real)):
        raise RequestError(f"cannot write {path}: it is not a regular file")
    if os.path.exists(real) and os.path.samefile(real, input_path):
        raise RequestError(f"{path} is the input: name another file with --out")
    if not os.path.isdir(folder):
        raise RequestError(f"cannot write {path}: there is no folder {folder}")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise RequestError(f"cannot write {path}: the folder {folder} is not writable")


def save(path: str, array: NDArray[Any]) -> None:
    """Replaces the file with the array. No suffix is added to the name."""
    try:
        with files.replacing(os.path.realpath(path), durably=True) as file:
            np.save(file, array)
    except OSError as error:
        raise GpuClaimError(f"cannot write {path}: {error.strerror or error}") from error


def first_centres(points: NDArray[Any], k: int, seed: int) -> NDArray[np.float64]:
    """Returns `k` centres, chosen from a sample of the points by greedy k-means++.

    Each is the best of a few candidates, drawn with a preference for points far from the others.
    They are chosen on the host, so the number of workers does not change them.
    """
    random = np.random.default_rng(seed)
    rows, features = points.shape
    size = min(max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_CENTRE * k), _SAMPLE_VALUES // features)
    chosen = random.choice(rows, min(rows, max(k, size)), replace=False)
    sample = points[np.sort(chosen)].astype(np.float64)

    def squared_distances(row: int) -> NDArray[np.float64]:
        offsets = sample - sample[row]
        return np.asarray(np.einsum("ij,ij->i", offsets, offsets))

    centres = [int(random.integers(len(sample)))]
    nearest = squared_distances(centres[0])
    while len(centres) < k:
        total = nearest.sum()
        odds = nearest / total if total else None
        candidates = random.choice(len(sample), 2 + int(math.log(k)), p=odds)
        outcomes = [np.minimum(nearest, squared_distances(row)) for row in candidates]
        best = int(np.argmin([outcome.sum() for outcome in outcomes]))
        centres.append(int(candidates[best]))
        nearest = outcomes[best]
    return sample[centres]
