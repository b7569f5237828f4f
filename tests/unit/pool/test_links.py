"""The pool proves each link between two GPUs, and goes through the host where one will not do."""

import numpy as np
import pytest

from tests.unit.pool.rig import Rig
from tests.unit.pool.streams import CUDARuntimeError
from tests.unit.pool.strict_cupy import strict_cupy

DATA = np.arange(1000.0)


def test_only_the_direction_that_loses_data_goes_through_the_host(strict, caplog):
    pool, machine = strict.pool((0, 1)), strict.xp.machine
    machine.lossy.add((1, 0))
    parts = pool.split(DATA)
    for _ in range(2):
        machine.reset_counts()
        strict.check_each(pool, pool.all_gather(parts), [DATA, DATA])
    assert machine.sent == {0: DATA.nbytes // 2}
    assert machine.uploaded == DATA.nbytes // 2
    (warning,) = caplog.messages
    assert "from GPU 1 to GPU 0 are lost" in warning


def test_an_array_of_several_buffers_arrives_whole_through_the_host(strict):
    pool, large = strict.pool((0, 1)), np.arange(1_700_000.0)
    strict.xp.machine.lossy.add((0, 1))
    strict.check_each(pool, pool.bcast(strict.put(large, 0)), [large, large])


def test_a_part_from_outside_the_pool_is_not_lost_either(strict):
    pool = strict.pool((0,))
    strict.xp.machine.lossy.add((5, 0))
    strict.check(pool.gather([strict.put(DATA, 5, "strided")]), DATA, 0)


def test_a_gpu_with_more_neighbours_than_cuda_gives_it_peers(caplog):
    rig = Rig(strict_cupy(12), [tuple(range(12))])
    pool = rig.widest_pool()
    rig.check_each(pool, pool.all_gather(pool.split(DATA)), [DATA] * 12)
    rig.close()
    assert max(map(len, rig.xp.machine.peers.values())) == 8
    assert caplog.messages == []


def test_any_other_error_of_cudas_is_not_hidden(strict):
    def fail(peer):
        raise CUDARuntimeError(999)

    strict.xp.cuda.runtime.deviceEnablePeerAccess = fail
    with pytest.raises(CUDARuntimeError):
        strict.pool((0, 1)).bcast(DATA)
