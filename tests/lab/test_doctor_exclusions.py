"""The doctor names an entry of `exclude` that matches no GPU."""

import json

import pytest

from tests.lab.rig.driver import uniform_node
from tests.lab.rig.hosts import second_host, start_ssh
from tests.lab.rig.machine import configure, run


def doctor(*options):
    return json.loads(run("gpuclaim", "doctor", "--scheduler=local", "--json", *options).stdout)


def unmatched(host):
    found = (each for each in host["findings"] if each["check"] == "exclude")
    return [each["message"].split()[0] for each in found if each["level"] == "warning"]


def test_on_one_host(driver):
    mistyped = driver.gpus[0].uuid[:11] + "ff"
    configure(exclude=[mistyped, driver.gpus[1].uuid[:11], driver.gpus[2].bus_id, "3-4", "0.1"])
    assert unmatched(doctor()) == [mistyped, "4", "0.1"]


@pytest.mark.root
def test_an_entry_may_be_meant_for_another_of_the_hosts(driver):
    start_ssh()
    second_host().reset(uniform_node(6))
    configure(exclude=[5, 6])
    assert list(map(unmatched, doctor("--hosts=node1,node2")["hosts"])) == [["6"], ["6"]]
    assert list(map(unmatched, doctor("--hosts=node1")["hosts"])) == [["5", "6"]]
