"""The pure logic of Grid Engine's quotas and preemption."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuclaim.admin.sge import quota_sets
from gpuclaim.admin.sge.quota_sets import Rule
from gpuclaim.claims.choice import fewest_to_free
from gpuclaim.config import Config
from gpuclaim.schedulers.sge import quota_sums
from gpuclaim.schedulers.sge.host_resources import GPUCLAIM, SITE, HostResources


@given(st.lists(st.integers(1, 8), max_size=7), st.integers(-1, 20))
def test_no_fewer_jobs_would_free_enough(sizes, lacking):
    held = dict(zip("abcdefg", sizes, strict=False))
    groups = (g for n in range(len(held) + 1) for g in itertools.combinations(held, n))
    fewest = next((g for g in groups if sum(map(held.get, g)) >= lacking), None)
    chosen = fewest_to_free(held, lacking)
    if fewest is None:
        assert chosen is None
    else:
        assert (len(chosen), sum(map(held.get, chosen)) >= lacking) == (len(fewest), True)


def test_of_jobs_that_would_do_the_first_is_taken():
    assert fewest_to_free({"a": 1, "b": 2, "c": 4, "d": 2}, 2) == ["b"]


@pytest.mark.parametrize(
    "text",
    [
        "to gpu=1",
        "name to users {*} projects !* queues {g*,!x.q} hosts @all to gpu=$num_proc*2,h_vmem=4G",
    ],
)
def test_a_rule_is_written_as_it_was_read(text):
    assert quota_sets.as_text(quota_sets.from_text(f"{text}; {text}")) == f"{text}; {text}"


@pytest.mark.parametrize(
    ("queues", "covered"),
    [("", "a.q a.q.v100 b.q"), ("a.q", "a.q"), ("{a*}", "a.q a.q.v100"), ("!a.q", "a.q.v100 b.q")],
)
def test_the_queues_that_a_rule_covers(queues, covered):
    rule = Rule({"queues": queues} if queues else {}, {})
    assert " ".join(filter(rule.covers_queue, ["a.q", "a.q.v100", "b.q"])) == covered


def excess(*rows, summed=("q", "other/1")):
    document = "".join(
        f"<qquota_rule name='{rule}'>\n<users>alice</users>\n"
        f"<limit resource='{resource}' limit='{limit}' value='{used}'/>\n</qquota_rule>"
        for rule, resource, used, limit in rows
    )
    return quota_sums.first_excess(list(quota_sums.parse(document)), summed, Config())


def test_the_parts_of_one_rule_add_up():
    assert not excess(("q/1", "gpu", 1, 2), ("q/1", "gpu_share", 3, 6), ("q/1", "slots", 9, 9))
    assert excess(("q/1", "gpu", 1, 2), ("q/1", "gpu_share", 4, 6)) == (
        "the job would use 1 of 2 gpu and 4 of 6 gpu_share, which together exceed the quota q/1"
    )


def test_only_the_first_rule_of_each_set_counts():
    over = [("q/2", "gpu", 2, 2), ("q/2", "gpu_share", 1, 6)]
    assert not excess(("q/1", "slots", 1, 9), *over)
    assert not excess(*over, summed=["q/1"])
    assert "q/2" in excess(("other/1", "gpu", 1, 1), *over)


def test_a_hosts_notes_say_which_queues_give_way():
    notes = HostResources(
        pools="gpu_limit_1:gpu::top.q gpu_limit_2:gpu:a100:low.q",
        subordinates="top.q=low.q,least.q",
        requeuer=GPUCLAIM,
    )
    assert (notes.below("top.q"), notes.below("low.q")) == (["low.q", "least.q"], [])
    assert [notes.gives_way(queue) for queue in ("top.q", "low.q")] == [False, True]
    assert not notes._replace(requeuer=SITE).gives_way("low.q")
    assert [notes.is_cpu_queue(queue) for queue in ("low.q", "cpu.q")] == [False, True]
    assert not HostResources().is_cpu_queue("cpu.q")
