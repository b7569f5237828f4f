"""How a test gets `python` and `torchrun` with PyTorch, Lightning and the lab's gpuclaim."""

import os
import sys

from tests.lab.rig.build import CACHE
from tests.lab.rig.machine import BIN

_PACKAGES = BIN.parent / "lib/python{}.{}/site-packages".format(*sys.version_info)
VARIABLES = {"PATH": f"{CACHE}/torch/bin:{os.environ['PATH']}", "PYTHONPATH": str(_PACKAGES)}
SETUP = ["--setup", f"export PATH={CACHE}/torch/bin:$PATH PYTHONPATH={_PACKAGES}"]
# Seconds after which a run counts as hung. Beside other labs, PyTorch's import alone takes minutes.
HUNG = 600
