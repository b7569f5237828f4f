"""The documents here are written by hand, in the shapes that each flavour's qstat prints."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.schedulers.sge import qstat_xml
from gpuclaim.schedulers.sge.request import Granted, counted, shares, whole_number


def fields(name="gpu", amount="2.000000", consumable="2"):
    return (
        f"<CE_name>{name}</CE_name><CE_valtype>1</CE_valtype><CE_stringval>x</CE_stringval>"
        f"<CE_doubleval>{amount}</CE_doubleval><CE_consumable>{consumable}</CE_consumable>"
    )


def wrapped(tag, *contents):
    return "".join(f"<{tag}>{content}</{tag}>" for content in contents)


def job(body, variable=""):
    return (
        f"<?xml version='1.0'?><detailed_job_info><djob_info><element>"
        f"<JB_owner>alice</JB_owner>{body}"
        f"<JB_env_list><VA_value>{variable}</VA_value></JB_env_list></element></djob_info>"
        "<messages><job ids>1</job ids></messages></detailed_job_info>"
    )


def request_set(scope, *entries):
    resources = wrapped("JRS_hard_resource_list", wrapped("qstat_l_requests", *entries))
    return wrapped("ulong_sublist", f"<JRS_scope>{scope}</JRS_scope>{resources}")


ENTRIES = (fields("ngpu", "3"), fields(), fields("h_rt", "60", "0"))
FLAVOURS = {
    "Son of Grid Engine, Open Grid Scheduler": wrapped(
        "JB_hard_resource_list", wrapped("qstat_l_requests", *ENTRIES)
    ),
    "after qalter": wrapped("JB_hard_resource_list", wrapped("element", *ENTRIES)),
    "Univa": wrapped("JB_hard_resource_list", "".join(ENTRIES)),
    "Open Cluster Scheduler": wrapped("JB_request_set_list", request_set(0, *ENTRIES)),
}


def gpus(document, slots=(1,), parallel=None):
    """What is counted on the master host, and on all the others together."""
    requests = qstat_xml.decode(document).requests_for("gpu")
    hosts = shares([Granted(f"node{number}", count, "q") for number, count in enumerate(slots)])
    here, *elsewhere = (counted(requests, share, parallel) for share in hosts.values())
    return here, sum(elsewhere)


@pytest.mark.parametrize("body", FLAVOURS.values(), ids=FLAVOURS)
@given(variable=st.text().map(lambda raw: raw.replace("<", "%lt;")))
def test_every_flavour_with_any_text_in_a_variable(body, variable):
    assert qstat_xml.decode(job(body, variable)).owner == "alice"
    assert gpus(job(body, variable)) == (2, 0)


def test_soft_requests_count_nothing():
    assert gpus(job(wrapped("JB_soft_resource_list", fields()))) == (0, 0)


@pytest.mark.parametrize(
    ("scope", "consumable", "expected"),
    [
        (0, "1", (6, 10)),
        (0, "true", (6, 10)),
        (0, "2", (2, 0)),
        (0, "3", (2, 4)),
        (1, "1", (2, 0)),
        (2, "1", (4, 10)),
    ],
)
def test_what_three_local_and_five_remote_slots_are_counted(scope, consumable, expected):
    body = wrapped("JB_request_set_list", request_set(scope, fields(consumable=consumable)))
    assert gpus(job(body), [3, 4, 1]) == expected


@pytest.mark.parametrize(
    ("first_task", "ignored", "on_master"),
    [("TRUE", "FALSE", 4), ("FALSE", "FALSE", 6), ("TRUE", "TRUE", 0), ("FALSE", "TRUE", 0)],
)
def test_the_parallel_environment_decides_what_other_tasks_cost_on_the_master(
    first_task, ignored, on_master
):
    shown = f"control_slaves TRUE\njob_is_first_task  {first_task}\nign_sreq_on_mhost {ignored}\n"
    body = wrapped("JB_request_set_list", request_set(2, fields(consumable="1")))
    assert gpus(job(body), [3, 4], qstat_xml.decode_parallel_environment(shown)) == (on_master, 8)


def test_a_hosts_slots_in_several_queues_add_up():
    found = shares([Granted("a", 1, "p"), Granted("b", 2, "p"), Granted("a", 3, "q")])
    assert found == {"a": (4, True), "b": (2, False)}


def test_thirds_come_to_a_whole_gpu_but_a_speck_is_not_zero():
    assert whole_number(0.333333 * 3, 3, "gpu") == 1
    for amount in (0.999, 0.000001):
        with pytest.raises(RequestError, match="ask for whole GPUs"):
            whole_number(amount, 3, "gpu")


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [(fields(consumable="0"), "not consumable"), (fields(amount="inf"), "not a number of GPUs")],
)
def test_requests_that_cannot_be_served(entry, complaint):
    with pytest.raises(RequestError, match=complaint):
        gpus(job(wrapped("JB_hard_resource_list", entry)))


@pytest.mark.parametrize("answer", ["", "<unknown_jobs></unknown_jobs>", "error: no such cell"])
def test_a_failure_is_never_read_as_no_request(answer):
    with pytest.raises(SchedulerError):
        qstat_xml.decode(answer)


def test_a_list_that_is_cut_short_or_doubled_is_not_guessed_at():
    whole = job(FLAVOURS["Univa"])
    for document in (whole[: whole.index("<CE_name>gpu")], whole * 2):
        with pytest.raises(SchedulerError):
            gpus(document)


@given(st.sampled_from(list(FLAVOURS.values())), st.integers(0, 900), st.integers(0, 40), st.text())
def test_any_damage_gives_an_amount_or_a_clear_error(body, start, length, junk):
    whole = job(body)
    with contextlib.suppress(RequestError, SchedulerError):
        document = whole[:start] + junk + whole[start + length :]
        assert 0 <= gpus(document)[0] < 1e7
