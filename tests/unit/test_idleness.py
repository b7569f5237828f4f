"""What counts as idle, and when a job is warned and ended."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuclaim import config
from gpuclaim.base.errors import ConfigError
from gpuclaim.config import Config
from gpuclaim.monitor.idle_rule import IdlePeriod, Limit, is_exempt, of_whole_job
from gpuclaim.monitor.sampling import Meter
from gpuclaim.node.nvml.monitor import Load
from gpuclaim.schedulers.control import JobFacts

IDLE, BUSY, UNKNOWN, EXCUSED = Load(0), Load(1), Load(None), Load(0, is_not_idle=True)
HOUR = 3600


def idle_after(*loads, interval=5):
    meter = Meter(100)
    return [meter.add(load, 100 + n * interval) for n, load in enumerate(loads)][-1].idle_seconds


@pytest.mark.parametrize("interruption", [BUSY, UNKNOWN, EXCUSED])
def test_idle_time_counts_from_the_first_idle_sample_after_anything_else(interruption):
    assert idle_after(IDLE, IDLE, IDLE) == 10
    assert idle_after(IDLE, IDLE, interruption, IDLE, IDLE) == 5


def test_a_driver_that_was_silent_leaves_no_idle_time():
    assert idle_after(IDLE, IDLE, interval=HOUR) == 0
    assert idle_after(UNKNOWN, UNKNOWN) is None


@pytest.mark.parametrize(
    ("warning", "warns_after"), [(HOUR, HOUR), (None, 2 * HOUR), (4 * HOUR, 2 * HOUR)]
)
def test_the_last_warning_always_comes_before_the_limit(warning, warns_after):
    limit = Limit(4 * HOUR, warning)
    assert limit.step(IdlePeriod(0, warns_after - 1), None) is None
    assert limit.step(IdlePeriod(0, warns_after), None) == "warn"
    assert limit.step(IdlePeriod(0, 4 * HOUR - 1), warns_after) is None
    assert limit.step(IdlePeriod(0, 4 * HOUR), warns_after) == "end"


def test_a_job_that_is_long_idle_when_the_limit_is_set_gets_its_whole_grace():
    limit, now = Limit(2 * HOUR, HOUR), 100 * HOUR
    assert limit.step(IdlePeriod(0, now), None) == "warn"
    assert limit.step(IdlePeriod(0, now + HOUR - 1), now) is None
    assert limit.step(IdlePeriod(0, now + HOUR), now) == "end"


def test_a_warning_is_void_once_the_job_has_worked():
    assert Limit(2 * HOUR, HOUR).step(IdlePeriod(HOUR + 1, 9 * HOUR), HOUR) == "warn"


@pytest.mark.parametrize("note", ["", "1-", "x-2", "1-2 ", "1-" + "9" * 99])
def test_a_host_without_a_sound_note_keeps_the_job_from_being_idle(note):
    assert of_whole_job(IdlePeriod(0, 100), ["0-100", note]) is None


@given(st.lists(st.tuples(st.floats(0, 1e9), st.floats(0, 1e6)), min_size=1))
def test_a_job_is_idle_only_while_every_host_is(times):
    here, *others = periods = [IdlePeriod(since, since + seconds) for since, seconds in times]
    whole = of_whole_job(here, [each.as_note() for each in others])
    assert all(each.since <= whole.since and whole.until <= each.until for each in periods)


def test_exemptions():
    facts = JobFacts(False, ["gpu.q", "debug.q"], "big")
    assert not is_exempt("alice", facts, Config(idle_exempt_users=("big", "gpu.q")))
    assert is_exempt("alice", facts, Config(idle_exempt_users=("alice",)))
    assert is_exempt("alice", facts, Config(idle_exempt_queues=("debug.q",)))
    assert is_exempt("alice", facts, Config(idle_exempt_projects=("big",)))
    assert is_exempt("alice", facts._replace(has_other_parts=True), Config())


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("idle_limit", "2h", 2 * HOUR),
        ("idle_limit", "2:00:00", 2 * HOUR),
        ("idle_warning", False, None),
        ("idle_warning", 0, None),
        ("idle_exempt_users", [" alice "], ("alice",)),
        ("idle_command", "/bin/mail -s 'a b'", ("/bin/mail", "-s", "a b")),
        ("idle_command", ["/bin/sh", "-c", "a | b"], ("/bin/sh", "-c", "a | b")),
    ],
)
def test_settings(key, value, expected):
    assert getattr(config.parse({key: value}), key) == expected


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("idle_limit", 2, "needs a unit"),
        ("idle_limit", 1.5, "needs a unit"),
        ("idle_limit", "2:00", "hours or minutes"),
        ("idle_limit", True, "not a duration"),
        ("idle_exempt_users", "alice", "not a list"),
        ("idle_exempt_users", ["alice, bob"], "not one whole name"),
        ("idle_exempt_users", ["@staff"], "not one whole name"),
        ("idle_exempt_queues", ["debug*"], "not one whole name"),
        ("idle_exempt_queues", ["all.q@node1"], "name the whole queue"),
        ("idle_command", "mail-idle", "full path"),
        ("idle_command", "/bin/echo x | mail", "no shell"),
        ("idle_command", "/bin/mail $GPUCLAIM_USER", "no shell"),
        ("idle_command", "/bin/mail 'x", "quotation"),
    ],
)
def test_a_setting_that_would_be_misread_is_refused(key, value, complaint):
    with pytest.raises(ConfigError, match=f"{key}: .*{complaint}"):
        config.parse({key: value})
