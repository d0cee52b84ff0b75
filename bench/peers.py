"""Compares gridci with act and actionlint on the workloads and the corpus in `../shared`."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from harness import (
    SLOTS,
    build_shell_loop,
    create_repository,
    print_header,
    print_row,
    time_command,
    time_shell,
)

# Per workload: the target speedup over act, the same without `node`, and the baseline command.
TARGETS = {
    "one-step": (2, None, build_shell_loop(1, 1)),
    "steps-200": (2, None, build_shell_loop(200, 1)),
    "matrix-60": (4, None, build_shell_loop(300, SLOTS)),
    "matrix-256": (10, 2, build_shell_loop(256, SLOTS)),
    "chain-30": (10, 2, build_shell_loop(30, 1)),
    "log-flood": (5, None, "sed -n 's/^ *awk/awk/p' w.yml | bash -e > ../baseline"),
}


@contextmanager
def create_path_without_node() -> Iterator[str]:
    """Yields a directory of symlinks to every program on PATH except `node`.

    Removing a PATH entry would not work, because `node` may be in the same directory as `git`.
    """
    with tempfile.TemporaryDirectory() as link_directory:
        for directory in reversed(os.environ["PATH"].split(":")):
            for program in Path(directory).glob("*"):
                link = Path(link_directory, program.name)
                link.unlink(missing_ok=True)
                link.symlink_to(program.absolute())
        Path(link_directory, "node").unlink(missing_ok=True)
        yield link_directory


def time_act(file: Path, path: str, log: Path) -> float:
    """Returns act's wall time as reported by `act-run`, which blocks act's network access.

    The time excludes the wrapper's own setup.
    """
    with log.open("wb") as output:
        wrapper = [file.with_name("act-run"), file]
        env = {**os.environ, "PATH": path}
        result = subprocess.run(
            wrapper, env=env, stdout=output, stderr=subprocess.PIPE, text=True, check=True
        )
    return float(result.stderr.split("wall_s=")[1].split()[0])


def format_speedup(ratio: float, target: int | None) -> str:
    return f"{ratio:.1f} ({target}{'' if ratio >= target else ', missed'})" if target else ""


def compare_with_act(gridci: Path, shared_directory: Path, repeats: int) -> None:
    if not shutil.which("node"):
        raise SystemExit("`node` must be on PATH, because the targets assume it")
    print_header(
        "Workload", "gridci, s", "Baseline, s", "act, s", "Speedup (target)", "Without `node`"
    )
    with create_path_without_node() as path_without_node:
        for name, (target, target_without_node, baseline) in TARGETS.items():
            file = shared_directory / f"bench/{name}.yml"
            with create_repository(file.read_text()) as root:
                rounds, log = [], root.parent / "act-log"
                for _ in range(repeats):
                    time_shell("rm -rf ../data ../baseline ../act-log ../log; sync", root)
                    command = [gridci, "run", "w.yml", f"--slots={SLOTS}", "--data-dir=../data"]
                    times = [
                        time_command(command, root),
                        time_shell(baseline, root),
                        time_act(file, os.environ["PATH"], log),
                    ]
                    rounds.append(
                        [
                            *times,
                            time_act(file, path_without_node, log) if target_without_node else 0,
                        ]
                    )
            gridci_seconds, baseline_seconds, peer_seconds, peer_seconds_without_node = map(
                median, zip(*rounds, strict=True)
            )
            seconds = [f"{time:.3f}" for time in (gridci_seconds, baseline_seconds, peer_seconds)]
            print_row(
                name,
                *seconds,
                format_speedup(peer_seconds / gridci_seconds, target),
                format_speedup(peer_seconds_without_node / gridci_seconds, target_without_node),
            )


def compare_with_actionlint(gridci: Path, shared_directory: Path, repeats: int) -> None:
    files = sorted((shared_directory / "conformance/corpus").rglob("*.y*ml"))
    commands = [[gridci, "check", *files], ["actionlint", "-shellcheck=", "-pyflakes=", *files]]
    with create_repository("") as root:
        rounds = [
            [time_command(command, root, (0, 1)) for command in commands] for _ in range(repeats)
        ]
    gridci_seconds, peer_seconds = map(median, zip(*rounds, strict=True))
    print_header("Workflows", "`gridci check`, s", "actionlint, s", "Speedup (target)")
    print_row(
        len(files),
        f"{gridci_seconds:.3f}",
        f"{peer_seconds:.3f}",
        format_speedup(peer_seconds / gridci_seconds, 2),
    )
