import itertools

import numpy as np
import pytest

from tests.unit.pool.rig import Rig
from tests.unit.pool.strict_cupy import strict_cupy

LAYOUTS = [(0,), (1, 0), (2, 3, 1), (0, 0, 0), (3, 1, 3, 0, 1), tuple(range(8))]


@pytest.fixture(scope="module", params=["numpy", "stand-in", "lossy links"])
def rig(request):
    rig = Rig(np if request.param == "numpy" else strict_cupy(8), LAYOUTS)
    if request.param == "lossy links":
        rig.xp.machine.lossy.update(itertools.permutations(range(8), 2))
    yield rig
    rig.close()
    assert rig.xp is np or not rig.xp.machine.early_frees


@pytest.fixture
def strict():
    """Eight stand-in devices, with nothing counted yet."""
    rig = Rig(strict_cupy(8), LAYOUTS)
    yield rig
    rig.close()
    assert not rig.xp.machine.early_frees
