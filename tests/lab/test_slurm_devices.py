"""Whatever Slurm's list of devices is like, the claim is on what the job's CUDA opens."""

import os
from pathlib import Path

import pytest

from tests.lab.rig import device_files, layouts, machine
from tests.lab.rig.cluster import DYNAMIC, FOLDER, IN_PCI_ORDER, version
from tests.lab.rig.driver import GPU_IS_LOST, Driver, SimulatedGpu, uniform_node
from tests.lab.rig.helpers import assert_no_claim_or_holder
from tests.lab.rig.machine import ALICE, LOG, STATE, configure, run, text_of, wait_for

pytestmark = pytest.mark.root
# In PCI order the minors are 2, 3, 0, 1. Left to itself, CUDA counts GPUs 2 and 3 first.
BY_MINOR = "Name=gpu File=/dev/nvidia[0-3]"
SHUFFLED = "Name=gpu File=/dev/nvidia[1,3,0,2]"
CONFINED = pytest.param(True, marks=pytest.mark.cgroups)


def opens(cluster, driver, *options):
    """Starts a job, and returns the GPUs that it opens once its claim and holder are on those."""
    job = cluster.submit("--no-requeue", *options, hold=True)
    opened = driver.indices(job.started().bus_ids)
    claimed = {gpu["uuid"] for gpu in machine.status() if gpu["job"] == job.id}
    assert claimed == {driver.uuids(place) for place in opened}
    wait_for(lambda: all(map(driver.pids, opened)))
    return opened


def needs_nvml_plugin():
    if not layouts.has_nvml_plugin():
        pytest.skip("this Slurm was built without NVML; `make test-wide` has one that was not")


@pytest.mark.parametrize("confined", [False, CONFINED])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.variants
def test_a_random_layout(cluster, seed, confined):
    layouts.check(cluster, seed, confined)


@pytest.mark.parametrize("confined", [False, CONFINED])
def test_types_that_slurm_lists_in_another_order_than_its_file(cluster, driver, confined):
    gres_conf = "Name=gpu Type=old File=/dev/nvidia[2,3,0]\nName=gpu Type=new File=/dev/nvidia1"
    cluster.start("gpu:new:1,gpu:old:3", gres_conf, confined=confined)
    assert opens(cluster, driver, "--gres=gpu:new:1") == [3]


@pytest.mark.parametrize("confined", [False, CONFINED])
def test_a_gpu_that_slurm_does_not_offer_shifts_no_job(cluster, driver, confined):
    cluster.start("gpu:3", "Name=gpu File=/dev/nvidia[3,0,1]", confined=confined)
    assert [opens(cluster, driver, f"--gres=gpu:{count}") for count in (1, 2)] == [[1], [2, 3]]


def test_subsets_for_steps_and_tasks_are_translated_one_by_one(cluster, driver):
    cluster.start(gres_conf=SHUFFLED)
    steps = '"$@"; srun --gres=gpu:1 "$@"; srun --gres=none "$@"; srun --gpu-bind=map_gpu:2,1 "$@"'
    job = cluster.submit("-n2", "--gres=gpu:3", script=steps)
    job.finish()
    seen = [driver.indices(report.bus_ids) for report in job.reports()]
    assert seen[:5] == [[3, 1, 2], [3], [3], [], []]
    assert sorted(seen[5:]) == [[1], [2]]
    assert job.reports()[0].environment["CUDA_VISIBLE_DEVICES"] == "3,1,2"


def test_a_lost_gpu_costs_only_the_jobs_that_are_granted_it(cluster, driver):
    configure(wait=0)
    cluster.start()
    assert opens(cluster, driver, "--gres=gpu:1") == [0]
    driver.change(0, error=GPU_IS_LOST)
    assert opens(cluster, driver, "--gres=gpu:2") == [1, 2]


def test_a_job_whose_prolog_has_failed_is_translated_like_its_neighbours(cluster, driver):
    broken = machine.WORK / "broken"
    hooks = machine.hooks_with_interpreter(f'[ ! -e {broken} ] && exec {machine.BIN}/python "$@"')
    cluster.start(gres_conf=BY_MINOR, Prolog=hooks / "gpuclaim-prolog")
    assert opens(cluster, driver, "--gres=gpu:2") == [2, 3]
    broken.touch()
    assert driver.indices(cluster.submit("--gres=gpu:2").finish().bus_ids) == [0, 1]


@pytest.mark.parametrize(
    ("confined", "expected"),
    [(False, [2, 3]), pytest.param(True, [3, 1], marks=pytest.mark.cgroups)],
)
def test_without_the_task_prolog_the_claim_follows_cuda(cluster, driver, confined, expected):
    cluster.start(gres_conf=SHUFFLED, confined=confined, TaskProlog=None)
    assert opens(cluster, driver, "--gres=gpu:2") == expected


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ('for each in {folder}/*; do "$each"; done', [0]),
        ("run-parts {folder}", [2]),
        ("# exec {bin}/gpuclaim-task-prolog", [2]),
    ],
)
@pytest.mark.variants
def test_claim_and_job_agree_however_a_site_runs_the_task_prolog(cluster, driver, script, expected):
    (folder := machine.WORK / "task-prolog.d").mkdir()
    (folder / "10-gpus").symlink_to(machine.BIN / "gpuclaim-task-prolog")
    cluster.start(TaskProlog=machine.script(script.format(folder=folder, bin=machine.BIN)))
    assert opens(cluster, driver, "--gres=gpu:1") == expected


def test_a_running_job_keeps_its_gpus_when_the_list_is_reordered_under_it(cluster, driver):
    configure(wait=0)
    cluster.start(gres_conf=BY_MINOR)
    assert opens(cluster, driver, "--gres=gpu:2") == [2, 3]
    (FOLDER / "gres.conf").write_text(IN_PCI_ORDER)
    cluster.stop_daemon("node1")
    cluster.start_slurmd()
    refusal = cluster.submit("--no-requeue", "--gres=gpu:2").wait_until_refused()
    assert "GPU 2: claimed by job 1" in refusal


def test_a_refusal_that_cannot_stop_the_job_says_so_in_the_log(cluster, driver):
    configure(wait=0)
    driver.change(2, ecc_errors=1)
    cluster.start(TaskProlog=None).may_drain = True
    assert driver.indices(cluster.submit("--no-requeue", "--gres=gpu:1").finish().bus_ids) == [2]
    assert "with no TaskProlog of gpuclaim's, it may start all the same" in text_of(LOG)


def test_slurmd_is_asked_again_only_after_a_change_or_a_restart(cluster, driver):
    def first_gpu():
        """Returns the GPU that a job gets, and when slurmd's answer was stored."""
        (gpu,) = driver.indices(cluster.submit("--gres=gpu:1").finish().bus_ids)
        return gpu, (STATE / "slurm-devices").stat().st_mtime_ns

    cluster.start(gres_conf=BY_MINOR, SlurmdDebug="verbose")
    first = first_gpu()
    assert first[0] == 2
    assert first_gpu() == first

    (FOLDER / "gres.conf").write_text(SHUFFLED)
    cluster.reconfigure()
    second = first_gpu()
    assert second[0] == 3

    cluster.stop_daemon("node1")
    cluster.start_slurmd()
    assert first_gpu() > second


def test_a_job_starts_without_a_claim_if_slurmd_gives_no_list(cluster, driver):
    cluster.start()
    broken = machine.script("echo out of order >&2; exit 1")
    slurmd = Path("/usr/sbin/slurmd").resolve()
    with machine.mounted("--bind", broken, slurmd):
        job = cluster.submit("--no-requeue", "--gres=gpu:1")
        assert driver.indices(job.finish().bus_ids) == [0]
    assert "starts without a claim: `slurmd -G` failed: out of order" in text_of(LOG)


def test_a_dynamic_node(cluster, driver):
    options = ["-Z", "--conf", "CPUs=2 Gres=gpu:4"]
    cluster.start(gres_conf=SHUFFLED, slurmd_options=options, **DYNAMIC)
    assert opens(cluster, driver, "--gres=gpu:1") == [3]


@pytest.mark.parametrize("confined", [False, CONFINED])
def test_autodetect_with_a_gpu_in_mig_mode(cluster, driver, confined):
    needs_nvml_plugin()
    driver.split(0, "1g.5gb", "1g.5gb")
    with device_files.kernel_module(driver):
        cluster.start("gpu:1g.5gb:2,gpu:v100:1,gpu:a100:2", "AutoDetect=nvml", confined=confined)
        assert opens(cluster, driver, "--gres=gpu:v100:1") == [1]
        assert sorted(opens(cluster, driver, "--gres=gpu:a100:1") for _ in range(2)) == [[2], [3]]
        assert_instances_are_adopted(cluster, driver, "--gres=gpu:1g.5gb:1")


def assert_instances_are_adopted(cluster, driver, request):
    """Two jobs get GPU 0's two instances, and each is claimed and held for its own job."""
    jobs = [cluster.submit(request, hold=True) for _ in range(2)]
    opened = {job.id: driver.labels(job.started().uuids) for job in jobs}
    instances = machine.status()[0]["instances"]
    assert opened == {each["job"]: [each["name"]] for each in instances}
    for instance in driver.instances[0]:
        assert len(machine.wait_for(lambda instance=instance: driver.pids(instance))) == 1
    for job in jobs:
        report = job.finish()
        assert report.environment["GPUCLAIM_UUIDS"] == f"MIG-{report.uuids[0]}"
        assert job.output == ""


@pytest.mark.parametrize("confined", [False, CONFINED])
def test_autodetect_without_nvml(cluster, driver, confined):
    if version() < (24, 11):
        pytest.skip("AutoDetect=nvidia came with Slurm 24.11; `make test-wide` has it")
    with device_files.kernel_module(driver):
        cluster.start("gpu:v100:2,gpu:a100:2", "AutoDetect=nvidia", confined=confined)
        assert sorted(opens(cluster, driver, "--gres=gpu:v100:2")) == [0, 1]
        assert sorted(opens(cluster, driver, "--gres=gpu:a100:2")) == [2, 3]


def test_a_list_that_autodetect_has_cut_short_is_not_used(cluster, driver):
    needs_nvml_plugin()
    configure(wait=0, slurm_on_unhealthy="refuse")
    with device_files.kernel_module(driver):
        cluster.start(gres_conf="AutoDetect=nvml")
        driver.change(0, error=GPU_IS_LOST)
        refusal = cluster.submit("--no-requeue", "--gres=gpu:1").wait_until_refused()
        assert "of the 4 GPUs that Slurm offers" in refusal
        driver.change(0, error=0)
        assert sorted(opens(cluster, driver, "--gres=gpu:4")) == [0, 1, 2, 3]


@pytest.mark.cgroups
def test_a_prolog_that_runs_inside_the_job_keeps_its_holder_outside(cluster, driver):
    if version() < (24, 5):
        pytest.skip("RunInJob came with Slurm 24.05; `make test-wide` has it")
    cluster.start(gres_conf=SHUFFLED, confined=True, PrologFlags="Contain,RunInJob")
    assert [opens(cluster, driver, f"--gres=gpu:{count}") for count in (1, 2)] == [[3], [1, 2]]
    slurmd = text_of(Path(f"/proc/{cluster.pid('node1')}/cgroup"))
    assert {text_of(Path(f"/proc/{pid}/cgroup")) for pid in machine.holders()} == {slurmd}


@pytest.mark.cgroups
def test_a_prolog_inside_the_job_sees_the_whole_node_although_slurmd_is_silent(cluster, driver):
    if version() < (24, 5):
        pytest.skip("RunInJob came with Slurm 24.05; `make test-wide` has it")
    cluster.start(gres_conf=SHUFFLED, confined=True, PrologFlags="Contain,RunInJob")
    silent = machine.script("echo Socket timed out >&2; exit 1")
    with machine.mounted("--bind", silent, Path("/usr/bin/scontrol").resolve()):
        assert opens(cluster, driver, "--gres=gpu:2") == [1, 3]


@pytest.mark.cgroups
def test_a_claim_ends_although_an_epilog_inside_the_job_is_cut_short(cluster, driver):
    if version() < (24, 5):
        pytest.skip("RunInJob came with Slurm 24.05; `make test-wide` has it")
    cluster.start(confined=True, PrologFlags="Contain,RunInJob", Epilog="/bin/true")
    job = cluster.submit("--gres=gpu:1")
    job.finish()
    job.wait_for(lambda: f"job={job.id} user={ALICE} released" in text_of(machine.LOG))
    assert machine.claim_files() == []


@pytest.mark.cgroups
def test_a_process_is_known_by_its_cgroup_alone(cluster, driver):
    # With no variable and no parent left, only its cgroup tells whose it is.
    stray = f'(env -i CUDA_VISIBLE_DEVICES={driver.uuids(3)} setsid "$@" &); sleep 600'
    cluster.start("gpu:3", "Name=gpu File=/dev/nvidia[2,3,0]", confined=True)
    job = cluster.submit("--gres=gpu:1", script=stray, hold=True, open=True)
    pid = job.started().pid
    assert [(each["pid"], each["job"]) for each in machine.status()[3]["intruders"]] == [
        (pid, job.id)
    ]


def test_a_node_of_another_vendor_runs_its_jobs_silently(cluster, driver):
    driver.uninstall()
    files = ",".join(device_files.render_node(number) for number in range(4))
    cluster.start(gres_conf=f"Name=gpu File={files} Flags=amd_gpu_env")
    show = 'echo "$ROCR_VISIBLE_DEVICES ${CUDA_VISIBLE_DEVICES-unset}"'
    done = run("srun", "--gres=gpu:2", "sh", "-c", show, user=ALICE)
    assert (done.stdout, done.stderr) == ("0,1 unset\n", "")
    assert_no_claim_or_holder()


def by_hand(driver):
    """The lines of gres.conf for the instances of GPU 0."""
    gpu = driver.gpus[0]
    files = (",".join(device_files.capabilities(gpu, each)) for each in driver.instances[0])
    return [f"Name=gpu Type=part MultipleFiles=/dev/nvidia{gpu.minor},{each}" for each in files]


@pytest.mark.root
@pytest.mark.parametrize("confined", [False, CONFINED])
@pytest.mark.variants
def test_instances_and_other_devices_beside_whole_gpus(cluster, confined):
    driver = Driver(uniform_node(3))
    driver.split(0, "3g.20gb", None, "1g.5gb")
    lines = [
        *by_hand(driver),
        f"Name=gpu Type=other File={device_files.render_node(0)}",
        "Name=gpu Type=whole File=/dev/nvidia[0-1]",
    ]
    with device_files.kernel_module(driver):
        cluster.start("gpu:part:2,gpu:other:1,gpu:whole:2", "\n".join(lines), confined=confined)
        job = cluster.submit("--gres=gpu:other:1", hold=True)
        job.started()
        assert machine.claim_files() == []
        job.finish()
        assert_instances_are_adopted(cluster, driver, "--gres=gpu:part:1")
        report = cluster.submit("--gres=gpu:whole:1,gpu:part:1,gpu:other:1").finish()
    assert driver.labels(report.uuids) == ["0.0", "2"]
    assert [each[4:] for each in report.environment["GPUCLAIM_UUIDS"].split(",")] == report.uuids


@pytest.mark.root
def test_an_instance_that_has_gone_is_refused_and_found_by_the_doctor(cluster, driver):
    configure(wait=0)
    driver.split(0, "1g.5gb")
    with device_files.kernel_module(driver):
        cluster.start("gpu:part:1", "\n".join(by_hand(driver)))
        driver.split(0, None, "3g.20gb")
        refusal = cluster.submit("--no-requeue", "--gres=gpu:1").wait_until_refused()
        said = run("gpuclaim", "doctor", "--scheduler", "slurm", check=False).stdout
    assert "which the driver does not show" in refusal
    assert "fault   gres.conf: Slurm offers a MIG instance, /dev/nvidia-caps/" in said


def test_a_file_may_be_a_link(cluster, driver):
    os.symlink("/dev/nvidia1", link := machine.WORK / "card0")
    cluster.start("gpu:1", f"Name=gpu File={link}")
    assert opens(cluster, driver, "--gres=gpu:1") == [3]


def test_a_job_from_before_the_install_keeps_its_gpu_to_itself(cluster):
    driver = Driver([SimulatedGpu(f"0000:1{n}:00.0", minor=m) for n, m in enumerate([2, 3, 0, 1])])
    cluster.start(
        gres_conf=BY_MINOR, Prolog=None, Epilog=None, TaskProlog=None, SlurmdDebug="debug"
    )
    before = cluster.submit("--gres=gpu:1", hold=True, open=True)
    before.started()
    with (FOLDER / "slurm.conf").open("a") as conf:
        conf.write(run("gpuclaim", "install", "slurm").stdout.replace("PrologFlags", "#"))
    cluster.reconfigure()
    taken = driver.indices(before.started().bus_ids)
    assert sorted([*taken, *opens(cluster, driver, "--gres=gpu:3")]) == [0, 1, 2, 3]
