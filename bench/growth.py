"""Compares `gridci run` with a plain shell baseline, at a typical size and at ten times that."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from harness import (
    NOOP_STEP,
    SLOTS,
    Jobs,
    build_shell_loop,
    create_repository,
    print_header,
    print_row,
    render_workflow,
    time_command,
    time_shell,
)

LOG_COMMAND = "awk 'BEGIN {{ for (i = 0; i < {}; i++) printf \"[%09d] %0108d\\n\", i, 0 }}'"


@dataclass
class Workload:
    jobs: Jobs
    baseline: str
    """A shell command that does the same work without an orchestrator."""
    setup: str = ":"
    arguments: list[str] = field(default_factory=list)


def build_steps_workload(count: int) -> Workload:
    return Workload({"job": {"steps": [NOOP_STEP] * count}}, build_shell_loop(count, 1))


def build_matrix_workload(count: int) -> Workload:
    strategy = {"matrix": {"cell": list(range(count))}}
    return Workload(
        {"job": {"strategy": strategy, "steps": [NOOP_STEP]}}, build_shell_loop(count, SLOTS)
    )


def build_chain_workload(count: int) -> Workload:
    needs = {f"j{n}": [f"j{n - 1}"] if n else [] for n in range(count)}
    return Workload(
        {job: {"needs": needs[job], "steps": [NOOP_STEP]} for job in needs},
        build_shell_loop(count, 1),
    )


def build_log_workload(megabytes: int) -> Workload:
    command = LOG_COMMAND.format(megabytes * 1_000_000 // 121)
    return Workload({"job": {"steps": [{"run": command}]}}, f"{command} > ../baseline")


def build_secrets_workload(count: int) -> Workload:
    command = LOG_COMMAND.format(100_000)
    step = {"run": command, "env": {"ALL": "${{ toJSON(secrets) }}"}}
    secret_flags = [f"--secret=S{n}={os.urandom(16).hex()}" for n in range(count)]
    return Workload({"job": {"steps": [step]}}, f"{command} > ../baseline", arguments=secret_flags)


def build_artifact_workload(setup: str, baseline: str) -> Workload:
    """Copies an artifact three times: upload, download, and extraction when `gridci run` ends."""
    upload = {"uses": "actions/upload-artifact@v4", "with": {"path": "${{ vars.DATA }}"}}
    download = {"uses": "actions/download-artifact@v4"}
    jobs: Jobs = {
        "up": {"steps": [upload]},
        "down": {"needs": "up", "steps": [download]},
    }
    return Workload(
        jobs, f"for copy in 1 2 3; do {baseline}; done", f"mkdir ../files; cd ../files; {setup}"
    )


def build_artifact_files_workload(count: int) -> Workload:
    return build_artifact_workload(
        f"seq {count} | split -l 1 -a 6", "cp -r ../files ../baseline-$copy"
    )


def build_checkout_workload(count: int) -> Workload:
    setup = f"seq {count} | split -l 1 -a 6; git add -A; git commit -qm files; git gc -q"
    baseline = "git clone -q --depth=1 file://$PWD ../baseline"
    return Workload({"job": {"steps": [{"uses": "actions/checkout@v4"}]}}, baseline, setup)


def build_untracked_workload(count: int) -> Workload:
    baseline = "git init -q --bare ../baseline; git --git-dir=../baseline --work-tree=. add -A"
    return Workload({"job": {"steps": [NOOP_STEP]}}, baseline, f"seq {count} | split -l 1 -a 6")


def build_history_workload(count: int) -> Workload:
    commit = r"commit refs/heads/long\ncommitter a <a@b> &000 +0000\ndata 0\n"
    commit += r"M 644 inline file\ndata <<E\n&\nE"
    setup = f"seq {count} | sed 's|.*|{commit}|' | git fast-import --quiet"
    step = {"uses": "actions/checkout@v4", "with": {"fetch-depth": 0}}
    return Workload({"job": {"steps": [step]}}, "git clone -q file://$PWD ../baseline", setup)


WORKLOADS = {
    "steps": (build_steps_workload, [200, 2000]),
    "cells": (build_matrix_workload, [256, 2560]),
    "chain": (build_chain_workload, [30, 300]),
    "log-mb": (build_log_workload, [20, 200]),
    "secrets": (build_secrets_workload, [100, 1000]),
    "artifact-files": (build_artifact_files_workload, [10_000, 100_000]),
    "checkout-files": (build_checkout_workload, [10_000, 100_000]),
    "untracked-files": (build_untracked_workload, [10_000, 100_000]),
    "commits": (build_history_workload, [10_000, 100_000]),
}


def compare_with_baseline(gridci: Path, workload: Workload, repeats: int) -> list[str]:
    with create_repository(render_workflow(workload.jobs), workload.setup) as root:
        command = [gridci, "run", "w.yml", f"--slots={SLOTS}", "--data-dir=../data"]
        command += [f"--var=DATA={root.parent}/files", *workload.arguments]
        rounds = []
        for _ in range(repeats):
            time_shell("rm -rf ../baseline* ../data; sync", root)
            seconds = time_command(["time", "--format=%M", "--output=../memory", *command], root)
            megabytes = int((root.parent / "memory").read_text()) * 1024 / 10**6
            rounds.append([seconds, time_shell(workload.baseline, root), megabytes])
    gridci_seconds, baseline, memory = map(median, zip(*rounds, strict=True))
    return [
        f"{gridci_seconds:.2f}",
        f"{baseline:.2f}",
        f"{gridci_seconds / baseline:.1f}",
        f"{memory:.0f}",
    ]


def measure_growth(gridci: Path, repeats: int) -> None:
    print_header("Workload", "Size", "gridci, s", "Baseline, s", "Ratio", "Memory, MB")
    for name, (build_workload, sizes) in WORKLOADS.items():
        for size in sizes:
            print_row(
                name, f"{size:,}", *compare_with_baseline(gridci, build_workload(size), repeats)
            )
