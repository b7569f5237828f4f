"""install, uninstall and doctor, on the real schedulers."""

import json
import os
import re
import shutil
import signal

import pytest

from tests.lab.rig import machine
from tests.lab.rig.cell import COMMON, SPOOL, configuration, qconf
from tests.lab.rig.driver import EXCLUSIVE_PROCESS, uniform_node
from tests.lab.rig.helpers import without_package
from tests.lab.rig.hosts import start_ssh
from tests.lab.rig.machine import ALICE, BIN, LAUNCHERS, WORK, configure, run, text_of, wait_for
from tests.lab.rig.runs import outsider

pytestmark = pytest.mark.root
ON_NODE2 = 'qrsh -inherit node2 "$@"'
INSTALL, UNINSTALL = (
    ["gpuclaim", verb, "sge", "--queue", "all.q"] for verb in ("install", "uninstall")
)


def everything():
    """The cell's configuration, and the files that an install may add."""
    shown = [
        run("qconf", *o.split(), check=False).stdout
        for o in ("-sc", "-sq all.q", "-sconfl", "-sconf", "-ss")
    ]
    capacities = [line for line in qconf("-se", "node1").splitlines() if "complex_values" in line]
    return (
        "".join(shown).replace("\\\n", "").split(),
        capacities,
        machine.installed_files(),
        list(COMMON.glob("gpuclaim*")),
    )


def wait_for_sensor(host):
    wait_for(lambda: "gpu=" in qconf("-se", host).partition("load_values")[2])


def doctor(scheduler, *options):
    done = run(
        "gpuclaim", "doctor", "--scheduler", scheduler, "--json", *options, user=ALICE, check=False
    )
    result = json.loads(done.stdout or pytest.fail(done.stderr))
    assert done.returncode == (0 if result["ok"] else 1)
    assert all(finding["remedy"] for finding in result["findings"] if finding["level"] != "ok")
    return result["findings"]


def faults(scheduler, *options):
    return {f["check"]: f for f in doctor(scheduler, *options) if f["level"] == "fault"}


def without_notes(output):
    return re.sub(r"(?m)^Note: .*\n", "", output)


def test_from_a_bare_cell_to_a_working_one_and_back(bare, driver):
    before = everything()
    assert set(faults("sge")) == {"complex", "capacity", "hooks", "admin user"}
    planned = run(*INSTALL, "--dry-run").stdout.splitlines()
    assert everything() == before
    made = [line for line in run(*INSTALL).stdout.splitlines() if " -> " in line]
    assert made == [line for line in planned if " -> " in line]
    assert "node1: capacity of gpu: (unset) -> 4" in planned
    installed = everything()
    assert without_notes(run(*INSTALL).stdout) == "Nothing to change.\n"
    assert everything() == installed

    findings = doctor("sge", "--submit")
    unknown = [finding["message"] for finding in findings if finding["level"] != "ok"]
    assert unknown == ([] if machine.ROOT else ["the trial job ran unconfined"])
    assert findings[-1]["message"].endswith("saw GPU 0, and no other")
    bare.uninstall()
    assert everything() == before
    assert not machine.STATE.exists()


def test_the_sensor_keeps_jobs_from_gpus_that_are_not_really_free(cell, driver):
    def offered(count):
        wait_for(lambda: f":gpu={count}." in run("qhost", "-F", "gpu").stdout)

    pid = outsider(driver, 0)
    offered(3)
    run("gpuclaim", "drain", "1", "--reason", "fan")
    offered(2)
    job = cell.submit("-l", "gpu=3")
    driver.unload()
    offered(0)
    assert (job.states(), job.output) == (["qw"], "")
    machine.kill(pid)
    driver.load()
    assert driver.indices(job.finish().bus_ids) == [0, 2, 3]


def test_existing_hooks_keep_their_arguments_and_users(bare, driver):
    trace = WORK / "trace"
    trace.touch()
    trace.chmod(0o666)
    own = machine.script(f'echo "$(id -un) $* $MINE $PWD" >>{trace}; exit "${{STATUS:-0}}"')
    bare.reconfigure(prolog=f"{own} global $job_id")
    bare.set_queue(epilog=f"NONE,[node1=bob@{own} one two]")
    before = everything()
    run(*INSTALL)
    assert without_notes(run(*INSTALL).stdout) == "Nothing to change.\n"

    job = bare.submit("-l", "gpu=2", "-v", "MINE=x")
    assert driver.indices(job.finish().bus_ids) == [0, 1]
    assert text_of(trace).splitlines() == [
        f"alice global {job.id} x {job.folder}",
        f"bob one two x {job.folder}",
    ]
    bare.submit("-l", "gpu=1", "-v", "STATUS=100").wait_until_refused()
    assert faults("sge") == {}
    run("qdel", "-u", "*")
    bare.uninstall()
    assert everything() == before


@pytest.mark.slow
def test_installing_on_one_host_first(bare):
    start_ssh()
    node2 = bare.add_node2().reset(uniform_node(2))
    run("qconf", "-ds", "node2")
    before = everything()
    run(*INSTALL, "--hosts", "node2")
    assert "gpu=2" in qconf("-se", "node2")
    assert "gpuclaim" not in configuration("node1")
    report = bare.submit("-l", "gpu=2").finish()
    assert node2.driver.indices(report.bus_ids) == [0, 1]

    run(*INSTALL)
    assert "gpu=4" in qconf("-se", "node1")
    for host in ("node1", "node2"):
        wait_for_sensor(host)
    bare.uninstall()
    assert everything() == before


def test_the_install_stops_where_hooks_would_do_harm(bare):
    configure()
    machine.CONFIG.chmod(0o666)
    before = everything()
    refusal = run(*INSTALL, check=False).stderr
    assert f"an ordinary user can change {machine.CONFIG}" in refusal
    assert everything() == before
    run(*INSTALL, "--force")
    assert set(faults("sge")) == {"permissions"}


@pytest.mark.parametrize("scope", ["global", "host"])
@pytest.mark.variants
def test_the_sites_own_shepherd_cmd_goes_on_running(bare, scope):
    own = machine.script(
        f"echo >>{WORK}/ran; exec /usr/lib/gridengine/sge_shepherd -bg", "/bin/bash"
    )
    if scope == "global":
        bare.reconfigure(shepherd_cmd=own)
    else:
        bare.configure_host("node1", shepherd_cmd=own)
    before = everything(), configuration("node1")
    run(*INSTALL)
    assert without_notes(run(*INSTALL).stdout) == "Nothing to change.\n"
    job = bare.submit("-pe", "smp", "2", "-l", "gpu=1", script='qrsh -inherit node1 "$@"')
    assert len(job.finish().bus_ids) == 1
    assert text_of(WORK / "ran") == "\n\n"
    bare.uninstall()
    assert (everything(), configuration("node1")) == before


def test_a_nodes_files_stay_while_the_cell_uses_them(cell):
    before = machine.installed_files(), text_of(machine.PAM)
    assert (
        "use `gpuclaim uninstall sge`" in run("gpuclaim", "uninstall", "node", check=False).stderr
    )
    assert (machine.installed_files(), text_of(machine.PAM)) == before
    assert len(cell.submit("-l", "gpu=1").finish().bus_ids) == 1


@pytest.mark.slow
def test_jobs_go_on_starting_through_an_install_and_an_uninstall(bare):
    array = bare.submit("-t", "1-1000", "-tc", "1")
    array.started()
    run(*INSTALL)
    bare.uninstall()
    array.started(len(array.reports()) + 2)


@pytest.mark.slow
def test_a_new_complex_may_be_counted_per_slot(bare):
    start_ssh()
    bare.add_node2()
    assert "admin host" not in run(*INSTALL, "--consumable", "slot").stdout
    job = bare.submit("-pe", "mpi", "2", "-masterq", "all.q@node1", "-l", "gpu=2", script=ON_NODE2)
    assert len(job.finish().bus_ids) == 2
    assert "not counted per job" in run(*INSTALL, "--consumable", "job", check=False).stderr


@pytest.mark.slow
def test_a_load_report_that_arrives_during_the_uninstall(bare):
    run(*INSTALL)
    wait_for_sensor("node1")
    # The report shows only once the removal of the complex has been tried.
    late = f"""
        [ "$2" != -Mc ] || : >{WORK}/tried
        [ "$2" = -se ] && [ ! -e {WORK}/tried ] || exec "$@"
        "$@" | sed '/^complex_values/!s/gpu=/hidden=/'
    """
    bare.uninstall(env=machine.wrapped("qconf", late))
    assert "\ngpu " not in qconf("-sc")


def test_the_doctor_finds_mistakes_on_grid_engine(cell, driver):
    cell.define_consumables(capacity=6, default=1, gpu="YES")
    cell.set_queue(epilog=BIN / "gpuclaim-epilog")
    configure(holder="torch")
    driver.change(1, ecc_errors=1)
    driver.change(2, compute_mode=EXCLUSIVE_PROCESS)
    with without_package("torch"):
        found = faults("sge")
    assert set(found) == {"gpus", "holder", "complex", "capacity", "hooks"}
    assert found["complex"]["remedy"] == 'set complex_default = 1 and complex_default_per = "slot"'
    assert (
        "GPUs 2 are in exclusive mode"
        in run("gpuclaim", "doctor", "--scheduler", "sge", check=False).stdout
    )


def test_the_doctor_finds_a_node_that_is_not_a_submit_host(cell):
    node2 = cell.add_node2()
    run("qconf", "-ds", "node2")
    assert (
        "Remedy: qconf -as node2"
        in run(*node2.enter, "gpuclaim", "doctor", "--scheduler", "sge", check=False).stdout
    )


def test_a_trial_job_shows_missing_hooks(cell):
    cell.switch_off("prolog")
    assert "did not get exactly one GPU" in faults("sge", "--submit")["job"]["message"]


@pytest.mark.parametrize(("variables", "user"), [({}, "nobody"), ({"SUDO_USER": "bob"}, "bob")])
def test_roots_trial_job_is_an_ordinary_users(cell, variables, user):
    """A stock cell takes no job of root's."""
    spy = machine.wrapped("qsub", f'echo "$(id -un) $SECRET" >>{WORK}/qsub.$(id -un); exec "$@"')
    variables = {**variables, **spy, "SECRET": "root's"}
    said = run("gpuclaim", "doctor", "--scheduler", "sge", "--submit", env=variables).stdout
    assert "saw GPU 0, and no other" in said
    assert f"user={user} claimed" in text_of(machine.LOG)
    assert set(text_of(WORK / f"qsub.{user}").split()) == {user}


@pytest.mark.root
def test_the_users_template_cannot_become_root_again(cell):
    folder = machine.LAB / "home/bob/.config/gpuclaim/templates"
    folder.mkdir(parents=True)
    note_ids = f"lipsum.__globals__.os.system('grep ^Uid /proc/$PPID/status >{WORK}/ids')"
    (folder / "sge.sh.j2").write_text(f"{{{{ {note_ids} }}}}")
    try:
        run(
            "gpuclaim",
            "doctor",
            "--scheduler=sge",
            "--submit",
            env={"SUDO_USER": "bob"},
            check=False,
        )
    finally:
        shutil.rmtree(folder.parents[1])
    assert set(text_of(WORK / "ids").split()[1:]) == {run("id", "-u", "bob").stdout.strip()}


def test_the_doctor_has_the_holder_make_a_context(driver):
    def holder():
        return next(each for each in doctor("local") if each["check"] == "holder")

    assert holder()["message"] == "pycuda"
    with without_package("pycuda"):
        assert holder()["message"] == "driver, since pycuda cannot be imported"
    configure(slurm_on_busy="refuse")
    assert holder()["message"] == "pycuda; it made no context, since no GPU can be spared"
    configure()
    driver.change(3, context_mib=99_999)
    assert holder()["level"] == "fault"
    assert "pycuda cannot make a context on GPU 3" in holder()["message"]
    outsider(driver, 0, 1, 2)
    driver.change(3, compute_mode=EXCLUSIVE_PROCESS)
    assert holder()["message"] == "pycuda; it made no context, since no GPU can be spared"


def test_the_doctor_on_a_workstation(driver):
    assert faults("local", "--submit") == {}
    driver.unload()
    configure(wiat=1)
    found = faults("local")
    assert set(found) == {"config", "driver"}
    assert found["driver"]["remedy"] == "try `modprobe nvidia`"


@pytest.mark.slow
def test_what_an_admin_adds_between_installs_outlasts_the_uninstall(bare):
    run(*INSTALL)
    own = machine.script("exec /usr/lib/gridengine/sge_shepherd -bg", "/bin/bash")
    bare.configure_host("node1", shepherd_cmd=own)
    run(*INSTALL)
    bare.uninstall()
    assert configuration("node1").split() == ["shepherd_cmd", str(own)]


def test_a_chain_that_cannot_change_user_spares_the_queue(cell):
    chain = f"root@{BIN}/gpuclaim-chain"
    cell.set_queue(
        **{hook: f"{chain} {hook} nobody-knows /bin/true" for hook in ("prolog", "epilog")}
    )
    assert "nobody-knows" in cell.submit("-l", "gpu=1").wait_until_refused()


@pytest.mark.slow
def test_the_uninstall_names_a_load_value_that_stays_and_its_advice_works(bare):
    run(*INSTALL)
    wait_for_sensor("node1")
    # qmaster keeps the last report of an execd that is stopped.
    os.kill(execd := int(text_of(SPOOL / "execd/node1/execd.pid")), signal.SIGSTOP)
    uninstall = machine.start(*UNINSTALL)
    try:
        said = next(line for line in uninstall.stdout if line.startswith("Waiting"))
    finally:
        os.kill(execd, signal.SIGCONT)
    assert "a load value for it from node1" in said
    bare.follow_advice(said)
    assert machine.finish(uninstall).returncode == 0
    assert "\ngpu " not in qconf("-sc")


def test_an_uninstall_under_a_running_job_leaves_its_epilog(bare):
    run(*INSTALL)
    job = bare.submit("-l", "gpu=1", hold=True)
    job.started()
    assert f"node1: {LAUNCHERS} stays, since running jobs" in bare.uninstall()
    job.finish()
    assert "released" in text_of(machine.LOG)


@pytest.mark.slow
def test_an_uninstall_that_qmaster_refuses_says_how_to_finish(bare):
    run(*INSTALL)
    refusal = machine.wrapped("qconf", '[ "$2" != -Mc ] || { echo denied >&2; exit 1; }; exec "$@"')
    with pytest.raises(AssertionError, match=r"denied\..*run this command again to finish"):
        bare.uninstall(env=refusal)
    bare.uninstall()
    assert "\ngpu " not in qconf("-sc")
