"""The page that `report --html` writes."""

import itertools
import time
from collections.abc import Collection, Iterator, Mapping, Sequence

from gpuclaim.admin.report import table
from gpuclaim.admin.report.overview import Overview
from gpuclaim.admin.report.selection import Selection
from gpuclaim.admin.report.totals import Totals, totals_by
from gpuclaim.base.text import counted
from gpuclaim.claims.history_lines import Line
from gpuclaim.pages import bars, document
from gpuclaim.pages.bars import Bar
from gpuclaim.pages.document import Figure, Page, Section, Table
from gpuclaim.pages.drawing import BLUE

_PLOTTED = ("user", "project", "model")
_MOST_BARS, _MOST_ROWS = 8, 1000
_DATES = {"hour": "%d %b %H:%M", "day": "%d %b", "week": "%d %b", "month": "%b %Y"}
_BLAME = {"program": "The program", "hardware": "The hardware"}


class ReportPage:
    """Takes a report's lines one by one, and then writes the page."""

    def __init__(self, by: str, selection: Selection, model_names: Mapping[str, str]) -> None:
        self._selection, self.overview = selection, Overview(selection.period)
        self._totals = {
            each: totals_by(each, selection.period, model_names) for each in (*_PLOTTED, by)
        }

    def add(self, line: Line) -> None:
        self.overview.add(line)
        for totals in self._totals.values():
            totals.add(line)

    def write(self, path: str, hosts: Collection[str], gaps: Sequence[str]) -> None:
        has_jobs = self._totals["user"].overall().claims
        sections = list(self._sections()) if has_jobs else []
        facts = [("Covers", table.hosts(hosts)), ("Made", time.strftime("%Y-%m-%d %H:%M %Z"))]
        for name, chosen in (("Users", self._selection.users), ("Jobs", self._selection.jobs)):
            facts += [(name, ", ".join(chosen))] if chosen else []
        title = f"GPU use, {self._dates()}" if has_jobs else "GPU use"
        summary = self._summary() if has_jobs else "No job had a GPU in this period."
        notes = [f"This report is incomplete: {gap}." for gap in gaps]
        document.write(path, Page(title, summary, facts, notes, sections))

    def _dates(self) -> str:
        since, until = self.overview.period
        days = (
            time.strftime("%-d %b %Y", time.localtime(t)) for t in (since, max(since, until - 1))
        )
        return " to ".join(dict.fromkeys(days))

    def _summary(self) -> str:
        overall, (since, until) = self._totals["user"].overall(), self.overview.period
        gpus, text = self.overview.gpus, f"Jobs booked {overall.held / 3600:,.0f} GPU-hours"
        if until > since and gpus:
            share = overall.held / (gpus * (until - since))
            text += f", which is {share:.0%} of what {counted(gpus, 'GPU')} could give"
        if not overall.sampled:
            return f"{text}. Their use was not measured."
        busy = overall.busy / overall.sampled
        return f"{text}. They kept their GPUs working for {busy:.0%} of the time."

    def _sections(self) -> Iterator[Section]:
        yield self._plots()
        yield self._waste()
        yield self._faults()
        for totals in self._totals.values():
            rows = list(itertools.islice(table.rows(totals), _MOST_ROWS + 1))
            cut = [f"Only the first {_MOST_ROWS:,} rows are shown."] if rows[_MOST_ROWS:] else []
            shown = Table(
                [*table.names(totals.by), *table.FIGURES],
                [*rows[:_MOST_ROWS], table.total_row(totals)],
            )
            notes = [*cut, *(f"{remark}." for remark in table.remarks(totals))]
            yield Section(f"By {totals.by.replace('gpu', 'GPU')}", notes, tables=[shown])

    def _plots(self) -> Section:
        unit, spans = self.overview.spans()
        overall = self._totals["user"].overall()
        known = "that the hosts have now" if self.overview.knows_all_hosts else "that jobs have had"
        notes = [f"A GPU is used while it computes. Capacity is that of the GPUs {known}."]
        if (unmeasured := overall.held - overall.sampled) > 0.01 * overall.held:
            notes.append(
                f"The use of {unmeasured / 3600:,.0f} booked GPU-hours is unknown, as it is for "
                "slices and shares. They do not show as used."
            )
        caption = f"GPU-hours in each {unit}"
        each = [Bar(span.start.strftime(_DATES[unit]), span.booked, span.used) for span in spans]
        limits = [span.capacity for span in spans]
        figures = (
            [Figure(caption, bars.over_time(each, limits, caption), is_wide=True)] if each else []
        )
        figures += (self._ranking(self._totals[by]) for by in _PLOTTED)
        legend = [bars.key(bars.PALE, "Booked"), bars.key(BLUE, "Used"), bars.key(None, "Capacity")]
        return Section("Booked and used", notes, legend, figures)

    def _ranking(self, totals: Totals) -> Figure:
        each = [
            Bar(names[0] or "?", sums.held / 3600, sums.busy / 3600)
            for names, sums in totals.groups()
        ]
        if len(rest := each[_MOST_BARS - 1 :]) > 1:
            others = Bar(
                f"{len(rest)} others", sum(b.whole for b in rest), sum(b.part for b in rest)
            )
            each[_MOST_BARS - 1 :] = [others]
        caption = f"GPU-hours by {totals.by}"
        return Figure(caption, bars.ranking(each, caption))

    def _waste(self) -> Section:
        rows = [
            [
                line.shown_as or line.job,
                line.user or "?",
                f"{(sums.sampled - sums.busy) / 3600:.1f}",
                f"{sums.busy / sums.sampled:.0%}",
                str(len(line.gpus)),
                line.name or "?",
                line.host,
                time.strftime("%Y-%m-%d", time.localtime(line.start)),
            ]
            for line, sums in self.overview.most_wasteful()
        ]
        headers = ["Job", "User", "Idle hours", "Util", "GPUs", "Name", "Host", "Began"]
        return _listing("Jobs that wasted most", headers, rows, "No idle time was measured.")

    def _faults(self) -> Section:
        rows = [
            [
                each.host,
                each.gpu,
                each.latest.cause,
                _BLAME.get(each.latest.blame, "Either"),
                str(each.times),
                str(each.jobs),
                time.strftime("%Y-%m-%d", time.localtime(each.latest.time)),
            ]
            for each in self.overview.faults()[:_MOST_ROWS]
        ]
        headers = ["Host", "GPU", "Fault", "Likely cause", "Times", "Jobs", "Last"]
        return _listing("GPU faults", headers, rows, "No job met a fault.")


def _listing(heading: str, headers: list[str], rows: list[list[str]], if_none: str) -> Section:
    return Section(heading, tables=[Table(headers, rows)]) if rows else Section(heading, [if_none])
