"""The alert rules that are shipped, run by promtool on gpuclaim's real metrics."""

import json
import re

import pytest

from tests.lab.rig import machine
from tests.lab.rig.build import CACHE, CHECKOUT
from tests.lab.rig.machine import ALICE, CAROL, WORK, run, wait_for
from tests.lab.rig.runs import outsider

PROMTOOL, RULES = CACHE / "promtool/promtool", CHECKOUT / "contrib/prometheus-alerts.yml"


def assert_fire(minute, *expected, file_is_renewed=True):
    """Checks which alerts fire so long from now, if nothing changes but the ages."""
    series = {'node_textfile_mtime_seconds{file="/a/gpuclaim.prom"}': f"0+{60 * file_is_renewed}"}
    metrics = run("gpuclaim", "status", "--prometheus", check=False).stdout
    for name, labels, value in re.findall(r"(?m)^(\w+)(\{.*\})? (\S+)$", metrics):
        series[name + (labels or "{}")] = f"{float(value):f}+{60 * name.endswith('_seconds')}"
    given = [
        {"series": name.replace("{", '{instance="node1",', 1), "values": f"{values}x{minute}"}
        for name, values in series.items()
    ]
    check = {
        "expr": 'count by (alertname, index, user) (ALERTS{alertstate="firing"})',
        "eval_time": f"{minute}m",
        "exp_samples": [{"labels": f"{{{labels}}}", "value": 1} for labels in expected],
    }
    test = {"interval": "1m", "input_series": given, "promql_expr_test": [check]}
    (WORK / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    run(PROMTOOL, "test", "rules", WORK / "test.yml")


def test_a_sound_node_with_a_drained_gpu_raises_nothing(driver):
    run("gpuclaim", "drain", "0", "--reason", "fan")
    assert_fire(180)


def test_an_unhealthy_gpu(driver):
    driver.change(2, ecc_errors=2)
    assert_fire(10, 'alertname="GpuUnhealthy",index="2"')


@pytest.mark.root
def test_an_idle_job_and_an_intruder(cell, driver):
    cell.submit("-l", "gpu=1", hold=True, open=True).started()
    outsider(driver, 0, user=CAROL)
    wait_for(lambda: machine.status()[0]["idle_seconds"] is not None)
    intruder = f'alertname="GpuIntruder",index="0",user="{CAROL}"'
    assert_fire(60, intruder)
    assert_fire(130, intruder, f'alertname="GpuIdle",index="0",user="{ALICE}"')


def test_a_timer_that_has_stopped_and_a_driver_that_has_gone(driver):
    assert_fire(30, 'alertname="GpuclaimDown"', file_is_renewed=False)
    driver.unload()
    assert_fire(10, 'alertname="GpuclaimDown"')
