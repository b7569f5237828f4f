"""How a finished job used its GPUs, from the lines that its nodes left in its owner's home."""

import contextlib
import glob
import os
import pwd
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from gpuclaim.base import files
from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import counted
from gpuclaim.base.units import format_duration
from gpuclaim.claims import faults, owners_copy
from gpuclaim.claims.history_lines import GpuUse, Line

# A shorter job may have worked between two samples, or mostly have been starting.
_LONG_ENOUGH_TO_SEE, _LONG_ENOUGH_TO_JUDGE = 5, 300
_LOW_PERCENT, _LITTLE_MEMORY, _NEARLY_FULL = 15, 0.25, 0.95


def find(job: str | None) -> list[Line]:
    """Returns the lines of the last run of the job, or of each of an array's tasks.

    With no `job`, it is the one that ended last.
    """
    folder = f"{pwd.getpwuid(os.getuid()).pw_dir}/{owners_copy.FOLDER}"
    lines = sorted(_read(folder), key=lambda line: line.end)
    wanted = job or (lines[-1].job if lines else "")
    last_runs: dict[str, list[Line]] = {}
    for line in (line for line in lines if line.is_of(wanted)):
        # The parts of one run are on different hosts at the same time.
        earlier = last_runs.get(line.job, [])
        parts = [part for part in earlier if part.end > line.start and part.host != line.host]
        last_runs[line.job] = [*parts, line]
    if not last_runs:
        raise RequestError(
            f"{folder} has nothing on {f'job {job}' if job else 'any job'}. It has only your own "
            "cluster jobs that had GPUs and have ended, on nodes that share this home",
            "`gpuclaim status` shows a running job, and `--summary` sums up any",
        )
    by_task = sorted(last_runs.items(), key=lambda each: (len(each[0]), each[0]))
    return [part for _, parts in by_task for part in sorted(parts, key=lambda part: part.host)]


def _read(folder: str) -> Iterator[Line]:
    decode = msgspec.json.Decoder(Line).decode
    for path in glob.glob(f"{glob.escape(folder)}/*.jsonl*"):
        with files.explained("read", path), open(path, "rb") as file:
            for text in file:
                with contextlib.suppress(ValueError, msgspec.DecodeError):  # The home was full.
                    yield decode(text)


def advice(lines: Sequence[Line]) -> Iterator[str]:
    """Yields a sentence for each thing that the job's owner could do better, or should know."""
    tasks = defaultdict(list)
    for line in lines:
        tasks[line.job].append(line)
    said = Counter(text for task in tasks.values() for text in dict.fromkeys(_of_task(task)))
    for text, count in said.items():
        yield f"In {count} of {len(tasks)} tasks: {text}" if len(tasks) > 1 else text


def _of_task(lines: Sequence[Line]) -> Iterator[str]:
    gpus = [gpu for line in lines for gpu in line.gpus]
    yield from _of_use(gpus)
    if any(_memory_used(gpu) > _NEARLY_FULL and not gpu.share_mib for gpu in gpus):
        yield "A GPU's memory was nearly full. A larger batch or model may need a larger GPU."
    if any(gpu.over_share for gpu in gpus):
        yield "The job took more memory than its share. Use less, or ask for a whole GPU."
    if idle := max((line.ended_as_idle_seconds or 0 for line in lines), default=0):
        yield f"The job was ended, since its GPUs had been idle for {format_duration(idle)}."
    for line in lines:
        for gpu in line.gpus:
            where = f"GPU {gpu.index or gpu.uuid} of {line.host}"
            for fault in gpu.faults:
                yield f"{where}: {fault.cause}. {faults.VERDICTS.get(fault.blame, 'See the log')}."
            if gpu.intruders:
                yield f"{where} was also used by a process that was not the job's."


def _of_use(gpus: Sequence[GpuUse]) -> Iterator[str]:
    measured = [gpu for gpu in gpus if gpu.utilization_percent is not None]
    watched = [gpu for gpu in measured if (gpu.sampled_seconds or 0) >= _LONG_ENOUGH_TO_SEE]
    if unused := sum(not gpu.utilization_percent for gpu in watched):
        if unused < len(gpus):
            yield (
                f"{unused} of {counted(len(gpus), 'GPU')} {'was' if unused == 1 else 'were'} never "
                "used. Ask for fewer, or see that your program spreads its work over them."
            )
        else:
            yield "No GPU was ever used. Check that your program can use CUDA, or ask for none."
    judged = (gpu for gpu in watched if (gpu.sampled_seconds or 0) >= _LONG_ENOUGH_TO_JUDGE)
    used = [gpu for gpu in judged if gpu.utilization_percent]
    if used and (mean := sum(g.utilization_percent or 0 for g in used) / len(used)) < _LOW_PERCENT:
        is_small = len(gpus) == 1 and 0 < _memory_used(gpus[0]) < _LITTLE_MEMORY
        yield f"Utilisation was only {mean:.0f}%. If the GPU waits for data, try more CPU cores."
        if is_small and gpus[0].fraction == 1:
            yield "The job also needed little memory, so a slice or a share of a GPU would do."


def _memory_used(gpu: GpuUse) -> float:
    """Returns the peak as a part of what there was, or 0 if that is unknown."""
    total = gpu.share_mib or gpu.memory_total_mib
    return (gpu.peak_memory_mib or 0) / total if total else 0
