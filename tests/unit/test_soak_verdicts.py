"""The soak's rule for whether a submitter was told the truth."""

import pytest

from tests.benchmarks.endings import UNKNOWN, is_truthful


@pytest.mark.parametrize(
    ("told", "true", "was_struck", "expected"),
    [
        (0, 0, False, True),
        (7, 7, False, True),
        (0, 7, False, False),
        (1, 0, False, False),
        (UNKNOWN, 0, False, False),
        (None, None, False, False),
        (137, None, True, True),
        (137, 0, True, True),
        (0, None, True, False),
        (7, None, True, False),
        (0, 7, True, False),
    ],
)
def test_what_counts_as_the_truth(told, true, was_struck, expected):
    assert is_truthful(told, true, was_struck) == expected
