import csv
import gzip
import io
import json
import time
from datetime import datetime

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from gpuclaim.claims import drains, usage
from gpuclaim.claims.record import JobClaim
from gpuclaim.cli import main

NOW, HOUR = time.time(), 3600


def line(user="alice", job="1.1", hours=(2, 0), rates=(50,), dead=False, sampled=None, host="n1"):
    """A version 1 line, for a claim between so many hours ago. Samples cover it by default."""
    if sampled is None:
        sampled = (hours[0] - hours[1]) * HOUR
    gpus = [
        {"uuid": f"GPU-{n}", "sampled_seconds": sampled, "utilization_percent": rate}
        for n, rate in enumerate(rates)
    ]
    start, end = (NOW - ago * HOUR for ago in hours)
    entry = {
        "version": 1,
        "host": host,
        "scheduler": "sge",
        "job": job,
        "user": user,
        "shared": False,
    }
    return json.dumps(
        {**entry, "start": start, "end": end, "end_is_upper_bound": dead, "gpus": gpus}
    )


def runner():
    made = CliRunner()
    made.mix_stderr = False  # Click 8.1 would put standard error into standard output.
    return made


def report(tmp_path, lines, *options):
    (tmp_path / "history").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    return runner().invoke(main, ["report", *options, *[str(tmp_path / "history")] * 2])


def rows(tmp_path, lines, *options):
    output = report(tmp_path, lines, "--json", *options).stdout
    return [list(row.values()) for row in json.loads(output)["rows"]]


def test_each_grouping(tmp_path):
    lines = [
        line(rates=(100, 50)),
        line(job="2.1", rates=(None,), host="n2"),
        line("bob", "3.1", (1, 0), (0,)),
    ]
    assert rows(tmp_path, lines) == [["alice", 2, 6, 0, 75, 1], ["bob", 1, 1, 0, 0, 1]]
    assert rows(tmp_path, lines, "--by", "job")[1] == ["2.1", "alice", 1, 2, 0, None, None]
    assert rows(tmp_path, lines, "--by", "gpu")[0] == ["n1", "GPU-0", 2, 3, 0, 66.7, 1]


def test_only_the_part_within_the_window_counts(tmp_path):
    ((_, claims, hours, *_),) = rows(
        tmp_path, [line(hours=(30, 20)), line(hours=(50, 40))], "--since", "1d"
    )
    assert (claims, hours) == (1, pytest.approx(4, abs=0.1))
    assert "neither a duration" in report(tmp_path, [], "--since", "30").stderr


def test_the_window_may_start_at_a_date(tmp_path):
    day = datetime.fromtimestamp(NOW - 100 * HOUR).replace(hour=0, minute=0, second=0)
    ago = (NOW - day.timestamp()) / HOUR
    lines = [line(hours=(ago + 5, ago - 3)), line(hours=(ago + 9, ago + 1))]
    ((_, claims, hours, *_),) = rows(tmp_path, lines, "--since", day.date().isoformat())
    assert (claims, hours) == (1, pytest.approx(3, abs=0.01))
    assert "nor a date" in report(tmp_path, [], "--since", "2026-02-30").stderr


def test_a_dead_claims_hours_are_an_upper_bound_and_not_idle(tmp_path):
    lines = [line(hours=(10, 0), dead=True, sampled=HOUR)]
    assert rows(tmp_path, lines) == [["alice", 1, 10, 10, 50, 0.5]]
    assert "<= 10.00" in report(tmp_path, lines).stdout


def test_a_bad_line_loses_only_itself(tmp_path):
    lines = [
        line(),
        line()[:40],
        "",
        "[]",
        line(rates=(1e9,)),
        line().replace('n": 1', 'n": 2'),
        line(),
    ]
    result = json.loads(report(tmp_path, lines, "--json").stdout)
    assert (result["skipped_lines"], result["rows"][0]["claims"]) == (4, 2)


def test_no_cell_becomes_a_formula(tmp_path):
    names = ["=1+1", "@a", " -2", "\t=x", "a;=b", "plain"]
    table = csv.DictReader(io.StringIO(report(tmp_path, map(line, names), "--csv").stdout))
    assert [row["user"] for row in table] == ["'=1+1", "'@a", "' -2", r"\t=x", "a;'=b", "plain"]


ANYTHING = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.lists(st.none())


@given(st.binary() | st.dictionaries(st.sampled_from(usage.Usage._fields), ANYTHING))
def test_a_holder_can_only_give_bounded_numbers_for_its_own_gpus(said):
    content = (
        said if isinstance(said, bytes) else json.dumps({"GPU-a": said, "GPU-b": said}).encode()
    )
    claim = JobClaim("sge", "1.1", (1, 1), ("GPU-a",), created=100)
    ((uuid, figures),) = usage.decode(content, claim, now=110).items()
    assert uuid == "GPU-a"
    for figure, most in zip(figures, (11, 100, 1 << 24, 110_000, 11), strict=True):
        assert figure is None or (type(figure) in (int, float) and 0 <= figure <= most)


@pytest.mark.parametrize("uuid", ["GPU-a", "MIG-a"])
def test_a_version_1_drain_and_a_damaged_one_both_hold(root, uuid):
    (folder := root / "var/lib/gpuclaim/drains").mkdir(parents=True)
    (folder / uuid).write_text('{"version": 1, "reason": "fan", "user": "ops", "time": 1.5}')
    (folder / "GPU-b").write_text("{")
    assert drains.read() == {uuid: "drained by ops: fan", "GPU-b": "drained"}


def test_a_damaged_archive_is_named(tmp_path):
    (tmp_path / "old.gz").write_bytes(gzip.compress(line().encode())[:10] + b"\xff" * 50)
    assert (
        f"cannot read {tmp_path}/old.gz"
        in runner().invoke(main, ["report", f"{tmp_path}/old.gz"]).stderr
    )


def test_a_slice_or_a_share_counts_as_its_part_of_the_gpu(tmp_path):
    entry = json.loads(line())
    entry["gpus"][0]["fraction"] = 0.25
    (tmp_path / "history").write_text(json.dumps(entry))
    said = runner().invoke(main, ["report", "--json", f"{tmp_path}/history"]).stdout
    assert '"gpu_hours": 0.5,' in said
