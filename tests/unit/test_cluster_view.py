"""What a login host makes of its scheduler's answers."""

import secrets

import pytest

from gpuclaim.cli.status import lines
from gpuclaim.config import Config
from gpuclaim.hosts import cluster, slurm_view
from gpuclaim.schedulers.sge import published
from gpuclaim.status import publishing
from tests.unit.made_up import qhost_answer

NO_GPUS = {"host": "n1", "gpus": [], "queue": []}


def of_sensor(age):
    (host,) = published.parse(qhost_answer({"n1": NO_GPUS}, age), ("gpu_status",)).values()
    return cluster.of_published("n1", host)


def test_old_figures_have_their_age_and_very_old_ones_are_not_shown():
    assert (of_sensor(100)["error"], of_sensor(100)["age_seconds"] // 100) == (None, 1)
    assert of_sensor(3600)["error"].startswith("it is silent: its sensor last looked 1h")


@pytest.mark.parametrize(
    "packed", [None, "", "1.", "1.!", "2.eJyLjgUAARUAuQ==", "1.eJyLjgUAARUAuQ=="]
)
def test_a_value_that_cannot_be_read_leaves_the_host_to_be_asked(packed):
    assert cluster.of_published("n1", published.Host(True, packed)) is None


def job(number, user, grant, nodes="n1", state="RUNNING"):
    return (
        f"JobId={number} JobName=x\n   UserId={user}(1) GroupId=g(1)\n   JobState={state} Reason=\n"
        f"     Nodes={nodes} CPU_IDs=0 Mem=0 GRES={grant}\n\n"
    )


def seen(node, *jobs):
    (host,) = slurm_view.parse(f"n1|h1|{node}\n" * 2, "".join(jobs), Config())
    return host["error"] or [(gpu["model"], gpu["state"], gpu["user"]) for gpu in host["gpus"]]


def test_jobs_are_on_the_gpus_that_slurm_names():
    node = "mixed|gpu:v100:1(S:0),gpu:a100:2(S:1)|gpu:v100:0(IDX:N/A),gpu:a100:1(IDX:2)|none"
    jobs = (
        job(7, "bob", "gpu:a100:1(IDX:2)", "n[1-2]"),
        job(6, "al", "gpu:1(IDX:0)", state="FAILED"),
    )
    free = [("v100", "free", None), ("a100", "free", None)]
    assert seen(node, *jobs) == [*free, ("a100", "claimed", "bob")]


@pytest.mark.parametrize("used", ["gpu:(null):1(IDX:0)", "gpu:1"])
def test_a_gpu_whose_job_is_hidden_from_this_user_is_not_free(used):
    assert seen(f"mixed|gpu:2|{used}|none") == [(None, "claimed", None), (None, "free", None)]


def test_a_drained_node_and_a_silent_one():
    assert seen("idle+drain|gpu:1|gpu:0|fan | noise") == [(None, "unavailable", None)]
    assert seen("idle+powered_down|gpu:1|gpu:0|none") == [(None, "free", None)]
    assert seen("idle+not_responding|gpu:1|gpu:0|none").startswith("it is silent")


def test_a_host_that_is_late_with_its_report_is_named():
    (fresh,) = slurm_view.parse("n1|n1|idle|gpu:1|gpu:0|none\n", "", Config())
    fresh.update(source="sensor", age_seconds=40)
    notes = list(lines([fresh, {**fresh, "host": "n2", "age_seconds": 240}], None))[-2:]
    assert notes == [
        "The figures are up to 40s old.",
        "These hosts' figures are old, so they may be down: n2 (4m00s).",
    ]


def test_a_crowded_node_fits_its_line_and_keeps_command_lines_to_itself():
    (node,) = slurm_view.parse("n1|n1|idle|gpu:1|gpu:1|", job(7, "bob", "gpu:1(IDX:0)"), Config())
    (gpu,) = node["gpus"]
    gpu["reason"] = gpu["claims"][0]["command"] = "train --token=abc"
    gpu["intruders"] = [{"pid": n, "job": secrets.token_hex(), "user": None} for n in range(999)]
    host = published.Host(True, publishing.pack(node))
    assert len(host.packed) <= published.LONGEST
    assert b"token" not in host.document()
    assert "intruders" in publishing.unpack(host).status["gpus"][0]["warnings"][0]
