"""On an installed host every job meets the hooks, whatever its queue has, and meets them once."""

import pytest

from tests.lab.rig import machine
from tests.lab.rig.cell import SPOOL, added_queue, configuration, qconf, set_configuration, without
from tests.lab.rig.helpers import assert_no_claim_or_holder
from tests.lab.rig.machine import BIN, LAUNCHERS, LOG, WORK, configure, run, text_of, wait_for
from tests.lab.rig.releases import HISTORY
from tests.lab.rig.upgrades import Environment

pytestmark = pytest.mark.root
HOOKS = ("prolog", "epilog")


def assert_serves(cell, driver, *options):
    """A GPU job and a plain job get what they asked for. The GPU is claimed and released once."""
    LOG.write_text("")
    assert driver.indices(cell.submit(*options, "-l", "gpu=1").finish().bus_ids) == [0]
    assert cell.submit(*options).finish().bus_ids == []
    assert [text_of(LOG).count(event) for event in ("claimed gpus", "uuids=")] == [1, 2]
    assert "released" in text_of(LOG)
    assert_no_claim_or_holder()


def test_a_queue_that_is_made_after_the_install(cell, driver):
    with added_queue("later.q"):
        assert_serves(cell, driver, "-q", "later.q")
        assert "gpuclaim" not in qconf("-sq", "*")


def test_hooks_that_the_site_adds_later_keep_their_users_and_arguments(cell, driver):
    (trace := WORK / "trace").touch()
    trace.chmod(0o666)
    own = machine.script(f'echo "$(id -un) $*" >>{trace}')
    cell.set_queue(epilog=f"{own} after")
    cell.reconfigure(prolog=f"sgeadmin@{own} a,b")
    assert_serves(cell, driver)
    assert text_of(trace).splitlines() == ["sgeadmin a,b", "alice after"] * 2


@pytest.mark.parametrize("way", ["from a script", "directly", "in a chain"])
def test_hooks_that_are_also_wired_by_hand_run_once(cell, driver, way):
    for hook in HOOKS:
        command = {
            "from a script": machine.script(f"{LAUNCHERS}/gpuclaim-{hook}"),
            "directly": BIN / f"gpuclaim-{hook}",
            "in a chain": f"{LAUNCHERS}/gpuclaim-chain {hook} root /bin/true",
        }[way]
        cell.set_queue(**{hook: f"root@{command}"})
    assert_serves(cell, driver)


def test_an_argument_that_reads_like_a_prolog_fails_the_job(cell):
    assert len(cell.submit("-l", "gpu=1", extra=["one\n\ntwo"]).finish().bus_ids) == 1
    assert "take out the newlines" in cell.submit(extra=["one\nprolog=none"]).wait_until_refused()


@pytest.mark.parametrize(
    "options",
    [
        ["-N", "gpu", "-v", "DEVICE=gpu", "-l", "gpu=0"],
        ["-pe", "smp", "2"],
        ["-t", "7", "-l", "gpu_mem=1G"],
    ],
    ids=["a job", "a task", "an array"],
)
def test_a_job_without_gpus_starts_while_the_environment_is_missing(cell, options):
    cell.set_queue(complex_values="gpu=4")
    script = 'qrsh -inherit node1 "$@"' if "-pe" in options else '"$@"'
    with Environment().without(""):
        job = cell.submit(*options, script=script)
        assert job.finish().bus_ids == []
    assert job.output == ""
    assert "the job starts since it needs no GPU" in text_of(LOG)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"complex": "cards"}, ["-l", "cards=1"]),
        ({"complex_default": 1}, []),
        ({"confine": True}, []),
        ({}, ["-l", "gpu_share=1"]),
        ({}, ["-l", "gpu=0.5"]),
    ],
    ids=["another complex", "a default", "confined", "a share", "a fraction"],
)
@pytest.mark.no_sensor
@pytest.mark.variants
def test_a_job_that_may_need_the_prolog_never_starts_without_it(cell, settings, options):
    cell.define_consumables(gpu="JOB", cards="JOB", gpu_share="JOB")
    cell.use_hooks(machine.hooks_with_interpreter("exit 1"))
    configure(**settings)
    assert "the prolog failed" in cell.submit(*options).wait_until_refused()
    run("gpuclaim", "install", "node")  # Now the shell knows the settings.
    assert "the prolog failed" in cell.submit(*options).wait_until_refused()
    if "complex" in settings:
        assert cell.submit().finish().bus_ids == []


@pytest.mark.no_sensor
@pytest.mark.slow
def test_python_and_the_shell_count_the_same_attempts(cell, driver):
    configure(wait=0, max_rounds=1000)
    environment = Environment()
    driver.unload()
    job = cell.submit("-l", "gpu=1")
    job.wait_for(lambda: "(attempt 2 of 1000)" in job.output)
    with environment.without(""):
        job.wait_for(lambda: "is missing from" in job.output)
    lines = job.output.splitlines()
    assert all(f"(attempt {n} of 1000)" in line for n, line in enumerate(lines, start=1))


@pytest.mark.parametrize("host", ["node2", "node1"], ids=["no admin host", "admin host"])
@pytest.mark.variants
def test_a_host_that_loses_its_shepherd_cmd_offers_no_gpu(cell, host):
    def offers(count):
        wait_for(lambda: f":gpu={count}." in run("qhost", "-h", host, "-F", "gpu").stdout)

    there = cell.add_node2().enter if host == "node2" else []
    set_configuration(host, without(installed := configuration(host), "shepherd_cmd"))
    offers(0)
    said = run(*there, "gpuclaim", "doctor", "--scheduler", "sge", check=False)
    assert said.returncode == 1
    assert "has lost gpuclaim's shepherd_cmd" in said.stdout
    set_configuration(host, installed)
    offers(4)


def test_no_job_starts_without_hooks_on_a_spool_where_root_cannot_write(cell):
    squashed = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"]
    said = run(*squashed, "gpuclaim", "install", "sge", "--force", "--hosts=node1", check=False)
    assert f"root cannot write in the spool {SPOOL}/execd/node1" in said.stderr
    cell.stop_execd()
    cell.start_execd(prefix=squashed)
    job = cell.submit()
    wait_for(lambda: any("R" in state for state in job.states()))
    assert job.reports() == []


@pytest.mark.no_sensor
def test_a_job_that_is_requeued_for_another_host_is_in_no_report(cell):
    node2 = cell.add_node2()
    cell.define_consumables(gpu="YES")
    configure(wait=0)
    node2.driver.unload()
    job = cell.submit("-pe", "mpi", "2", "-masterq", "all.q@node1", "-l", "gpu=1")
    wait_for(lambda: "requeued: on node2" in text_of(LOG))
    assert job.reports() == []
    assert "took back" in text_of(LOG)
    assert "has gone" not in text_of(LOG)
    assert not machine.text_of(HISTORY)
