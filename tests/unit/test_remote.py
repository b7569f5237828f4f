"""Hosts' answers, which come in on a thread each."""

import subprocess
import sys

AT_ONCE = """
import sys, threading
from gpuclaim.hosts import remote
from gpuclaim.status.schema import Status

def decode(host, cancel):
    together.wait()
    try:
        remote.decode('{"gpus": [{"index": 0, "claims": [{"pid": 1}]}]}', Status)
    except remote.GpuClaimError as error:
        return "is not this gpuclaim's" in str(error)

together = threading.Barrier(6)
sys.setswitchinterval(1e-5)
print(sum(remote.on_each("abcdef", decode)))
"""


def test_the_first_answers_may_come_at_the_same_moment():
    for _ in range(10):  # Only a new process has not used the schema yet.
        assert subprocess.check_output([sys.executable, "-c", AT_ONCE], text=True) == "6\n"
