import csv
import gzip
import io
import json
import lzma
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
    """Each row as far as its idle hours."""
    found = (list(row.items()) for row in documents(tmp_path, lines, *options))
    return [[value for _, value in row[: row.index(("energy_kwh", None))]] for row in found]


def documents(tmp_path, lines, *options):
    return json.loads(report(tmp_path, lines, "--json", *options).stdout)["rows"]


def changed(text, gpu=(), **fields):
    entry = {**json.loads(text), **fields}
    return json.dumps({**entry, "gpus": [{**each, **dict(gpu)} for each in entry["gpus"]]})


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
        line(job="2.1"),
    ]
    done = report(tmp_path, lines, "--json")
    result = json.loads(done.stdout)
    assert (result["skipped_lines"], result["rows"][0]["claims"], done.exit_code) == (4, 2, 1)
    assert "history: skipped 4 unreadable lines" in report(tmp_path, lines).stdout


def test_a_torn_line_from_before_the_period_is_no_gap(tmp_path):
    lines = [line()[:40], line(hours=(50, 40)), line(job="2.1")]
    assert [report(tmp_path, lines, "--since", ago).exit_code for ago in ("1d", "2d")] == [0, 1]


def test_a_history_that_was_packed_with_xz(tmp_path):
    (tmp_path / "old.xz").write_bytes(lzma.compress(line("bob").encode()))
    assert [row[0] for row in rows(tmp_path, [line()], f"{tmp_path}/old.xz")] == ["alice", "bob"]


def test_the_table_names_the_hosts_that_it_covers(tmp_path):
    lines = [line(host="n2"), line()]
    assert report(tmp_path, lines).stdout.splitlines()[-1] == "Covers 2 hosts: n1, n2"


@pytest.mark.parametrize("by", ["project", "queue"])
def test_lines_of_earlier_releases_have_a_row_of_their_own(tmp_path, by):
    lines = [line(rates=(0, 0)), changed(line(job="2.1"), **{by: "a"})]
    assert [row[:3] for row in rows(tmp_path, lines, "--by", by)] == [[None, 1, 4], ["a", 1, 2]]


def test_no_cell_becomes_a_formula(tmp_path):
    names = ["=1+1", "@a", " -2", "\t=x", "a;=b", "plain"]
    lines = [line(name, hours=(9 - n, 0)) for n, name in enumerate(names)]
    table = csv.DictReader(io.StringIO(report(tmp_path, lines, "--csv").stdout))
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


def test_idle_hours_are_only_those_sampled(tmp_path):
    lines = [line(hours=(10, 0), rates=(0,), sampled=HOUR)]
    assert rows(tmp_path, lines) == [["alice", 1, 10, 0, 0, 1]]
    (row,) = documents(tmp_path, lines, "--since", "5h")
    assert (row["utilization_percent"], row["idle_gpu_hours"]) == (None, None)


def across(start, end, **fields):
    start, end = (datetime.fromisoformat(text).timestamp() for text in (start, end))
    return changed(line(sampled=end - start), start=start, end=end, **fields)


def test_two_months_divide_a_claims_hours_and_energy(tmp_path):
    lines = [across("2025-12-31 18:00", "2026-01-01 18:00", gpu={"energy_joules": 4 * 3.6e6})]
    months = [documents(tmp_path, lines, "--month", month) for month in ("2025-12", "2026-01")]
    assert [(row["gpu_hours"], row["energy_kwh"]) for (row,) in months] == [(6, 1), (18, 3)]
    assert documents(tmp_path, lines, "--until", "2025-12-31") == months[0]
    assert documents(tmp_path, lines, "--until", "2026-01-01 00:00") == months[0]
    assert documents(tmp_path, lines, "--since", "2026-01-01", "--until", "2026-01-01") == months[1]
    assert documents(tmp_path, lines, "--month", "2026-02") == []


def test_a_claim_that_ends_at_midnight_is_not_in_the_next_month(tmp_path):
    lines = [across("2025-11-30 12:00", "2025-12-01 00:00")]
    assert documents(tmp_path, lines, "--month", "2025-12") == []


def test_last_month(tmp_path):
    first = datetime.now().replace(day=1, hour=0, minute=0, second=0, microsecond=0).timestamp()
    lines = [changed(line(), start=first - HOUR, end=first + 1)]
    assert documents(tmp_path, lines, "--month", "last")[0]["gpu_hours"] == 1


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--month 2025-13", "--month: '2025-13' is neither a month"),
        ("--month 2025-11 --since 3d", "leave out --since"),
        ("--since 2026-01-02 --until 2026-01-01", "--until: it must be later"),
        ("--until soon", "--until: 'soon' is neither"),
        ("nowhere.jsonl", "cannot read nowhere.jsonl"),
    ],
)
def test_a_mistake_in_the_options_is_named(tmp_path, options, complaint):
    result = report(tmp_path, [line()], *options.split())
    assert result.exit_code == 1
    assert complaint in result.stderr


@pytest.mark.parametrize(
    ("options", "jobs"),
    [
        ("--user bob", ["17.1"]),
        ("--user bob --user alice,carol", ["17.1", "7.1", "7.2"]),
        ("--job 7", ["7.1", "7.2"]),
        ("--job 7.2,17", ["17.1", "7.2"]),
        ("--hosts n[2-3]", ["7.2"]),
    ],
)
def test_filters(tmp_path, options, jobs):
    lines = [line(job="7.1"), line(job="7.2", host="n2.example.org"), line("bob", "17.1")]
    found = documents(tmp_path, lines, "--by", "job", *options.split())
    assert [row["job"] for row in found] == jobs


def test_by_host_and_by_model(tmp_path):
    a100 = {"model": "NVIDIA A100-SXM4-40GB", "peak_memory_mib": 900}
    lines = [
        changed(line(rates=(0, 0)), a100),
        changed(line(job="2.1"), {"peak_memory_mib": 2000}),  # Its GPU is known from the first.
        changed(line(job="3.1", host="n2"), {"uuid": "GPU-x"}),
    ]
    by_model = documents(tmp_path, lines, "--by", "model")
    assert [(r["model"], r["claims"], r["gpu_hours"], r["peak_memory_mib"]) for r in by_model] == [
        ("a100", 2, 6, 2000),
        (None, 1, 2, None),
    ]
    assert [row[:3] for row in rows(tmp_path, lines, "--by", "host")] == [
        ["n1", 2, 6],
        ["n2", 1, 2],
    ]


@pytest.mark.parametrize("by", ["user", "project", "queue", "job", "gpu", "model", "host"])
def test_a_line_that_is_met_twice_counts_once_in_the_total(tmp_path, by):
    twice = line(rates=(50, 50))
    table = report(tmp_path, [twice, line("bob", "2.1"), twice], "--by", by).stdout
    assert table.splitlines()[-2].split() == ["Total", "2", "6.00", "50%", "3.00", "?", "?"]


def test_a_line_from_the_epilog_outranks_another_for_the_same_claim(tmp_path):
    lines = [line(hours=(5, 0), dead=True), line(hours=(5, 4))]
    assert rows(tmp_path, lines)[0][:4] == ["alice", 1, 1, 0]


def test_the_table_names_a_job_as_qstat_does(tmp_path):
    lines = [changed(line(job="7.1"), shown_as="7")]
    assert report(tmp_path, lines, "--by", "job").stdout.splitlines()[1].startswith("7 ")
    assert documents(tmp_path, lines, "--by", "job")[0]["job"] == "7.1"


def test_a_damaged_file_costs_only_itself(tmp_path):
    (tmp_path / "old.gz").write_bytes(gzip.compress(line("bob").encode())[:10] + b"\xff" * 50)
    result = report(tmp_path, [line()], "--json", f"{tmp_path}/old.gz")
    document = json.loads(result.stdout)
    assert [row["user"] for row in document["rows"]] == ["alice"]
    assert list(document["unread"]) == [f"{tmp_path}/old.gz"]
    assert "the report is incomplete" in result.stderr
    assert result.exit_code == 1


@given(st.binary() | st.lists(st.tuples(st.just("GPU-a") | ANYTHING, *[ANYTHING] * 5)))
def test_a_holder_can_name_only_a_few_intruders_in_few_words(said):
    content = said if isinstance(said, bytes) else json.dumps({"intruders": said * 9}).encode()
    found = usage.decode_intruders(content, JobClaim("sge", "1.1", (1, 1), ("GPU-a",)))
    assert len(found) <= 16
    assert all(each.uuid == "GPU-a" and each.describe().isprintable() for each in found)


def test_a_torn_line_where_two_histories_were_joined_is_a_gap(tmp_path):
    lines = [line(), line()[:40], line(hours=(50, 40), host="n2")]
    assert report(tmp_path, lines, "--since", "1d").exit_code == 1


def test_a_page_does_not_replace_a_history(tmp_path):
    (first := tmp_path / "a.jsonl").write_text(line())
    assert "is not named as a page" in report(tmp_path, [line()], "--html", str(first)).stderr
    assert first.read_text() == line()


def test_a_period_may_begin_before_any_date(tmp_path):
    options = ["--since", "9999999d", "--html", f"{tmp_path}/page.html"]
    assert report(tmp_path, [line()], *options).exit_code == 0
