"""Streams are respected. The hardware tier runs these tests on CuPy too, with a slow producer."""

import numpy as np
import pytest

SIZE = 4096


@pytest.fixture
def gpus(strict):
    return strict


@pytest.fixture
def delay():
    """Holds up the current stream. The stand-in's streams are held up already."""
    return lambda: None


def late_ones(xp, delay):
    array = xp.zeros(SIZE)
    delay()
    array += 1.0
    return array


def test_each_worker_has_its_device_and_a_stream_of_its_own(gpus):
    cuda = gpus.xp.cuda
    for pool in map(gpus.pool, gpus.layouts):
        assert tuple(pool.map(cuda.runtime.getDevice)) == pool.workers
        streams = {*pool.map(cuda.get_current_stream), cuda.get_current_stream()}
        assert len(streams) == pool.num_workers + 1


def test_the_pool_waits_for_the_callers_stream(gpus, delay):
    for pool in map(gpus.pool, gpus.layouts):
        with gpus.xp.cuda.Stream(non_blocking=True):
            copies = pool.bcast(late_ones(gpus.xp, delay))
        gpus.check_each(pool, copies, [np.ones(SIZE)] * pool.num_workers)


def test_map_waits_for_the_callers_stream(gpus, delay):
    pool = gpus.pool((0, 0, 0))
    with gpus.xp.cuda.Stream(non_blocking=True):
        doubled = pool.map(lambda part: part * 2.0, [late_ones(gpus.xp, delay)] * 3)
    gpus.check_each(pool, doubled, [np.full(SIZE, 2.0)] * 3)


def test_results_are_ready_on_any_stream(gpus, delay):
    pool = gpus.pool((0, 0, 0))
    parts = pool.map(late_ones, [gpus.xp] * 3, delay=delay)
    with gpus.xp.cuda.Stream(non_blocking=True):
        gpus.check(parts[0] + parts[2], np.full(SIZE, 2.0), 0)


def test_a_dropped_result_is_not_reused_while_the_caller_reads_it(gpus, delay):
    pool = gpus.pool((0, 0, 0))
    with gpus.xp.cuda.Stream(non_blocking=True):
        copies = pool.bcast(np.ones(SIZE))
        delay()
        total = copies[0] + copies[1]
        del copies
        pool.bcast(np.zeros(SIZE))
        gpus.check(total, np.full(SIZE, 2.0), 0)


def test_the_callers_device_and_stream_are_left_as_they_were(gpus):
    cuda, pool = gpus.xp.cuda, gpus.widest_pool()
    before, stream = cuda.get_current_stream(), cuda.Stream(non_blocking=True)
    stream.use()
    try:
        pool.allreduce(pool.bcast(np.ones(3)))
        assert (cuda.runtime.getDevice(), cuda.get_current_stream()) == (0, stream)
    finally:
        before.use()


def test_a_submitted_task_follows_the_callers_stream_and_is_ready_on_any(gpus, delay):
    pool = gpus.pool((0, 0, 0))
    with gpus.xp.cuda.Stream(non_blocking=True):
        future = pool.submit(lambda part: part * 2.0, late_ones(gpus.xp, delay))
    with gpus.xp.cuda.Stream(non_blocking=True):
        gpus.check(future.result() + 1.0, np.full(SIZE, 3.0), 0)


def test_a_submitted_task_runs_on_the_first_device_and_may_use_the_pool(gpus):
    device = gpus.xp.cuda.runtime.getDevice
    for pool in map(gpus.pool, gpus.layouts):
        futures = [pool.submit(lambda p: (device(), *p.map(device)), p=pool) for _ in range(9)]
        assert {future.result() for future in futures} == {(pool.workers[0], *pool.workers)}
