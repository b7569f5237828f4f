"""Claims, holders and jobs agree on many random layouts of Slurm's devices."""

import pytest

from tests.lab.rig import layouts


@pytest.mark.root
@pytest.mark.parametrize("seed", range(100, 130))
def test_a_node_that_does_not_confine_jobs(cluster, seed):
    layouts.check(cluster, seed, confined=False)


@pytest.mark.cgroups
@pytest.mark.parametrize("seed", range(200, 230))
def test_a_node_that_confines_jobs(cluster, seed):
    layouts.check(cluster, seed, confined=True)
