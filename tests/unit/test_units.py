import pytest

from gpuclaim.base.text import printable
from gpuclaim.base.units import format_duration, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "mib"), [("512M", 512), ("1.5GiB", 1536), ("20 gb", 20480), (" 1T ", 1 << 20), (0, 0)]
)
def test_sizes(text, mib):
    assert parse_size(text) == mib << 20


@pytest.mark.parametrize("text", ["20", 20, "-1G", "1,5G", "G", "", True, False, "9" * 400 + "G"])
def test_what_is_not_a_size(text):
    with pytest.raises(ValueError, match="not a size with a unit"):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [(5, 5), (1e-05, 1e-05), ("90s", 90), ("1h 30m", 5400), ("2D", 172800), ("36:00:01", 129601)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["1:30", "-1", -1.0, "5ms", "", True, float("nan"), float("inf"), "9" * 400]
)
def test_what_is_not_a_duration(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(text)


def test_ages():
    ages = [format_duration(seconds) for seconds in (-3, 59.9, 61, 11100, 90000)]
    assert ages == ["0s", "59s", "1m01s", "3h05m", "1d01h"]


def test_control_characters_are_spelled_out_and_letters_kept():
    assert printable("é\n\x1b[2J\u202e\udcff") == r"é\n\x1b[2J\u202e\udcff"
