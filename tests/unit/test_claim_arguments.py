import pytest

import gpuclaim


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"count": -1}, "count: -1 is not a whole number"),
        ({"count": 1.5}, "count: 1.5 is not a whole number"),
        ({"count": True}, "count: True is not a whole number"),
        ({"min_memory": 20}, "min_memory: 20 is not a size with a unit"),
        ({"wait": "soon"}, "wait: 'soon' is not a duration"),
        ({"include": "0;1"}, "include: '0;1' is not a GPU's index"),
        ({"policy": "nvlink"}, "policy: 'nvlink' is not one of"),
        ({"placeholder": "pytorch"}, "did you mean 'torch'"),
    ],
)
def test_a_bad_argument_is_named_before_anything_happens(arguments, complaint):
    with pytest.raises(gpuclaim.RequestError, match=complaint):
        gpuclaim.claim(**arguments)


def test_every_public_name_exists():
    assert all(getattr(gpuclaim, name).__name__ == name for name in gpuclaim.__all__)
