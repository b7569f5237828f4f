import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuclaim.claims.policies import best_group

DOUBLE, SINGLE = "03 04 12 15 23 47 56 67".split(), "01 02 13 26 37 45 46 57".split()


def v100_links(one, other):
    """Any number of eight-GPU meshes side by side."""
    pair = "".join(sorted(f"{one % 8}{other % 8}"))
    return (one // 8 == other // 8) * (2 * (pair in DOUBLE) + (pair in SINGLE))


def v100_score(one, other):
    return (one != other) * (100 * v100_links(one, other) + (20 if one // 4 == other // 4 else 10))


def take(free, size, score=v100_score):
    group = [free[n] for n in best_group([[score(a, b) for b in free] for a in free], size)]
    for gpu in group:
        free.remove(gpu)
    return group


def test_every_pair_of_sixteen_gets_two_links():
    free = list(range(16))
    assert [v100_links(*take(free, 2)) for _ in range(8)] == [2] * 8


def test_fours_stay_on_a_socket():
    free = list(range(16))
    assert sorted(take(free, 4) for _ in range(4)) == [list(range(n, n + 4)) for n in (0, 4, 8, 12)]


def test_the_best_pair_is_passed_over_if_it_would_strand_two_others():
    points = {(0, 1): 100, (1, 2): 110, (2, 3): 100}
    assert take([0, 1, 2, 3], 2, lambda a, b: points.get((min(a, b), max(a, b)), 0)) == [0, 1]


def test_a_single_gpu_does_not_break_up_a_pair():
    assert take([0, 1, 3], 1, lambda a, b: 100 * (a != b and a // 2 == b // 2)) == [3]


@given(st.integers(2, 14), st.data())
def test_any_table_gives_a_full_group(count, data):
    size = data.draw(st.integers(1, count - 1))
    scores = [[0] * count for _ in range(count)]
    for one, other in itertools.combinations(range(count), 2):
        scores[one][other] = scores[other][one] = data.draw(st.integers(0, 300))
    assert len(set(best_group(scores, size)) & set(range(count))) == size


@pytest.mark.parametrize("first", range(8))
def test_single_gpus_use_up_one_half_of_a_dgx_before_the_other(first):
    def score(one, other):  # Neighbours share a PCIe switch.
        return v100_score(one, other) + 30 * (one != other and one // 2 == other // 2)

    free = [number for number in range(8) if number != first]
    assert {take(free, 1, score)[0] // 4 for _ in range(3)} == {first // 4}


def test_a_single_gpu_is_one_that_has_lost_its_partner():
    def score(one, other):
        same_socket = (one < 2) == (other < 2)
        return (one != other) * (50 if one // 2 == other // 2 else 20 if same_socket else 10)

    assert take(list(range(9)), 1, score) == [8]
