"""Slurm's list of devices, and the table by which the real TaskProlog translates its numbers."""

import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import NotEnoughGpusError, SchedulerError
from gpuclaim.node.gpus import Gpu
from gpuclaim.schedulers.slurm import devices, numbering
from gpuclaim.schedulers.slurm.grant import Grant
from gpuclaim.schedulers.slurm.gres import Gres
from tests.unit.nodes import gpu, uuids

NODE = [gpu(number, minor=minor) for number, minor in enumerate([2, 3, 0, 1])]
INSTANCE = "/dev/nvidia2,/dev/nvidia-caps/nvidia-cap4"


def listing(*files):
    """Returns one device for each entry, which is a minor or a list of files."""
    paths = (f"/dev/nvidia{each}" if isinstance(each, int) else each for each in files)
    return devices.parse("\n".join(f"Gres Name=gpu Type=a Count=1 File={path}" for path in paths))


def test_the_lines_of_slurmd_are_taken_in_their_order():
    parsed = devices.parse(
        "slurmd: gpu/nvml: 4 GPU system device(s) detected\n"
        "slurmd: Gres Name=gpu Type=(null) Count=2 Index=0 ID=7696487 File=/dev/nvidia[3,1]\n"
        "slurmd: Gres Name=shard Type=(null) Count=4 Index=3 ID=1 File=/dev/nvidia3\n"
        f"[2026-01-01] Gres Name=gpu Type=1g.5gb Count=1 ID=7 File={INSTANCE} Flags=HAS_FILE,UUID\n"
        "slurmd: Gres Name=gpu Type=x Count=1 Index=0 ID=7 File=/dev/dri/card0,/dev/nvidia0\n"
        "slurmd: Gres Name=gpu Type=amd Count=1 Index=128 ID=7 File=/dev/dri/renderD128\n"
        "slurmd: Gres Name=gpu Type=(null) Count=0 ID=7696487 Links=(null)\n"
    )
    assert [(d.number, d.minors, d.is_whole, d.by_uuid) for d in parsed] == [
        (0, [3], True, False),
        (1, [1], True, False),
        (2, [2], False, True),
        (3, [0], True, False),
        (4, [], False, False),
    ]


def test_a_granted_gpu_that_is_absent():
    with pytest.raises(NotEnoughGpusError, match="/dev/nvidia7, which the driver does not show"):
        devices.gpus_of(listing(7), NODE)


@pytest.mark.parametrize(
    ("files", "unconfined", "confined"),
    [
        ([2, 3, 0, 1], False, False),
        ([2, 3], False, False),
        ([0, 1, 2, 3], True, False),
        ([3, 0, 1], True, True),
        (["/dev/dri/renderD128", 2, 3, 0, 1], True, False),
        (["/dev/nvidia[2-3]", 0, 1], True, True),
        ([INSTANCE, 3, 0, 1], False, False),
    ],
)
def test_when_slurms_numbers_mislead(files, unconfined, confined):
    assert numbering.misleads(listing(*files), NODE, confined=False) == unconfined
    assert numbering.misleads(listing(*files), NODE, confined=True) == confined


@pytest.fixture
def translate(root):
    """Gives a function that returns what the TaskProlog makes of a CUDA_VISIBLE_DEVICES."""
    script = (Path(__file__).parents[2] / "hooks/gpuclaim-task-prolog").read_text()
    for folder in ("/run/gpuclaim", "/var/lib/gpuclaim", "/etc/gpuclaim"):
        script = script.replace(folder, f"{root}{folder}")

    def run(visible):
        variables = {"SLURM_JOB_ID": "1", "CUDA_VISIBLE_DEVICES": visible}
        printed = subprocess.check_output(["sh", "-c", script], env=variables, text=True)
        exported = dict(line.removeprefix("export ").split("=") for line in printed.splitlines())
        return exported.get("CUDA_VISIBLE_DEVICES", visible)

    return run


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("0", "3"),
        ("0,2", "3,0,1"),
        ("1", "1"),
        ("1,3", "2"),
        ("3,MIG-*", "2,MIG-*"),
        ("GPU-5e", "GPU-5e"),
        ("", ""),
    ],
)
def test_the_task_prolog_translates_only_numbers_of_whole_gpus(translate, visible, expected):
    offered = listing(1, "/dev/dri/renderD128", "/dev/nvidia[2-3]", 0)
    numbering.write_table(offered, NODE, confined=False, prefer_uuids=False)
    assert translate(visible) == expected


def test_a_gpu_that_falls_silent_keeps_its_name_and_one_never_seen_has_none(translate):
    for node in (NODE[:3], [Gpu(0, fault="silent", cuda_may_skip=True), *NODE[1:3]]):
        numbering.write_table(listing(2, 3, 0, 1), node, confined=False, prefer_uuids=False)
    assert [translate(number) for number in "0123"] == [*uuids(0, 1, 2), "-1"]


def test_the_table_outlasts_a_deletion_of_the_hooks_folder(translate, root):
    numbering.write_table(listing(0, 1, 2, 3), NODE, confined=False, prefer_uuids=False)
    before = [translate(number) for number in "0123"]
    shutil.rmtree(root / "run/gpuclaim")
    assert [translate(number) for number in "0123"] == before != list("0123")
    assert numbering.has_table()


@pytest.mark.parametrize(("needs", "minors"), [(10, [0, 1]), (1000, [1])], ids=["slow", "down"])
def test_a_grant_that_spans_types_is_completed_by_a_slow_controller(root, needs, minors):
    def granted(job, node, deadline):
        if deadline.left < needs:
            raise SchedulerError("no answer")
        return [Gres("gpu", "a", 1, (0,)), Gres("gpu", "b", 1, (1,))]

    first, second = listing(0, 1)
    slurmd = SimpleNamespace(devices=lambda deadline: [first, second._replace(type="b")])
    conf = SimpleNamespace(node="n", constrains_devices=True, autodetects=False)
    controller = SimpleNamespace(granted=granted)
    variables = {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "1"}
    grant = Grant(variables, conf, controller, lambda deadline: slurmd, prefer_uuids=False)
    grant.may_be_ours(Deadline(100))
    assert [each.minor for each in grant.select(NODE, Deadline(100))] == minors
