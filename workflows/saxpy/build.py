"""Builds a wheel of the extension for the current Python interpreter, without a build backend."""

from __future__ import annotations

import argparse
import base64
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

CUDA_ARCHITECTURE = os.environ.get("SAXPY_CUDA_ARCH", "sm_75")  # newer GPUs compile its PTX
ROCM_ARCHITECTURE = os.environ.get("SAXPY_ROCM_ARCH", "gfx90a")


def run_command(*command: str) -> None:
    print(shlex.join(command), flush=True)
    subprocess.run(command, check=True)


def build_library(backend: str, cc: str, cxx: str | None) -> Path:
    Path("build").mkdir(exist_ok=True)
    library = f"build/saxpy{EXTENSION_SUFFIXES[0]}"
    module, kernel = "build/module.o", "build/kernel.o"
    compile_c = [cc, "-O2", "-Wall", "-Wextra", "-fPIC", "-c"]
    run_command(*compile_c, "-isystem", sysconfig.get_path("include"), "module.c", "-o", module)
    if backend == "cpu":
        run_command(*compile_c, "kernel_cpu.c", "-o", kernel)
        linker = [cc]
    elif backend == "cuda":
        linker = ["nvcc", f"-arch={CUDA_ARCHITECTURE}", *(["-ccbin", cxx] if cxx else [])]
        run_command(*linker, "-O2", "-Xcompiler", "-fPIC", "-c", "kernel_gpu.cu", "-o", kernel)
    else:
        linker = ["hipcc", f"--offload-arch={ROCM_ARCHITECTURE}"]
        run_command(*linker, "-O2", "-fPIC", "-c", "kernel_gpu.cu", "-o", kernel)
    run_command(*linker, "-shared", module, kernel, "-o", library)
    return Path(library)


def write_wheel(library: Path, backend: str) -> Path:
    version = f"0.1+{backend}"
    python_tag = f"cp{sys.version_info.major}{sys.version_info.minor}"
    tag = f"{python_tag}-{python_tag}{sys.abiflags}-linux_{platform.machine()}"
    info = f"saxpy-{version}.dist-info"
    files = {
        library.name: library.read_bytes(),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: saxpy\nVersion: {version}\n".encode(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
    }
    record = [f"{name},sha256={compute_digest(data)},{len(data)}" for name, data in files.items()]
    files[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,\n"]).encode()
    shutil.rmtree("dist", ignore_errors=True)
    wheel = Path(f"dist/saxpy-{version}-{tag}.whl")
    wheel.parent.mkdir()
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return wheel


def compute_digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cpu", "cuda", "rocm"], default="cpu")
    parser.add_argument("--cc", default="cc")
    parser.add_argument("--cxx", help="nvcc's host compiler")
    args = parser.parse_args()
    print(write_wheel(build_library(args.backend, args.cc, args.cxx), args.backend))


if __name__ == "__main__":
    main()
