"""submit and shutdown, as an Executor has them."""

import threading

import numpy as np
import pytest

from gpuclaim.pool import ThreadPool


def test_a_tasks_error_is_its_futures():
    with ThreadPool(2, xp=np) as pool, pytest.raises(ZeroDivisionError):
        pool.submit(divmod, 1, 0).result()


def test_leaving_the_block_waits_for_tasks_that_still_use_the_pool():
    with ThreadPool(2, xp=np) as pool:
        futures = [pool.submit(pool.map, abs, [-n, n]) for n in range(20)]
    assert [future.result(0) for future in futures] == [[n, n] for n in range(20)]
    for call in (pool.submit, pool.map):
        with pytest.raises(RuntimeError, match="closed"):
            call(int)


def test_a_shutdown_need_not_wait_and_can_cancel():
    pool, begun, go = ThreadPool(1, xp=np), threading.Event(), threading.Event()
    running = pool.submit(lambda: (begun.set(), go.wait(), pool.map(abs, [-1]))[-1])
    queued = pool.submit(int)
    begun.wait()
    pool.shutdown(wait=False, cancel_futures=True)
    go.set()
    assert (running.result(), queued.cancelled()) == ([1], True)


def test_a_task_can_close_its_own_pool():
    pool = ThreadPool(1, xp=np)
    assert pool.submit(pool.close).result(30) is None
