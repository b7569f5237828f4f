"""Runs sweeps whose trials need no GPU, in the working folder."""

import json
import subprocess
import sys
from pathlib import Path

from gpuclaim import sweep

REPORT = ["sh", "-c", 'echo "$*" >>seen; printf %s "$1" >"$GPUCLAIM_TRIAL/result.json"', "-"]


def gpuclaim(*arguments, **options):
    command = [sys.executable, "-m", "gpuclaim", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def run(*options, command=REPORT, out="runs", **where):
    return gpuclaim(
        "sweep", "--gpus-per-trial", "0", "--out", out, *options, "--", *command, **where
    )


def results(*options):
    return json.loads(gpuclaim("results", "runs", "--json", *options).stdout)["trials"]


def report(*texts):
    """Runs a trial for each text, which is then its result.json."""
    for n, text in enumerate(texts):
        Path(f"{n}.json").write_bytes(text if isinstance(text, bytes) else text.encode())
    copy = ["cp", "{v}.json", "{trial_dir}/result.json"]
    sweep.run(copy, {"v": range(len(texts))}, out="runs", gpus_per_trial=0)


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def statuses():
    return [trial["status"] for trial in results()]


def seen(folder="."):
    """Returns the arguments with which REPORT has been run."""
    file = Path(folder, "seen")
    return sorted(file.read_text().splitlines()) if file.exists() else []
