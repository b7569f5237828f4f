"""How many bytes each collective moves and allocates, counted on the stand-in."""

import numpy as np
import pytest

WHOLE = np.arange(1 << 16, dtype="f4").reshape(8, -1)
S = WHOLE.nbytes


def counted_from_now(strict):
    """Leaves out the patterns by which each pool proves its links."""
    for pool in strict.pools.values():
        pool.all_gather(pool.split(WHOLE))
    strict.xp.machine.reset_counts()
    return strict.xp.machine


def busiest(machine):
    return max([*machine.sent.values(), *machine.received.values()])


@pytest.mark.parametrize("device", [0, 5])
def test_bcast_and_reduce_gpu_use_trees(strict, device):
    pool, source = strict.widest_pool(), strict.put(WHOLE, device)
    machine = counted_from_now(strict)
    parts = pool.bcast(source)
    assert (busiest(machine), machine.sent.total()) == (3 * S, 7 * S)
    machine.reset_counts()
    pool.reduce_gpu(parts, device)
    assert (busiest(machine), machine.sent.total()) == (3 * S, 7 * S)


def test_a_large_allreduce_moves_under_twice_its_size_each_way(strict):
    pool = strict.widest_pool()
    parts = pool.bcast(WHOLE)
    machine = counted_from_now(strict)
    pool.allreduce(parts)
    assert busiest(machine) == 1.75 * S


def test_reduce_mean_moves_only_partial_sums(strict):
    pool = strict.widest_pool()
    parts = pool.split(WHOLE.reshape(-1, 4))
    machine = counted_from_now(strict)
    pool.reduce_mean(parts, 0)
    assert (machine.sent.total(), machine.downloaded) == (7 * 4 * 8, 0)


def test_a_device_receives_one_copy_however_many_workers_it_has(strict):
    pool = strict.pool((3, 1, 3, 0, 1))
    machine = counted_from_now(strict)
    pool.bcast(WHOLE)
    assert machine.received == {0: S, 1: S}


@pytest.mark.parametrize("form", ["plain", "strided", "fortran", "host", "narrower"])
def test_gather_allocates_little_beyond_its_result(strict, form):
    pool = strict.widest_pool()
    hosts = [np.arange(n, n + 18_000, dtype="f4").reshape(2, -1) for n in range(8)]
    if form == "narrower":
        hosts[1:] = [host.astype("i2") for host in hosts[1:]]
    parts = [strict.put(host, device, form) for device, host in enumerate(hosts)]
    machine = counted_from_now(strict)
    before = machine.live
    result = pool.gather(parts)
    assert machine.peak - before <= 1.1 * result.nbytes
    strict.check(result, np.concatenate(hosts), 0)


def test_the_host_link_is_crossed_once_through_reused_pinned_buffers(strict):
    pool, machine = strict.widest_pool(), counted_from_now(strict)
    for _ in range(3):
        pool.reduce_cpu(pool.bcast(WHOLE))
        pool.gather_host(pool.split(WHOLE, axis=1), axis=1)
    assert (machine.uploaded, machine.downloaded) == (6 * S, 6 * S)
    assert (machine.pageable, machine.pinned_buffers) == (0, 0)


def test_a_call_leaves_no_memory_behind(strict):
    pool = strict.widest_pool()
    pool.all_gather(pool.allreduce(pool.bcast(WHOLE)))
    assert strict.xp.machine.live == 0


def test_a_failed_collective_names_its_device_and_leaves_no_work_behind(strict, monkeypatch):
    pool, xp, allocate = strict.pool((1, 0)), strict.xp, strict.xp.empty
    outside_the_pool = strict.put(WHOLE, 5, "strided")

    def allocate_except_on_1(*arguments):
        if xp.cuda.runtime.getDevice() == 1:
            raise MemoryError("out of memory")
        return allocate(*arguments)

    monkeypatch.setattr(xp, "empty", allocate_except_on_1)
    with pytest.raises(MemoryError, match="GPU device 1"):
        pool.all_gather([outside_the_pool] * 2)
    streams = *xp.machine.null_streams, *pool.map(xp.cuda.get_current_stream)
    assert not any(stream.queue for stream in streams)
