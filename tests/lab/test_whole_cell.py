"""Installing a whole cell, moving on from an install of its queues, and losing the journal."""

import json
import re

import pytest

from tests.lab.rig import machine
from tests.lab.rig.cell import (
    COMMON,
    HOSTS,
    INSTALL,
    added_queue,
    capacities,
    configuration,
    edited,
    load,
    qconf,
)
from tests.lab.rig.helpers import assert_no_claim_or_holder
from tests.lab.rig.hosts import start_ssh
from tests.lab.rig.kinds import SHARES, varied_node
from tests.lab.rig.machine import LOG, WORK, run, text_of
from tests.lab.rig.releases import NEW

pytestmark = pytest.mark.root
JOURNAL = COMMON / "gpuclaim-install.json"


def all_queues():
    return {name: edited(qconf("-sq", name)).split() for name in qconf("-sql").split()}


def hooks_and_queues():
    configurations = [configuration(host) for host in HOSTS]
    return all_queues(), configurations, machine.installed_files()


def test_with_no_options_each_gpu_host_is_installed_and_no_queue_is_edited(bare):
    start_ssh()
    bare.add_node2()
    with added_queue("other.q"):
        queues = all_queues()
        assert "jobs in all.q, other.q could open every GPU" in run(*INSTALL, "--dry-run").stdout
        run(*INSTALL)
        assert all_queues() == queues
        for host in HOSTS:
            report = bare.submit("-q", f"other.q@{host}", "-l", "gpu=1").finish()
            assert (report.host, len(report.bus_ids)) == (host, 1)
        assert "could open" not in run(*INSTALL, "--dry-run").stdout


def test_a_host_that_is_down_does_not_hold_up_the_cell(bare):
    no_ssh = machine.wrapped("ssh", "echo 'No route to host' >&2; exit 255")
    assert "node2 is down, and left out" in run(*INSTALL, env=no_ssh).stdout
    assert len(bare.submit("-l", "gpu=1").finish().bus_ids) == 1
    assert "cannot ask node2" in run(*INSTALL, "--hosts=node2", env=no_ssh, check=False).stderr
    bare.add_node2()
    assert "cannot ask node2" in run(*INSTALL, env=no_ssh, check=False).stderr


def test_each_table_of_the_cell_is_read_once_for_all_hosts(bare):
    start_ssh()
    bare.add_node2()
    spy = machine.wrapped("qconf", f'echo "$2" >>{WORK}/asked; exec "$@"')
    assert "node2: capacity of gpu" in run(*INSTALL, "--dry-run", env=spy).stdout
    asked = text_of(WORK / "asked").split()
    assert len(asked) == len(set(asked))


def test_a_host_with_another_release_is_to_be_upgraded(bare, old):
    start_ssh()
    bare.add_node2()
    # The last argument is the remote command, which names the folder in which to find gpuclaim.
    swap = f'exec "$1" -T "$6" "$(printf %s "$7" | sed s,{NEW.bin},{old.bin},)"'
    said = run(*INSTALL, env=machine.wrapped("ssh", swap), check=False).stderr
    assert "it has another release of gpuclaim; upgrade it" in said
    assert not JOURNAL.exists()


@pytest.mark.parametrize(
    "old", ["0.2.0", pytest.param("0.1.0", marks=pytest.mark.slow)], indirect=True
)
def test_an_upgrade_takes_the_queues_hooks_out_under_running_jobs(bare, driver, old):
    own = machine.script(f"echo >>{WORK}/ran")
    bare.set_queue(epilog=f"root@{own}")
    with added_queue("left-out.q"):
        queues = all_queues()
        old.run("install", "sge", "--queue", "all.q", "--force")
        running = bare.submit("-q", "all.q", "-l", "gpu=1", hold=True)
        running.started()
        stream = bare.submit("-q", "all.q", "-l", "gpu=1", "-t", "1-1000", "-tc", "1")
        stream.started()

        planned = run(*INSTALL, "--dry-run", "--hosts=node1").stdout
        assert "jobs in left-out.q could open every GPU" in planned
        run(*INSTALL, "--hosts=node1")
        stream.started(len(stream.reports()) + 2)
        run("qhold", stream.id)
        machine.wait_for(lambda: stream.states() == ["hqw"])
        assert all_queues() == queues
        assert bare.submit("-q", "left-out.q").finish().bus_ids == []
        running.finish()
        run("qdel", stream.id)

    jobs = len(stream.reports()) + 1
    assert {tuple(driver.indices(report.bus_ids)) for report in stream.reports()} == {(1,)}
    assert stream.output == running.output == ""
    assert [text_of(LOG).count(event) for event in ("claimed gpus", "released")] == [jobs, jobs]
    assert text_of(WORK / "ran") == "\n" * (jobs + 1)
    assert json.loads(text_of(JOURNAL))["version"] == 3
    assert_no_claim_or_holder()


@pytest.mark.parametrize("damage", ['{"version": 3, "settings": [{', None, "[]", ""])
@pytest.mark.variants
def test_the_uninstall_removes_what_is_plainly_ours_without_its_journal(bare, damage):
    varied_node()
    own = machine.script("exec /usr/lib/gridengine/sge_shepherd -bg", "/bin/bash")
    sensor = machine.script('while read -r _; do printf "begin\\nend\\n"; done')
    bare.configure_host("node1", shepherd_cmd=own, load_sensor=sensor)
    machine.configure(**SHARES)
    before = hooks_and_queues()
    run(*INSTALL, "--hosts=node1", "--queue-per-model")
    JOURNAL.unlink() if damage is None else JOURNAL.write_text(damage)
    if damage is not None:
        assert "is damaged" in run(*INSTALL, "--hosts=node1", check=False).stderr

    said = bare.uninstall()
    assert hooks_and_queues() == before
    assert re.findall(r"(?m)^gpu\S*", qconf("-sc")) == ["gpu"]
    assert re.findall(r"gpu\w*", capacities("node1")) == ["gpu"]
    assert "Not restored: the capacity of gpu on node1" in said
    assert "Not restored: the complex gpu" in said
    assert text_of(COMMON / f"{JOURNAL.name}.damaged") == (damage or "")


def test_without_a_journal_a_silent_host_is_left_for_the_next_run(bare):
    start_ssh()
    bare.add_node2()
    own = machine.script("exec /usr/lib/gridengine/sge_shepherd -bg", "/bin/bash")
    bare.configure_host("node2", shepherd_cmd=own)
    before = hooks_and_queues()
    run(*INSTALL)
    JOURNAL.unlink()
    installed = configuration("node2")
    no_ssh = machine.wrapped("ssh", "echo 'No route to host' >&2; exit 255")
    with pytest.raises(AssertionError, match="cannot ask node2"):
        bare.uninstall(env=no_ssh)
    assert configuration("node2") == installed
    assert len(bare.submit("-q", "*@node2", "-l", "gpu=1,gpu_mem=1G").finish().bus_ids) == 1
    bare.uninstall()
    assert hooks_and_queues() == before


def test_a_line_that_is_added_by_hand_costs_the_site_no_complex_of_its_own(bare):
    varied_node()
    machine.configure(**SHARES)
    load("-Mc", qconf("-sc") + "gpu_share gpu_share INT <= YES JOB 0 0\n")
    run(*INSTALL, "--hosts=node1")
    bare.set_queue(prolog=f"NONE,[node1=root@{machine.LAUNCHERS}/gpuclaim-prolog]")
    bare.uninstall()
    assert re.findall(r"(?m)^gpu\S*", qconf("-sc")) == ["gpu_share"]


def test_a_shepherd_cmd_that_was_set_by_hand_goes_before_its_file(bare):
    run("gpuclaim", "install", "node")
    bare.configure_host("node1", shepherd_cmd=f"{machine.LAUNCHERS}/gpuclaim-shepherd")
    said = bare.uninstall()
    assert said.index("Giving the execds") < said.index("present -> (unset)")
    assert bare.submit().finish().host == "node1"


def test_a_shepherd_cmd_of_the_sites_may_lead_back_to_ours(cell):
    wrapper = machine.script(f'exec {machine.LAUNCHERS}/gpuclaim-shepherd "$@"', "/bin/bash")
    (machine.LAUNCHERS / "gpuclaim-next-shepherd.node1").write_text(f"{wrapper}\n")
    assert len(cell.submit("-l", "gpu=2").finish().bus_ids) == 2


@pytest.mark.slow
def test_an_old_installs_hooks_go_without_its_journal_too(bare, old):
    bare.set_queue(prolog="bob@/bin/true all", epilog="NONE,[node1=/bin/true one]")
    before = hooks_and_queues()
    old.run("install", "sge", "--queue", "all.q")
    JOURNAL.unlink()
    bare.uninstall()
    assert hooks_and_queues() == before


@pytest.mark.bare
def test_the_files_stay_while_a_queue_names_them(cell):
    run(*INSTALL, "--hosts=node1")
    cell.use_hooks(machine.LAUNCHERS)
    with pytest.raises(
        AssertionError, match=r"still run gpuclaim's hooks, by the prolog or epilog"
    ):
        cell.uninstall()
    assert cell.submit().finish().bus_ids == []
    cell.set_queue(prolog="NONE", epilog="NONE")
    cell.uninstall()
    assert machine.installed_files() == []
