"""The records of submitted jobs: what version 1 looks like, and how many are kept."""

import json
import os

import pytest

import gpuclaim
from gpuclaim.jobs import remembering


@pytest.fixture
def records(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "gpuclaim/jobs"


def store(records, number, version=1):
    """A local job that has failed, as version 1 has it."""
    (folder := records / f"{number:020}-0").mkdir(parents=True)
    job = {"scheduler": "local", "cluster": os.uname().nodename, "id": str(number), "name": "fit"}
    job.update(submitted=1.0 * number, gpus=2, nodes=1, log="/logs/fit.log")
    run = {"number": 2, "requeues": 1, "host": "node1", "status": 3, "has_ended": True}
    for name, content in {"job.json": job, "run.json": run}.items():
        (folder / name).write_text(json.dumps({"version": version, **content}))


def test_version_1_opens_and_a_later_one_is_not_misread(records):
    store(records, 7)
    store(records, 8, version=2)
    (job,) = gpuclaim.list_jobs("local")
    assert (job.id, job.state, job.status, job.run, job.gpus) == ("7", "failed", 3, 2, 2)


def test_only_the_latest_thousand_ended_jobs_are_kept(records):
    for number in range(1, 1004):
        store(records, number)
    remembering.prune()
    assert [int(job.submission.id) for job in remembering.here()] == list(range(1003, 3, -1))
