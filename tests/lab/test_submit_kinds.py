"""`submit` and array sweeps ask each scheduler for a kind of GPU, a slice or a share."""

import re

import pytest

from tests.lab.rig import device_files, machine
from tests.lab.rig.cell import qconf
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.kinds import A100, SHARES, install, varied_node, wait_for_load_value
from tests.lab.rig.machine import ALICE, WORK, configure, run
from tests.lab.rig.programs import says
from tests.lab.rig.runs import Workload

pytestmark = pytest.mark.root
GRES = "gpu:tesla_v100:2,gpu:a100_40gb:3,gpu:a100_3g.20gb:1,gpu:a100_1g.5gb:2"


def gres_conf(driver):
    gpus, split = driver.gpus, driver.gpus[4]
    lines = [f"Name=gpu Type=tesla_v100 File=/dev/nvidia{gpus[n].minor}" for n in (0, 1)]
    lines += [f"Name=gpu Type=a100_40gb File=/dev/nvidia{gpus[n].minor}" for n in (2, 3, 5)]
    for each in driver.instances[4]:
        files = ",".join([f"/dev/nvidia{split.minor}", *device_files.capabilities(split, each)])
        lines.append(f"Name=gpu Type=a100_{each.profile} MultipleFiles={files}")
    return "\n".join(lines)


@pytest.fixture(params=[pytest.param("sge", marks=pytest.mark.bare), "slurm", "local"])
def site(request, driver):
    """Each scheduler's name, on a node with every kind of device, and that node's driver."""
    if request.param == "sge":
        request.getfixturevalue("bare")
        driver = varied_node()
        configure(**SHARES)
        install("--queue-per-model")
        wait_for_load_value("gpu_free_a100")
        yield "sge", driver
    elif request.param == "slurm":
        cluster, driver = request.getfixturevalue("cluster"), varied_node()
        with device_files.kernel_module(driver):
            cluster.start(GRES, gres_conf(driver))
            yield "slurm", driver
    else:
        configure(**SHARES)
        yield "local", varied_node()


def submit(scheduler, *arguments, **options):
    command = ["gpuclaim", "submit", "--scheduler", scheduler, *arguments]
    return run(*command, user=ALICE, check=False, **options)


def test_each_kind_is_served_and_an_impossible_one_refused(site):
    scheduler, driver = site
    allowed = {
        "--model A100 --gpus 2": {"2", "3", "5"},
        "--model !(a100|h100)&v*": {"0", "1"},
        "--min-memory 30G": {"2", "3", "5"},
        "--min-capability 8.0 --gpus 2": {"2", "3", "5"},
        "--slice 1g.5gb --model a100 --min-capability 8": {"4.2", "4.3"},
        "--share --cpus 2 --min-capability 7.5": {"5"},
    }
    if scheduler == "slurm":  # 22.05 miscounts MultipleFiles on a node that has shards too.
        del allowed["--share --cpus 2 --min-capability 7.5"]
    for options, devices in allowed.items():
        workload = Workload()
        done = submit(scheduler, "--wait", *options.split(), "--", *workload.command)
        assert done.returncode == 0, done
        opened = driver.labels(workload.started().uuids)
        assert len(opened) == (2 if "--gpus" in options else 1)
        assert set(opened) <= devices, options

    logs = set(WORK.glob("*.log"))
    impossible = ["--model h100", "--model v100 --gpus 3", "--min-memory 50G", "--slice 2g.10gb"]
    for options in [*impossible, "--min-capability 10.0", "--gpus 9"]:
        done = submit(scheduler, *options.split(), "true")
        assert (done.returncode, done.stdout) == (1, ""), options
        assert re.search(
            "can never be met|can ever give|cannot give|no node of|not available|Invalid",
            done.stderr,
        )
    assert set(WORK.glob("*.log")) == logs


def opened_with(driver, scheduler, *options):
    workload = Workload()
    done = submit(scheduler, "--wait", *options, "--", *workload.command)
    assert done.returncode == 0, done
    return sorted(driver.labels(workload.started().uuids))


@pytest.mark.parametrize("part", ["a100.3g.20gb", "a100_3g.20gb", "mig-3g-20gb"])
@pytest.mark.variants
def test_under_slurm_only_a_request_for_a_slice_gets_one(cluster, part):
    driver = Driver(uniform_node(3, **A100))
    split, *whole = driver.gpus
    lines = [f"Name=gpu Type=a100 File=/dev/nvidia{gpu.minor}" for gpu in whole]
    for each in driver.split(0, "3g.20gb", "3g.20gb"):
        files = ",".join([f"/dev/nvidia{split.minor}", *device_files.capabilities(split, each)])
        lines.insert(0, f"Name=gpu Type={part} MultipleFiles={files}")
    with device_files.kernel_module(driver):
        cluster.start(f"gpu:{part}:2,gpu:a100:2", "\n".join(lines))
        assert opened_with(driver, "slurm", "--gpus=2") == ["1", "2"]
        assert opened_with(driver, "slurm", "--gpus=2", "--model=a100") == ["1", "2"]
        assert opened_with(driver, "slurm", "--slice=3g.20gb") in (["0.0"], ["0.1"])
        assert "no node of this cluster has 3 GPUs" in submit("slurm", "--gpus=3", "true").stderr


@pytest.mark.parametrize("gres", ["gpu", "claim"])
@pytest.mark.variants
def test_under_slurm_each_model_that_status_shows_can_be_asked_for(cluster, gres):
    types = {
        "2080ti": "NVIDIA GeForce RTX 2080 Ti",
        "rtxa6000": "NVIDIA RTX A6000",
        "nvidia_a100-sxm4-80gb": "NVIDIA A100-SXM4-80GB",
    }
    driver, lines = Driver(uniform_node(3, total_mib=81920)), []
    for index, (kind, model) in enumerate(types.items()):
        driver.change(index, model=model)
        lines.append(f"Name=gpu Type={kind} File=/dev/nvidia{driver.gpus[index].minor}")
    configure(**({"slurm_gres": gres} if gres != "gpu" else {}))
    renaming = 'model_names = { "NVIDIA A100-SXM4-80GB" = "big" }\n'
    machine.CONFIG.write_text(renaming + machine.CONFIG.read_text())
    listed = ",".join(f"{gres}:{kind}:1" for kind in types)
    cluster.start(listed, "\n".join(lines) if gres == "gpu" else "", GresTypes=gres)
    shown = [gpu["short_model"] for gpu in machine.status()]
    assert shown == ["rtx2080ti", "a6000", "big"]
    assert [opened_with(driver, "slurm", f"--model={name}") for name in shown] == [
        ["0"],
        ["1"],
        ["2"],
    ]
    assert opened_with(driver, "slurm", "--min-capability=8.6") == ["1"]


def test_under_slurm_a_feature_tells_the_capability(cluster):
    driver = Driver(uniform_node(4, capability=86))
    cluster.start(node_settings="Features=gpu_cc:8.6")
    assert len(opened_with(driver, "slurm", "--min-capability=8.6")) == 1
    assert "features are gpu_cc:8.6" in submit("slurm", "--min-capability=10", "true").stderr


def test_a_claim_and_a_local_sweep_go_by_the_capability_that_status_shows(driver):
    driver = varied_node()
    driver.change(0, capability=0)
    driver.change(3, capability=120)
    gpus = machine.status()
    assert [gpu["compute_capability"] for gpu in gpus[:4]] == [None, "7.0", "8.0", "12.0"]
    assert gpus[4]["instances"][0]["compute_capability"] == "8.0"
    assert says("import gpuclaim; say(gpuclaim.claim(min_capability=8.6).indices)") == [3]

    workload = Workload()
    (WORK / "sweep.toml").write_text("min_capability = 10.0\n")
    run("gpuclaim", "sweep", "-f", "sweep.toml", "--out=a", "-p", "n=1", *workload.command, "{n}")
    run("gpuclaim", "sweep", "--min-capability=9", "--out=b", "-p", "n=1", *workload.command, "{n}")
    assert [driver.labels(report.uuids) for report in workload.reports()] == [["3"], ["3"]]


def test_a_share_is_one_of_slurms_shards(cluster, driver):
    files = "File=/dev/nvidia[0-3]\nName=shard Count=8"
    cluster.start("gpu:4,shard:8", f"Name=gpu {files}", GresTypes="gpu,shard")
    workload = Workload("hold")
    assert submit("slurm", "--share", "--", *workload.command).returncode == 0
    assert len(workload.started().uuids) == 1
    assert "JOB_GRES=shard:1" in run("scontrol", "-d", "show", "job").stdout


@pytest.mark.slow
def test_a_sweep_takes_the_same_options(site):
    scheduler, driver = site
    workload = Workload()
    options = ["--scheduler", scheduler, "--wait", "--out", "out", "--slice", "1g.5gb"]
    run("gpuclaim", "sweep", *options, "-p", "n=1,2,3", *workload.command, "{n}", user=ALICE)
    opened = [label for report in workload.reports() for label in driver.labels(report.uuids)]
    assert len(opened) == 3
    assert set(opened) <= {"4.2", "4.3"}


@pytest.mark.slow
def test_a_cell_says_what_it_lacks_and_load_values_refuse_nothing(cell):
    done = submit("sge", "--share", "true")
    assert "cannot give 1 share, since it has no gpu_share. It offers gpu;" in done.stderr
    done = submit("sge", "--share", "--min-memory=2G", "true")
    assert "does not know the size of a share" in done.stderr
    assert "slice has less" in submit("sge", "--slice=1g.5gb", "--min-memory=6G", "true").stderr
    assert "offers only hc:gpu=4" in submit("sge", "--gpus=5", "--memory=1M", "true").stderr
    loads = ["--memory=1M", "--directive=-l swap_used=9000G,mem_total=1M"]
    assert submit("sge", *loads, "true").returncode == 0
    qconf("-rattr", "exechost", "complex_values", "NONE", "node1")  # As if a sensor counted.
    assert submit("sge", "true").returncode == 0


def test_a_jsv_that_undoes_the_check_runs_no_second_job(cell):
    verifier = machine.script(
        "while read -r word _; do case $word in START) echo STARTED;; QUIT) exit;;\n"
        'BEGIN) echo "PARAM w n"; echo "RESULT STATE CORRECT";; esac; done'
    )
    workload = Workload()
    done = submit("sge", "--wait", f"--directive=-jsv {verifier}", "--", *workload.command)
    assert done.returncode == 0, done
    machine.wait_for(lambda: not cell.has_jobs())
    assert len(workload.reports()) == 1


def test_a_count_only_gres_gives_the_model_that_its_type_names(cluster, driver):
    configure(slurm_gres="claim")
    cluster.start("claim:v100:2,claim:a100:2", "", GresTypes="claim")
    workload = Workload()
    assert submit("slurm", "--wait", "--model=a100", "--", *workload.command).returncode == 0
    assert driver.indices(workload.started().bus_ids) == [2]


def test_a_count_only_gres_gives_the_size_that_its_type_names(cluster):
    driver = Driver(uniform_node(2, **A100))
    driver.change(1, total_mib=81920)
    configure(slurm_gres="claim")
    cluster.start("claim:a100_40gb:1,claim:a100_80gb:1", "", GresTypes="claim")
    workload = Workload()
    assert submit("slurm", "--wait", "--min-memory=60G", "--", *workload.command).returncode == 0
    assert driver.indices(workload.started().bus_ids) == [1]
