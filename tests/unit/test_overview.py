"""The figures behind a report's page."""

import itertools
import time
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuclaim.admin.report.overview import Overview
from gpuclaim.admin.report.selection import Period
from gpuclaim.claims.history_lines import GpuUse, Line, StoredFault

HOUR, DAY = 3600, 86_400
START = datetime(2026, 1, 1).timestamp()


def claim(start, end, percent=50, job="1", host="n1", **use):
    gpu = GpuUse("GPU-a", sampled_seconds=end - start, utilization_percent=percent, **use)
    return Line(1, host, job, "alice", start, end, False, [gpu])


def overview(lines, since=START, until=START + 10 * DAY):
    made = Overview(Period(since, until))
    for line in lines:
        made.add(line)
    return made


@given(st.lists(st.tuples(st.floats(-DAY, 9 * DAY), st.floats(1, 3 * DAY)), min_size=1))
def test_each_day_has_the_part_of_each_claim_that_lies_in_it(times):
    lines = [claim(START + start, START + start + length, fraction=0.5) for start, length in times]
    unit, spans = overview(lines).spans()
    edges = itertools.pairwise(START + day * DAY for day in range(11))
    hours = [
        sum(max(0, min(b, line.end) - max(a, line.start)) for line in lines) / HOUR / 2
        for a, b in edges
    ]
    assert unit == "day"
    assert [span.booked for span in spans] == pytest.approx(hours, abs=1e-3)
    assert [2 * span.used for span in spans] == pytest.approx(hours, abs=1e-3)


@pytest.fixture
def berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def test_the_day_on_which_the_clocks_change(berlin):
    since, until = datetime(2026, 3, 27).timestamp(), datetime(2026, 3, 31).timestamp()
    _, spans = overview([claim(since, until)], since, until).spans()
    assert [(round(s.booked), s.capacity) for s in spans] == [(h, h) for h in (24, 24, 23, 24)]


@pytest.mark.parametrize(("days", "unit"), [(1, "hour"), (31, "day"), (99, "week"), (900, "month")])
def test_a_period_of_any_length_keeps_all_its_hours(days, unit):
    since = START - days * DAY
    found, spans = overview([claim(since, START)], since, START).spans()
    assert (found, sum(span.booked for span in spans)) == (unit, pytest.approx(24 * days))


def test_capacity_is_what_a_host_says_or_else_what_jobs_have_had():
    made = overview([claim(START, START + 1), claim(START, START + 1, host="n2")])
    made.add_host(Line(1, "n1", "", None, 0, 0, False, [], gpus_on_host=8))
    assert (made.gpus, made.knows_all_hosts) == (9, False)


def test_waste_is_idle_time_and_not_low_utilisation():
    lines = [claim(START, START + HOUR, 0, f"short{n}") for n in range(20)]
    lines += [claim(START, START + DAY, 100, "busy"), claim(START, START + DAY, 50, "long")]
    jobs = [line.job for line, _ in overview(lines).most_wasteful()]
    assert (jobs[0], len(jobs), "busy" in jobs) == ("long", 10, False)


def test_only_the_faults_of_the_period_count():
    def faulty(when):
        fault = StoredFault("xid", 79, "gone", "hardware", 2, when)
        return claim(START - DAY, START + DAY, faults=(fault,))

    (tally,) = overview(map(faulty, (START - 1, START + 1, START + 2))).faults()
    assert (tally.times, tally.jobs, tally.latest.time) == (4, 2, START + 2)
