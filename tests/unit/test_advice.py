"""What `gpuclaim usage` tells a job's owner."""

import pytest

from gpuclaim.claims.history_lines import GpuUse, Line
from gpuclaim.jobs.usage import advice


def gpu(percent, seconds=3600, peak=8000, **use):
    use.update(sampled_seconds=seconds, peak_memory_mib=peak, memory_total_mib=16000)
    return GpuUse("GPU-a", utilization_percent=percent, **use)


@pytest.mark.parametrize(
    ("gpus", "beginnings"),
    [
        ([gpu(90), gpu(90)], []),
        ([gpu(90), gpu(90), gpu(0), gpu(0)], ["2 of 4 GPUs were never used"]),
        ([gpu(0), gpu(0)], ["No GPU was ever used"]),
        ([gpu(0, seconds=1)], []),
        ([gpu(None)], []),
        ([gpu(5, seconds=60)], []),
        ([gpu(5)], ["Utilisation was only 5%"]),
        ([gpu(5, peak=900)], ["Utilisation was only 5%", "The job also needed little memory"]),
        ([gpu(90, peak=15900)], ["A GPU's memory was nearly full"]),
        ([gpu(None, share_mib=4000, over_share=True)], ["The job took more memory than its share"]),
    ],
)
def test_advice_is_given_only_where_it_applies(gpus, beginnings):
    given = advice([Line(1, "n1", "1.1", "alice", 0, 3600, False, gpus)])
    assert [text[: len(start)] for text, start in zip(given, beginnings, strict=True)] == beginnings


def test_each_task_of_an_array_is_judged_alone():
    tasks = [Line(1, "n1", f"1.{n}", "al", 0, 3600, False, [gpu(90 * (n % 2))]) for n in range(4)]
    (said,) = advice(tasks)
    assert said.startswith("In 2 of 4 tasks: No GPU was ever used")
