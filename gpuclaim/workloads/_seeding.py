"""The first centres of k-means. They are chosen on the host, so no worker count affects them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SAMPLE_ROWS = 10_000
_SAMPLE_ROWS_PER_CENTRE = 10
_SAMPLE_VALUES = 1 << 22


def first_centres(points: NDArray[Any], k: int, seed: int) -> NDArray[np.float64]:
    """Returns `k` centres, chosen from a sample of the points by greedy k-means++.

    Each is the best of a few candidates, drawn with a preference for points far from the others.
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
