import pytest

from gpuclaim.base.errors import RequestError
from gpuclaim.hosts import names
from gpuclaim.schedulers.sge import resources


def test_lists_and_ranges_give_each_host_once():
    assert names.expand(["n[08-10,12], a", "n09,me@b"]) == "n08 n09 n10 n12 a me@b".split()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("n[1-999999999]", "from 1 to 1024"),
        ("n[1-", "not a host's name"),
        ("-o[1-2]", "not a host's name"),
        ("a,,b", "not a host's name"),
        ("@gpu", "needs a scheduler"),
    ],
)
def test_what_names_no_hosts_is_refused(text, complaint):
    with pytest.raises(RequestError, match=complaint):
        names.expand([text], "local")


@pytest.mark.parametrize(
    ("values", "ids"),
    [
        ("slots=8,gpu=2(gpu0 gpu1),ngpu=3(7 8 9)", "gpu0 gpu1"),
        ("gpu=4(0-2 5)", "0 1 2 5"),
        ("gpu=2(0:SCCScc 1:SccSCC)", "0 1"),
        ("gpu=2(a0[device=/dev/nvidia0,cuda_id=0] a1[cuda_id=1])", "a0 a1"),
        ("gpu=2", "0 1"),
        ("ngpu=2(0 1)", ""),
    ],
)
def test_the_ids_of_a_resource_map(values, ids):
    assert resources.ids_of_map(values, "gpu") == ids.split()
