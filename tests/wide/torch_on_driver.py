"""Makes PyTorch's real CUDA build run on the simulated driver.

NVIDIA's runtime cannot start on that driver, so cudart.c takes its place. The other libraries
that PyTorch links are stubs, which spares some gigabytes of downloads. Contexts, allocation and
copies work. Kernels are skipped.
"""

import re
from pathlib import Path

from tests.lab.rig.build import PIP, run

TORCH = "torch==2.14.1"
# Of the CUDA version that this PyTorch was compiled with.
HEADERS = ["nvidia-cuda-runtime==13.0.*", "nvidia-cuda-crt==13.0.*"]
RUNTIME = Path(__file__).with_name("cudart.c")
# Each library, with a pattern for the functions that PyTorch imports from it.
LIBRARIES = {
    "libcudart.so.13": r"_*cuda[A-Z]",
    "libcublas.so.13": r"cublas(?!Lt)",
    "libcublasLt.so.13": r"cublasLt",
    "libcudnn.so.9": r"cudnn",
    "libcufft.so.12": r"cufft",
    "libcufile.so.0": r"cuFile",
    "libcupti.so.13": r"cupti",
    "libcurand.so.10": r"curand",
    "libcusparse.so.12": r"cusparse(?!Lt)",
    "libcusparseLt.so.0": r"cusparseLt",
    "libnccl.so.2": r"nccl",
    "libnvrtc.so.13": r"nvrtc",
    "libnvshmem_host.so.3": r"nvshmem",
}
_STUB = (
    '__attribute__((weak)) int {0}() {{ fputs("not simulated: {0}\\n", stderr); return 801; }}\n'
)


def install(folder):
    """Makes FOLDER/packages, which a test lays over the lab's environment."""
    packages, headers = folder / "packages", folder / "headers"
    run(*PIP, "install", "--no-deps", "--target", packages, TORCH, "typing-extensions")
    run(*PIP, "install", "--no-deps", "--target", headers, *HEADERS)
    (libraries := packages / "nvidia/cu13/lib").mkdir(parents=True)  # PyTorch looks here.
    undefined = run("nm", "-Du", "--format=just-symbols", *packages.glob("torch/lib/*.so"))
    for soname, pattern in LIBRARIES.items():
        names = sorted(set(re.findall(rf"(?m)^({pattern}\w*)(?:@.*)?$", undefined)))
        (folder / "stubs.c").write_text("#include <stdio.h>\n" + "".join(map(_STUB.format, names)))
        version = "NVSHMEM" if "nvshmem" in soname else soname
        (folder / "versions").write_text(f"{version} {{ global: *; }};")
        options = ["-shared", "-fPIC", f"-Wl,-soname,{soname},--version-script={folder}/versions"]
        if soname.startswith("libcudart"):
            options += [RUNTIME, f"-I{headers}/nvidia/cu13/include"]
        run("gcc", *options, "-o", libraries / soname, folder / "stubs.c")
