"""A job gets its user's variables, and nobody else can read them."""

import os
import re
import time

import pytest

from tests.lab.rig import machine
from tests.lab.rig.kinds import install
from tests.lab.rig.machine import ALICE, BOB, LAB, WORK, run, text_of, wait_for
from tests.lab.rig.runs import Workload
from tests.lab.rig.two_nodes import VARIABLES

pytestmark = pytest.mark.root
HOME = LAB / "home" / ALICE
SAVED = HOME / ".local/state/gpuclaim/environments"
SECRET = "marker-1234"
MINE = {
    "MY_TOKEN": SECRET,
    "AWKWARD": f"'{SECRET}' \"$(touch x)\" \\n\n#$ -l gpu=4\nNSLOTS=9 é\udcff\udcc3",
    "LONG": SECRET * 10_000,
    "EMPTY": "",
    "BASH_FUNC_my-tool%%": f"() {{  echo {SECRET}\n}}",
}
OPEN_UMASK = ["bash", "-c", 'umask 0; exec "$@"', "bash"]


@pytest.fixture(autouse=True)
def _empty_home():
    for path in HOME.iterdir():
        machine.remove(path)
    yield
    for path in HOME.iterdir():
        machine.remove(path)


def gpuclaim(*words, check=True, **variables):
    variables = {**VARIABLES, **MINE, **variables}
    return run(*OPEN_UMASK, "gpuclaim", *words, user=ALICE, env=variables, check=check)


def submit(*words, **variables):
    return gpuclaim("submit", "--scheduler=sge", *words, **variables).stdout.strip()


def leaks(*reports):
    """Where bob finds the secret, other than in what the job itself has written."""
    places = [LAB / "sge", LAB / "slurm", LAB / "home", WORK, "/tmp/gpuclaim", "/run/gpuclaim"]
    places += ["/dev/shm", "/var/log", "/var/lib/gpuclaim"]
    search = 'grep -rlsD skip -e "$(cat)" "$@" /tmp/[0-9]*.q /proc/[0-9]*/cmdline'
    found = run("sh", "-c", search, "sh", *places, input=SECRET, user=BOB, check=False).stdout
    shown = run("sh", "-c", "qstat -j '*'; scontrol -d show job", user=BOB, check=False).stdout
    own = tuple(str(each.folder) for each in reports)
    paths = [path for path in found.split() if not path.startswith(own)]
    return paths + [line for line in shown.splitlines() if SECRET in line]


def assert_private_and_whole(work, runs=1):
    work.started(runs)
    for report in work.reports():
        assert {name: report.environment.get(name) for name in MINE} == MINE
    assert leaks(work) == []


def make_old(days):
    for path in SAVED.iterdir():
        os.utime(path, (time.time() - days * 86_400,) * 2)


def test_under_every_scheduler(system):
    (HOME / ".sge_request").write_text("-V\n")
    work = Workload("hold")
    gpuclaim("submit", "--scheduler", system, "--array=2", "--max-parallel=2", *work.command)
    assert_private_and_whole(work, 2)


def test_in_an_array_sweep(cell):
    work = Workload("hold")
    gpuclaim("sweep", "--scheduler=sge", "-p", "n=1,2", "--out=runs", "--", *work.command)
    assert_private_and_whole(work, 2)


def test_in_a_rendered_script_that_goes_to_qsub(cell):
    work = Workload("hold")
    render = ["render", "--scheduler=sge", *work.command]
    first, second = (gpuclaim(*render, RATE="1").stdout for _ in range(2))
    assert first == second
    (WORK / "job.sh").write_text(first)
    run("qsub", "-v", "RATE", "job.sh", user=ALICE, env={"RATE": "2"})
    assert_private_and_whole(work)
    assert work.started().environment["RATE"] == "2"


@pytest.mark.parametrize("two_nodes", ["sge"], indirect=True)
@pytest.mark.parametrize("options", [["mpi"], ["each"], ["mpi", "--summary"]], ids=" ".join)
def test_on_every_node(two_nodes, options):
    (HOME / ".sge_request").write_text("-V\n")
    work, setup = Workload("hold"), '--setup=export LATER="$MY_TOKEN" GIVEN=later'
    given = "--directive=-v GIVEN=first"
    submit("--nodes=2", setup, given, "--launcher", *options, "--", *work.command)
    assert_private_and_whole(work, 2)
    assert two_nodes.seen(work) == [("node1", [0]), ("node2", [1])]
    for report in work.reports():
        seen = report.environment
        assert (seen["LATER"], seen["GIVEN"], seen["HOSTNAME"]) == (SECRET, "later", report.host)
        assert seen["GPUCLAIM_DEVICES"] == seen["CUDA_VISIBLE_DEVICES"]
        assert seen["GPUCLAIM_UUIDS"] == two_nodes.drivers[report.host].uuids(
            *two_nodes.opened(report)
        )
    work.let_go()
    wait_for(lambda: len(list(SAVED.iterdir())) == 1)


def test_the_job_has_what_qsub_would_have_given_it(cell):
    names = "CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER APPTAINERENV_CUDA_DEVICE_ORDER HOSTNAME NSLOTS"
    names += " QUEUE SGE_TASK_ID TERM TZ LD_LIBRARY_PATH APPTAINER_ENV_FILE SGE_MINE A B"
    variables = {**dict.fromkeys(names.split(), "mine"), "TMPDIR": str(WORK)}
    work = Workload()
    submit("--directive=-v A=given,B", *work.command, **variables)
    ours = work.started().environment
    job = cell.submit("-V", "-l", "gpu=1", "-v", "A=given,B", env=variables)
    theirs = job.finish().environment
    compared = [name for name in names.split() if name != "CUDA_VISIBLE_DEVICES"]
    assert {n: ours.get(n) for n in compared} == {n: theirs.get(n) for n in compared}
    assert ours["CUDA_VISIBLE_DEVICES"] == "0"
    assert ours["PATH"] == f"{ours['TMPDIR']}:{os.environ['PATH']}"
    assert ours["TMPDIR"] == f"/tmp/{ours['JOB_ID']}.1.all.q"


@pytest.mark.parametrize("own", [{}, {"TF_FORCE_GPU_ALLOW_GROWTH": "false"}], ids=["none", "own"])
@pytest.mark.slow
def test_a_share_sets_only_the_variables_that_the_user_has_not(bare, own):
    machine.configure(shared_gpus=[0])
    install()
    work = Workload()
    submit("--share", *work.command, GPUCLAIM_SHARE_MIB="1", **own)
    seen = work.started().environment
    assert seen["TF_FORCE_GPU_ALLOW_GROWTH"] == own.get("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    assert int(seen["GPUCLAIM_SHARE_MIB"]) > 1


def test_a_file_lasts_as_long_as_its_job_and_no_longer(cell):
    again = 'printenv MY_TOKEN >>seen; [ "$RESTARTED" != 0 ] || exit 99'
    held = submit("--directive=-h", "sh", "-c", again)
    (needed,) = SAVED.iterdir()
    run("qdel", submit("--directive=-h", "true"))
    gpuclaim("render", "--scheduler=sge", "true")
    make_old(days=2)
    submit("--wait", "true")
    assert not gpuclaim("submit", "--scheduler=sge", "--queue=no", "true", check=False).stdout
    assert len(list(SAVED.iterdir())) == 2
    make_old(days=91)
    submit("--wait", "true")
    assert list(SAVED.iterdir()) == [needed]
    run("qrls", held)
    wait_for(lambda: text_of(WORK / "seen") == f"{SECRET}\n" * 2)


@pytest.mark.parametrize("damage", ["rm", "truncate -s 0", "chown bob"])
@pytest.mark.variants
def test_a_job_that_cannot_read_its_file_does_not_run(cell, damage):
    job = submit("--directive=-h", "--log=log", "touch", "ran")
    run(*damage.split(), *SAVED.iterdir())
    run("qrls", job)
    wait_for(lambda: not cell.has_jobs())
    assert re.match(
        f"gpuclaim: node1 cannot read your environment from {SAVED}", text_of(WORK / "log")
    )
    assert not (WORK / "ran").exists()


def test_without_a_home_the_file_lies_beside_the_log(cell):
    work = Workload("hold")
    submit("--log=it is/log", *work.command, XDG_STATE_HOME="/nonexistent")
    assert_private_and_whole(work)
    assert len(list(WORK.glob("it is/.gpuclaim-environment*"))) == 1


def test_a_site_that_starts_no_login_shell_and_has_modules(cell):
    cell.set_queue(shell_start_mode="unix_behavior")
    (WORK / "init").write_text("module() { echo loaded; }\n")
    said = submit("--wait", "--setup=module", "printenv", "MY_TOKEN", BASH_ENV=str(WORK / "init"))
    assert said.split()[1:] == ["loaded", SECRET]


@pytest.mark.cgroups
def test_a_confined_job_gets_the_file_for_containers_and_no_session_bus(cell, confining):
    work = Workload()
    bus = "unix:path=/run/user/1/bus"
    submit("--wait", "--gpus", "2", *work.command, DBUS_SESSION_BUS_ADDRESS=bus)
    seen = work.started().environment
    assert seen["DBUS_SESSION_BUS_ADDRESS"] == ""
    assert seen["APPTAINER_ENV_FILE"].endswith("/gpuclaim-container.env")
