"""Ranks a sweep's trials, or their means.

Results can be large, so they are read once to be ranked and counted, and again to be shown.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import counted, suggestion
from gpuclaim.sweep import columns, definition, git, reading
from gpuclaim.sweep.columns import KeyCounts, number
from gpuclaim.sweep.folder import SUCCEEDED, SweepFolder
from gpuclaim.sweep.grid import Trial
from gpuclaim.sweep.means import Mean, means_of
from gpuclaim.sweep.placeholders import Value
from gpuclaim.sweep.reading import FIGURES, Row

Place = float | str | None
"""What a row is ranked by."""

MEASURES = ("duration_seconds", "peak_gpu_memory_mib")
_KEPT_BYTES, _ROW_BYTES = 2 << 20, 200
_LONGEST_PLACE = 200
_MOST_COMMITS = 5
_NUMBER, _TEXT, _NAN, _NOTHING = range(4)


class _Entry(NamedTuple):
    """What is kept of each trial between the two readings."""

    number: int
    status: str
    place: Place
    row: Row | None
    """None if it has to be read again."""


class Setting(NamedTuple):
    """The trials that have the same parameters, but for those which are averaged over."""

    parameters: dict[str, Value]
    trials: list[Row]
    """Their rows, without the results."""
    means: dict[str, Mean]

    @property
    def succeeded(self) -> int:
        return sum(trial["status"] == SUCCEEDED for trial in self.trials)


class _RecordedTrials:
    """The trials that have begun, in place of those of a definition that has been lost."""

    def __init__(self, folder: SweepFolder, begun: set[str]) -> None:
        records = ((name, folder.record(name)) for name in sorted(begun))
        self._trials = [Trial(name, r.get("parameters", {}), []) for name, r in records if r]
        if not self._trials:
            definition.require(folder)  # It says why there is nothing to show.

    def __len__(self) -> int:
        return len(self._trials)

    def trial(self, number: int) -> Trial:
        return self._trials[number]

    def names(self) -> Iterator[str]:
        return (trial.name for trial in self._trials)

    def parameter_names(self) -> list[str]:
        return list(dict.fromkeys(name for trial in self._trials for name in trial.parameters))


class Results:
    """A folder's trials. `sort` is a key, or -KEY for downwards."""

    def __init__(
        self, folder: SweepFolder, sort: str | None = None, mean_over: Sequence[str] = ()
    ) -> None:
        self._folder, self._begun, self._job_logs = folder, folder.begun(), folder.job_logs()
        self.notes: list[str] = []
        """What a reader has to know before trusting them."""
        stored = definition.read(folder)
        self._trials = stored.trials if stored else _RecordedTrials(folder, self._begun)
        self.about = stored.about() if stored else None
        self.key = None if sort is None else sort.removeprefix("-")
        self._is_downwards = sort != self.key
        self._parameters = self._trials.parameter_names()
        self.mean_over = self._averaged(mean_over)
        self.parameters = [name for name in self._parameters if name not in self.mean_over]
        """Those that get a column."""
        self.keys, self.commits = KeyCounts(), Counter[str]()
        self.first_number: str | None = None
        """The first key under which a result has a number."""
        self._entries: list[_Entry] = []
        self._settings: dict[str, list[_Entry]] = {}
        if not stored:
            self.notes.append(f"trials that have not begun are left out: {definition.lost(folder)}")
        self._read_all()
        self._note_strays()

    @property
    def statuses(self) -> list[str]:
        return [entry.status for entry in self._entries]

    @property
    def is_ranked_by_outcome(self) -> bool:
        """Whether the key is something reported or measured, so that the first row is the best."""
        is_label = self.key in FIGURES and self.key not in MEASURES
        return bool(self.key) and not is_label and not self._is_sorted_by_setting()

    def rows(self) -> Iterator[Row]:
        """Yields the trials in their order, or ranked with the successes first."""
        places = [(entry.status == SUCCEEDED, entry.place) for entry in self._entries]
        return (self._row(self._entries[n]) for n in self._order(places))

    def settings(self) -> Iterator[Setting]:
        """Yields the means. Those that lack a trial rank last, since one lucky seed is no mean."""
        groups = list(self._settings.items())
        for n in self._order([self._place_of(entries) for _, entries in groups]):
            parameters, entries = groups[n]
            trials: list[Row] = []
            means = means_of(self._successes(entries, trials))
            yield Setting(json.loads(parameters), trials, means)

    def result_values(self, row: Row) -> dict[str, Any]:
        """Returns the trial's result by column."""
        return columns.flat_result(row["result"], self._parameters)

    def _averaged(self, names: Sequence[str]) -> set[str]:
        """Repeats differ in nothing, so they are in every mean."""
        for name in names:
            if name.removesuffix("s") != "repeat" and name not in self._parameters:
                hint = suggestion(name, self._parameters)
                raise RequestError(f"mean_over: the sweep has no parameter {name!r}{hint}")
        if names and self.key in (*names, "repeat"):
            raise RequestError(f"sort: {self.key} is averaged over")
        return {*names, "repeat"} if names else set()

    def _read(self, number: int) -> tuple[Row, bytes]:
        trial = self._trials.trial(number)
        has_begun = trial.name in self._begun
        return reading.row_of(self._folder, trial, has_begun, self._job_logs.get(number))

    def _row(self, entry: _Entry) -> Row:
        return entry.row or self._read(entry.number)[0]

    def _read_all(self) -> None:
        room, has_key, sameness = _KEPT_BYTES, self.key in (None, *FIGURES), _Sameness()
        for n in range(len(self._trials)):
            row, content = self._read(n)
            values = self.result_values(row)
            self._take_note_of(row, values)
            sameness.add(row, content)
            values.update((columns.parameter_header(k), v) for k, v in row["parameters"].items())
            values.update((key, row[key]) for key in FIGURES)
            has_key, room = has_key or self.key in values, room - _ROW_BYTES - len(content)
            place = _place(values.get(self.key or ""))
            self._entries.append(
                entry := _Entry(n, row["status"], place, row if room > 0 else None)
            )
            if self.mean_over:
                shared = {name: row["parameters"].get(name) for name in self.parameters}
                self._settings.setdefault(json.dumps(shared), []).append(entry)
        if not has_key:
            hint = suggestion(self.key or "", [*FIGURES, *self.parameters, *self.keys])
            raise RequestError(f"sort: no trial has {self.key!r}{hint}")
        self.notes += filter(None, [self._note_on_commits(), self._note_on_text(), sameness.note()])

    def _take_note_of(self, row: Row, values: dict[str, Any]) -> None:
        if "result_error" in row:
            self.notes.append(f"{row['name']}: result.json: {row['result_error']}")
        if row.get("git"):
            self.commits[git.describe(row["git"])] += 1
        if self.mean_over:
            self.keys.add([key for key, value in values.items() if number(value) is not None])
        else:
            self.keys.add(values)
        if self.first_number is None:
            numbers = (key for key, value in values.items() if type(value) in (int, float))
            self.first_number = next(numbers, None)

    def _note_strays(self) -> None:
        """A definition that was lost, and made again, lacks its extensions."""
        others = self._begun.difference(self._trials.names())
        if strays := sorted(filter(self._folder.record, others)):
            self.notes.append(
                f"sweep.json lacks {counted(len(strays), 'trial')} of the folder's, such as "
                f"{strays[0]}; give the command with --extend that added them again"
            )

    def _note_on_commits(self) -> str | None:
        if len(self.commits) < 2:
            return None
        listed = [f"{n} at {commit}" for commit, n in self.commits.most_common(_MOST_COMMITS)]
        more = ", and others" if len(self.commits) > _MOST_COMMITS else ""
        return f"the trials have run different code: {', '.join(listed)}{more}"

    def _note_on_text(self) -> str | None:
        texts = [entry.place for entry in self._entries if isinstance(entry.place, str)]
        if not (texts and self.is_ranked_by_outcome):
            return None
        fate = "left out of the means" if self.mean_over else "ranked as text"
        return (
            f"{self.key} is not a number in {counted(len(texts), 'trial')}, "
            f"and is {fate}: {texts[0][:40]}"
        )

    def _is_sorted_by_setting(self) -> bool:
        return any(self.key == columns.parameter_header(name) for name in self._parameters)

    def _place_of(self, entries: Sequence[_Entry]) -> tuple[bool, Place]:
        """Returns whether the setting's mean has all its trials, and its place."""
        successes = [entry for entry in entries if entry.status == SUCCEEDED]
        if self._is_sorted_by_setting():
            return len(successes) == len(entries), entries[0].place
        mean = means_of({"": entry.place} for entry in successes).get("")
        if not mean:
            return False, None
        return mean.trials == len(entries) and not math.isnan(mean.mean), mean.mean

    def _successes(self, entries: Sequence[_Entry], rows: list[Row]) -> Iterator[dict[str, Any]]:
        """Yields the values of each trial that has succeeded, and adds every trial to `rows`."""
        for row in map(self._row, entries):
            rows.append({**row, "result": None})
            if row["status"] == SUCCEEDED:
                yield {**self.result_values(row), **{key: row[key] for key in MEASURES}}

    def _order(self, places: Sequence[tuple[bool, Place]]) -> Sequence[int]:
        """Sorts positions: the sound before the rest, and in each numbers, text, NaN, nothing."""
        if self.key is None:
            return range(len(places))
        classes: dict[tuple[bool, int], list[int]] = {}
        for n, (is_sound, place) in enumerate(places):
            classes.setdefault((not is_sound, _kind(place)), []).append(n)
        order: list[int] = []
        for (_, kind), alike in sorted(classes.items()):
            if kind in (_NUMBER, _TEXT):
                alike.sort(key=lambda n: places[n], reverse=self._is_downwards)
            order += alike
        return order


def _kind(place: Place) -> int:
    if isinstance(place, float):
        return _NAN if math.isnan(place) else _NUMBER
    return _NOTHING if place is None else _TEXT


def _place(value: object) -> Place:
    if (amount := number(value)) is not None or value is None:
        return amount
    return str(value)[:_LONGEST_PLACE]


class _Sameness:
    """Notices when other parameters never give another result."""

    def __init__(self) -> None:
        self._results, self._settings, self._count = set[int](), set[str](), 0

    def add(self, row: Row, content: bytes) -> None:
        if row["status"] == SUCCEEDED and row["result"] and len(self._results) < 2:
            self._count += 1
            self._results.add(hash(content))
            if len(self._settings) < 2:
                self._settings.add(json.dumps({**row["parameters"], "repeat": None}))

    def note(self) -> str | None:
        if len(self._results) > 1 or len(self._settings) < 2:
            return None
        return f"all {self._count} results are the same; does the program read its parameters?"
