import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuclaim.base.errors import RequestError
from gpuclaim.node import visible
from gpuclaim.node.gpus import Gpu, in_pci_order
from gpuclaim.node.names import is_named, parse_name, visibility
from tests.unit.nodes import gpu, node


def test_pci_order_is_numeric_and_starts_with_the_domain():
    addresses = ["10000:01:00.0", "A000:00:00.0", "0000:0a:1E.0", "00000000:0A:02.0", "0000:9:00.0"]
    ordered = in_pci_order([Gpu(0, bus_id=address) for address in addresses])
    assert [(g.number, g.bus_id) for g in ordered] == list(enumerate(reversed(addresses)))


def test_a_lost_gpu_keeps_its_place_so_that_the_others_keep_theirs():
    ordered = in_pci_order([gpu(0), Gpu(1, fault="lost"), gpu(2)])
    assert [g.uuid for g in ordered] == [gpu(0).uuid, "", gpu(2).uuid]


def test_indices_give_way_to_uuids_when_cuda_may_count_differently():
    healthy = node(12)
    chosen = [healthy[2], healthy[10]]
    assert visibility(chosen, healthy)["CUDA_VISIBLE_DEVICES"] == "2,10"
    doubtful = [Gpu(0, cuda_may_skip=True), *healthy[1:]]
    assert visibility(chosen, doubtful)["CUDA_VISIBLE_DEVICES"] == "GPU-02aa,GPU-0aaa"


@given(st.binary() | st.text("GPU-gpu0123456789abcdef:.", max_size=14).map(str.encode))
def test_any_bytes_are_a_stable_name_or_refused(raw):
    with contextlib.suppress(ValueError):
        name = parse_name(raw.decode(errors="surrogateescape"))
        assert parse_name(name) == name
        assert not is_named(Gpu(99999), [name])


@pytest.mark.parametrize(
    ("value", "numbers"),
    [
        ("2,0", [2, 0]),
        (" 1, 2", [1, 2]),
        ("1gpu2,2ampere", [1, 2]),
        ("0,2,-1,1", [0, 2]),
        ("1,4,2", [1]),
        ("GPU-03,GPU-01aa", [3, 1]),
        ("GPU-0", []),
        ("1,1", []),
        ("", []),
        ("NoDevFiles", []),
    ],
)
def test_visible_devices_as_cuda_reads_them(value, numbers):
    assert [g.number for g in visible.parse(value, node(4))] == numbers


@given(st.binary() | st.text("GPU-0123a, +", max_size=20).map(str.encode))
def test_any_bytes_give_distinct_gpus_of_the_node(raw):
    with contextlib.suppress(RequestError):
        seen = visible.parse(raw.decode(errors="surrogateescape"), node(4))
        assert len(set(seen) & set(node(4))) == len(seen)
