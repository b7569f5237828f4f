import dataclasses
import json
import pickle

import pytest

from gpuclaim import RequestError
from gpuclaim.placement import Plan

ORDER = (1, 2, 0)


def test_the_overflow_is_spread():
    assert Plan(ORDER, learners=5).learner_gpus == [1, 2, 0, 1, 2]
    assert [Plan(ORDER).worker_gpu(j) for j in range(4)] == [2, 0, 1, 2]


def test_single_puts_everyone_on_the_emptiest():
    plan = Plan(ORDER, 2, "single")
    assert {plan.gpu, *plan.learner_gpus, plan.worker_gpu(7)} == {1}


def test_a_plan_can_be_sent():
    plan = Plan(ORDER, 2)
    assert pickle.loads(pickle.dumps(plan)) == plan
    assert Plan(**json.loads(json.dumps(dataclasses.asdict(plan)))) == plan


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Plan(ORDER, mode="all"),
        lambda: Plan(ORDER).worker_gpu(-1),
        lambda: Plan(ORDER).learner_gpu(1),
    ],
)
def test_mistakes_are_errors(mistake):
    with pytest.raises(RequestError):
        mistake()
