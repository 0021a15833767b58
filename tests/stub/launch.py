"""Runs Python on the stub driver: `python tests/stub/launch.py -m pytest -n0 tests/stub`.

It needs g++ and a CUDA 13 build of torch, whose wheels have the headers.
"""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE, PACKAGES = Path(__file__).parent, Path(sysconfig.get_path("purelib"))
_HEADERS = PACKAGES / "nvidia/cu13/include", PACKAGES / "triton/backends/nvidia/include"
_LIBRARIES = {
    "cu13/lib/libcudart.so.13": "(?:__)?cuda",
    "cu13/lib/libcublas.so.13": "cublas",
    "cu13/lib/libcublasLt.so.13": "cublas",
    "nccl/lib/libnccl.so.2": "nccl",
}
_PRODUCT = re.compile(r"cublas(?!Lt)\w*([Gg]emm|gemv|[Dd]ot)")


def is_possible():
    return all(path.exists() for path in _HEADERS)


def _output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _other_functions():
    """C for all that the real libraries export. A definition in driver.cpp takes its place."""
    header = _HEADERS[0] / "cuda.h"  # Its macros add a version to most names.
    names = set(re.findall(r"\bcu[A-Z]\w+", header.read_text() + _output("gcc", "-E", header)))
    for library, prefix in _LIBRARIES.items():
        symbols = _output("nm", "-D", "--defined-only", PACKAGES / "nvidia" / library)
        names.update(re.findall(rf" [TW] ({prefix}\w+)", symbols))
    lines = ["int stub_product(void* handle);"]
    for name in sorted(names):
        result = "stub_product(first)" if _PRODUCT.match(name) else "0"
        lines.append(f"__attribute__((weak)) long {name}(void* first) {{ return {result}; }}")
    return "\n".join(lines)


def environment(folder):
    """Build the driver in the folder, and return the variables under which a process uses it."""
    library, others = folder / "libcuda.so.1", folder / "others.c"
    others.write_text(_other_functions())
    _output("gcc", "-fPIC", "-c", others, "-o", folder / "others.o")
    _output(
        *("g++", "-std=c++17", "-Wall", "-Werror", "-fPIC", "-shared", "-o", library),
        *(f"-isystem{path}" for path in _HEADERS),
        *(HERE / "driver.cpp", folder / "others.o", f"-Wl,-soname,{library.name}", "-ldl"),
    )
    (folder / "libcuda.so").symlink_to(library)
    return {
        **dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"), str(folder)),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
        "LD_PRELOAD": str(library),
        # What is tuned on a stub must not reach the caches that a GPU uses.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "PYTORCH_KERNEL_CACHE_PATH": str(folder),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        variables = {**os.environ, **environment(Path(scratch))}
        sys.exit(subprocess.run([sys.executable, *sys.argv[1:]], env=variables).returncode)
