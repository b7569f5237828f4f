"""The pool gives NumPy's answers. The hardware tier runs these tests on CuPy too."""

import functools
import itertools
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

examples = settings(max_examples=25, deadline=None, derandomize=True, database=None)
dtypes = st.sampled_from(["f4", "f8", "f2", "c8", "i1", "i8", "u2", "?"])
forms = st.sampled_from(["plain", "strided", "fortran", "host"])
lengths = st.sampled_from([2, 3, 1, 5, 0])


def shapes(least=0):
    return st.lists(lengths, min_size=least, max_size=3).map(tuple)


def numbers(shape, dtype, seed=0):
    """Small whole numbers, whose sums are exact in every dtype."""
    values = np.random.default_rng(seed).integers(0, 10, shape)
    return np.asarray(values + 1j * values if dtype == "c8" else values).astype(dtype)


def draw_pool(rig, data):
    return rig.pool(data.draw(st.sampled_from(rig.layouts)))


def draw_parts(rig, data, pool, part_shapes):
    """Of one dtype or two, in any form, and sometimes not on their own worker's device."""
    kinds = data.draw(st.lists(dtypes, min_size=1, max_size=2))
    homes = data.draw(st.sampled_from([pool.workers, *rig.layouts[:2]]))
    hosts = [numbers(shape, kinds[n % len(kinds)], n) for n, shape in enumerate(part_shapes)]
    placed = zip(hosts, itertools.cycle(homes))
    return hosts, [rig.put(host, device, data.draw(forms)) for host, device in placed]


def draw_uneven_parts(rig, data, pool):
    shape = data.draw(shapes(1))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    part_shapes = [list(shape) for _ in pool.workers]
    for part_shape in part_shapes:
        part_shape[axis] = data.draw(lengths)
    return *draw_parts(rig, data, pool, part_shapes), axis


def check_untouched(rig, results, parts, hosts):
    """Overwrites the results first, to show that none is a part in disguise."""
    for result in results:
        with rig.on(0 if rig.xp is np else result.device.id):
            result[...] = rig.xp.zeros((), result.dtype)
    for part, host in zip(parts, hosts, strict=True):
        assert np.array_equal(rig.fetch(part), host)


@examples
@given(data=st.data())
def test_bcast_gives_every_worker_a_copy_of_its_own(rig, data):
    pool = draw_pool(rig, data)
    hosts, parts = draw_parts(rig, data, pool, [data.draw(shapes())])
    first, *others = pool.bcast(parts[0])
    rig.check(first, hosts[0], pool.workers[0])
    check_untouched(rig, [first], [*parts, *others], hosts * pool.num_workers)
    for copy, device in zip(others, pool.workers[1:], strict=True):
        rig.check(copy, hosts[0], device)


@examples
@given(data=st.data())
def test_scatter_and_split(rig, data):
    pool = draw_pool(rig, data)
    hosts, parts = draw_parts(rig, data, pool, [data.draw(shapes(1)) for _ in pool.workers])
    copies = pool.scatter(parts)
    rig.check_each(pool, copies, hosts)
    axis = data.draw(st.integers(-hosts[0].ndim, hosts[0].ndim - 1))
    chunks = pool.split(parts[0], axis)
    rig.check_each(pool, chunks, np.array_split(hosts[0], pool.num_workers, axis))
    check_untouched(rig, copies + chunks, parts, hosts)


@examples
@given(data=st.data())
def test_gathers_concatenate(rig, data):
    pool = draw_pool(rig, data)
    hosts, parts, axis = draw_uneven_parts(rig, data, pool)
    axis = data.draw(st.sampled_from([axis, axis, None]))
    whole = np.concatenate(hosts, axis)
    worker = data.draw(st.sampled_from(pool.workers))
    on_one, on_all = pool.gather(parts, worker, axis), pool.all_gather(parts, axis)
    rig.check(on_one, whole, worker)
    rig.check_each(pool, on_all, [whole] * pool.num_workers)
    rig.check(pool.gather_host(parts, axis), whole)
    check_untouched(rig, [on_one, *on_all], parts, hosts)


@examples
@given(data=st.data())
def test_reductions_add(rig, data):
    pool = draw_pool(rig, data)
    hosts, parts = draw_parts(rig, data, pool, [data.draw(shapes())] * pool.num_workers)
    stack = np.stack(hosts)
    total = np.asarray(stack.sum(axis=0, dtype=None if stack.dtype == bool else stack.dtype))
    worker = data.draw(st.sampled_from(pool.workers))
    on_one, on_all = pool.reduce_gpu(parts, worker), pool.allreduce(parts)
    rig.check(on_one, total, worker)
    rig.check_each(pool, on_all, [total] * pool.num_workers)
    rig.check(pool.reduce_cpu(parts), total)
    check_untouched(rig, [on_one, *on_all], parts, hosts)


@examples
@given(data=st.data())
def test_reduce_mean_weighs_parts_by_their_length(rig, data):
    pool = draw_pool(rig, data)
    hosts, parts, axis = draw_uneven_parts(rig, data, pool)
    whole = np.concatenate(hosts, axis)
    worker = data.draw(st.sampled_from(pool.workers))
    if whole.shape[axis]:
        mean = whole.mean(axis, keepdims=True)
        rig.check(pool.reduce_mean(parts, axis, worker), mean, worker, 2 * np.finfo(mean.dtype).eps)
    else:
        with pytest.raises(ValueError, match="every part is empty"):
            pool.reduce_mean(parts, axis, worker)


@pytest.mark.parametrize("size", [33, 65_539])
def test_every_route_adds_in_the_same_order(rig, size):
    for pool in map(rig.pool, rig.layouts[2:]):
        hosts = np.random.default_rng(1).normal(size=(pool.num_workers, size)).astype("f4")
        parts = [rig.put(*placed, "strided") for placed in zip(hosts, pool.workers, strict=True)]
        total = pool.reduce_cpu(parts)
        assert np.allclose(total, hosts.sum(axis=0), atol=1e-5)
        rig.check_each(pool, pool.allreduce(parts), [total] * pool.num_workers)
        rig.check(pool.reduce_gpu(parts, pool.workers[-1]), total, pool.workers[-1])


def test_a_long_mean_does_not_drift(rig):
    pool = rig.pool(rig.layouts[0])
    tenths = np.full((50_000, 2), 0.1, "f4")
    rig.check(pool.reduce_mean(pool.split(tenths), 0), tenths[:1], pool.workers[0], 1e-6)


def test_arrays_longer_than_the_pinned_buffers_arrive_whole(rig):
    pool = rig.pool(rig.layouts[0])
    host = np.arange(2_200_000, dtype="i4")
    rig.check(pool.gather_host(pool.split(host)), host)


def test_scalars_lists_and_big_endian_arrays_are_parts_too(rig):
    pool = rig.widest_pool()
    ranks = np.arange(pool.num_workers, dtype="f8")
    for parts in (ranks.tolist(), pool.scatter(ranks.astype(">f8")), rig.put(ranks, 0)):
        rig.check(pool.gather(parts), ranks, pool.workers[0])
        rig.check(pool.reduce_mean(parts, 0), ranks.mean(keepdims=True), pool.workers[0])
        assert pool.reduce_cpu(parts) == ranks.sum()


def test_reduce_cpu_adds_to_a_buffer(rig):
    pool = rig.widest_pool()
    buffer = np.ones(3)
    assert pool.reduce_cpu(pool.bcast(np.ones(3)), buffer) is buffer
    assert buffer.tolist() == [pool.num_workers + 1] * 3
    assert pool.reduce_cpu([2] * pool.num_workers, buf=1) == 2 * pool.num_workers + 1


@pytest.mark.parametrize("surplus", [-1, 1])
def test_a_wrong_number_of_parts_is_refused(rig, surplus):
    for pool in map(rig.pool, rig.layouts):
        parts = np.ones((pool.num_workers + surplus, 2))
        names = "scatter gather all_gather gather_host reduce_gpu reduce_cpu allreduce".split()
        calls = [getattr(pool, name) for name in names]
        calls += [functools.partial(pool.map, len), functools.partial(pool.reduce_mean, axis=0)]
        for call in calls:
            with pytest.raises(ValueError, match=f"one for each worker, but got {len(parts)}"):
                call(parts)


def test_parts_that_do_not_fit_together_are_refused(rig):
    pool = rig.pool(rig.layouts[1])
    with pytest.raises(ValueError, match=r"part 0 has \(2,\) and part 1 has \(1,\)"):
        pool.allreduce([np.ones(2), np.ones(1)])
    with pytest.raises(ValueError, match="may differ only along axis 0"):
        pool.gather([np.ones((2, 2)), np.ones((2, 1))])
    with pytest.raises(ValueError, match="axis 1 is out of range"):
        pool.split(np.ones(4), axis=1)
    with pytest.raises(ValueError, match="worker=99 is not among"):
        pool.reduce_gpu([1, 2], worker=99)
    with pytest.raises(TypeError, match="arrays of numbers"):
        pool.bcast({"weights": 1})


def test_map_runs_all_workers_at_once_each_on_its_own_thread(rig):
    pool = rig.widest_pool()
    everyone = threading.Barrier(pool.num_workers, timeout=30)

    def meet():
        everyone.wait()
        return threading.get_ident()

    threads = pool.map(meet)
    assert len({*threads, threading.get_ident()}) == pool.num_workers + 1
    assert pool.map(meet) == threads


def test_map_passes_items_and_keywords(rig):
    pool = rig.pool(rig.layouts[1])
    got = pool.map(lambda *a, **k: (a, k), iter("ab"), itertools.repeat(7), func=1)
    assert got == [(("a", 7), {"func": 1}), (("b", 7), {"func": 1})]


def test_an_exception_keeps_its_type_and_names_its_device(rig):
    pool = rig.pool(rig.layouts[1])
    with pytest.raises(ZeroDivisionError, match=rf"device {pool.workers[1]} \(worker 1\)"):
        pool.map(lambda divisor: 1 / divisor, [1, 0])
    assert pool.map(abs, [-1, -2]) == [1, 2]


def test_the_pool_can_be_used_inside_map(rig):
    pool = rig.pool(rig.layouts[1])
    large = np.ones((2, 1 << 17))

    def nested():
        return pool.reduce_cpu(pool.map(lambda part: part + 1.0, pool.split(large))).sum()

    def through_another_thread():
        results = []
        helper = threading.Thread(target=lambda: results.append(nested()))
        helper.start()
        helper.join()
        return results[0]

    assert pool.map(nested) == pool.map(through_another_thread) == [4 << 17] * 2
