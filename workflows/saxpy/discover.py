"""Finds this machine's Pythons, compilers and GPU toolkits, and writes them as two matrices."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

MAX_PYTHON_VERSIONS = 3
MIN_PYTHON_VERSION = (3, 8)
# The compiler and the GPU vendor of each backend.
TOOLKITS = {"cuda": ("nvcc", "nvidia"), "rocm": ("hipcc", "amd")}


def capture_stdout(*command: str) -> str | None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout


def find_pythons() -> dict[str, str]:
    """Returns the executables of the newest working Python versions, keyed by version.

    Each candidate is run once, because a version manager's shims often fail.
    """
    probe = "import sys, zipfile, unittest; print(*sys.version_info[:2], sys.executable)"
    executables: dict[tuple[int, int], str] = {}
    for directory in (entry for entry in os.get_exec_path() if os.access(entry, os.X_OK)):
        for program in sorted(Path(directory).glob("python3*")):
            if re.fullmatch(r"python3(\.\d+)?", program.name):
                output = capture_stdout(str(program), "-c", probe)
                if output:
                    major, minor, executable = output.strip().split(" ", 2)
                    executables.setdefault((int(major), int(minor)), executable)
    newest_versions = sorted(version for version in executables if version >= MIN_PYTHON_VERSION)[
        -MAX_PYTHON_VERSIONS:
    ]
    return {f"{major}.{minor}": executables[major, minor] for major, minor in newest_versions}


def can_compile(compiler: str, *arguments: str) -> bool:
    with tempfile.TemporaryDirectory() as temp_directory:
        return capture_stdout(compiler, *arguments, "-o", f"{temp_directory}/probe") is not None


def main() -> None:
    compilers = [name for name in ("gcc", "clang") if can_compile(name, "-shared", "kernel_cpu.c")]
    compilers = compilers or ["cc"]
    versions = [
        {"python-version": version, "python": path} for version, path in find_pythons().items()
    ]
    builds = [
        {**python, "compiler": cc, "backend": "cpu"} for python in versions for cc in compilers
    ]
    tests = [{**build, "gpu-request": "gpus=0"} for build in builds]
    gpu_vendors = os.environ.get("RUNNER_GPU_VENDORS", "").split(",")
    for backend, (compiler, vendor) in TOOLKITS.items():
        if not shutil.which(compiler):
            print(f"{backend}: not built, because {compiler} is not on PATH")
            continue
        builds.append({**versions[-1], "compiler": compilers[0], "backend": backend})
        if vendor in gpu_vendors:
            tests.append({**builds[-1], "gpu-request": f"gpu-vendor={vendor}"})
        else:
            print(f"::notice::{backend} is built but not tested: the runner has no {vendor} GPU")
    for cell in builds:
        print(*cell.values())
    with Path(os.environ["GITHUB_OUTPUT"]).open("a") as outputs:
        print(f"builds={json.dumps(builds)}", f"tests={json.dumps(tests)}", sep="\n", file=outputs)


if __name__ == "__main__":
    main()
