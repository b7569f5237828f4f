"""Runs the real CuPy on the simulated driver, with its own generated kernels compiled for the CPU.

CuPy's built-in CUDA runtime cannot start on the simulated driver, so the thin functions through
which CuPy calls CUDA are replaced. All that lies above them is CuPy's own: arrays, dtypes, strides,
streams, the memory pool and the kernels' source. The lab's copy of `cupy/__init__.py` calls
`before_import` in its first line and `after_import` in its last.

Work is done as it is issued, so a missing event or wait cannot show here. The strict stand-in in
tests/unit/pool finds those. There are no atomics, warp operations or CUB, and times mean nothing.

LAB_PEER_ACCESS=0            no device can reach another's memory
LAB_PEER_ACCESS=lossy        copies between peers vanish, as they can behind an IOMMU
LAB_REAL_LIBRARIES=a,b       CuPy itself looks for these, of nvrtc and cublas
"""

import os


def _is_real(library):
    return library in os.environ.get("LAB_REAL_LIBRARIES", "").split(",")


def before_import():
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB's kernels are built into the wheel, for GPUs.
    from . import cublas, kernels, runtime

    runtime.install()
    kernels.install_launcher()
    if not _is_real("nvrtc"):
        kernels.install_compiler_version()
    if not _is_real("cublas"):
        cublas.install()


def after_import():
    from . import kernels

    if not _is_real("nvrtc"):
        kernels.install_compiler()
