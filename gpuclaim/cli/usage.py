"""gpuclaim usage"""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

import click

from gpuclaim import config
from gpuclaim.base.text import printable
from gpuclaim.base.units import format_duration
from gpuclaim.cli import tables
from gpuclaim.cli.options import as_json, example
from gpuclaim.node import models

if TYPE_CHECKING:
    from gpuclaim.claims.history_lines import GpuUse, Line

_JSON_VERSION = 1
_HEADERS = ("Job", "Host", "GPU", "Model", "Time", "Util", "Peak memory", "Energy", "Faults")


@click.command(epilog=example("usage 4711"))
@as_json
@click.argument("id", required=False)
def usage(id: str | None, as_json: bool) -> None:
    """Show how one of your finished jobs used its GPUs: by default, the latest."""
    import msgspec

    from gpuclaim.jobs import usage as finished

    lines = finished.find(id)
    advice = list(finished.advice(lines))
    if as_json:
        document = {
            "version": _JSON_VERSION,
            "claims": msgspec.to_builtins(lines),
            "advice": advice,
        }
        click.echo(json.dumps(document, indent=2))
        return
    names = config.load_leniently()[0].model_names
    rows = [_row(line, gpu, names) for line in lines for gpu in line.gpus]
    tables.show(tables.Table(_HEADERS, lambda: rows, numbers=_HEADERS[4:], keys=3))
    for sentence in advice:
        tables.say(printable(sentence))


def _row(line: "Line", gpu: "GpuUse", model_names: Mapping[str, str]) -> list[object]:
    peak, total = gpu.peak_memory_mib, gpu.share_mib or gpu.memory_total_mib
    memory = "?" if peak is None else f"{peak / 1024:.1f}"
    return [
        line.shown_as or line.job,
        line.host,
        gpu.index,
        gpu.slice or models.short_name(gpu.model, model_names),
        format_duration(max(0, line.end - line.start)),
        "?" if gpu.utilization_percent is None else f"{gpu.utilization_percent:.0f}%",
        f"{memory}/{total / 1024:.0f}G" if total else memory,
        "?" if gpu.energy_joules is None else f"{gpu.energy_joules / 3600:.1f} Wh",
        sum(fault.count for fault in gpu.faults),
    ]
