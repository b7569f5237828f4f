"""Words a report's rows, for the terminal and for the page."""

from collections.abc import Collection, Iterator

from gpuclaim.admin.report.totals import GROUPINGS, Row, Totals
from gpuclaim.base.text import counted

FIGURES = ("Claims", "GPU-hours", "Util", "Idle hours", "kWh", "Peak GiB")
_SHORT_UUID = 12


def names(by: str) -> list[str]:
    """Returns the headers of the columns that name a row."""
    return ["GPU" if name == "gpu" else name.capitalize() for name in GROUPINGS[by]]


def rows(totals: Totals) -> Iterator[list[str]]:
    for row in totals.rows():
        shown = {**row, "job": row.get("shown_as"), "gpu": row.get("gpu", "")[:_SHORT_UUID]}
        yield [*(shown[column] or "?" for column in GROUPINGS[totals.by]), *_figures(row)]


def total_row(totals: Totals) -> list[str]:
    blanks = [""] * (len(GROUPINGS[totals.by]) - 1)
    return ["Total", *blanks, *_figures(totals.overall().describe())]


def remarks(totals: Totals) -> Iterator[str]:
    overall = totals.overall()
    if overall.uncertain:
        yield "<= includes jobs that ended without an epilog, counted until that was noticed"
    if overall.running:
        yield f"Still running, and counted up to now: {counted(overall.running, 'claim')}"


def hosts(covered: Collection[str]) -> str:
    return f"{counted(len(covered), 'host')}: {', '.join(sorted(covered))}".removesuffix(": ")


def _figures(row: Row) -> list[str]:
    rate, energy, peak = row["utilization_percent"], row["energy_kwh"], row["peak_memory_mib"]
    return [
        str(row["claims"]),
        f"{'<= ' if row['upper_bound_gpu_hours'] else ''}{row['gpu_hours']:.2f}",
        *(("?", "?") if rate is None else (f"{rate:.0f}%", f"{row['idle_gpu_hours']:.2f}")),
        "?" if energy is None else f"{energy:.2f}",
        "?" if peak is None else f"{peak / 1024:.1f}",
    ]
