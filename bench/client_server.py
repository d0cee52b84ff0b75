"""Times a large artifact and client calls against separate controller and runner processes."""

from __future__ import annotations

import json
import os
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from statistics import median

from harness import (
    NOOP_STEP,
    SLOTS,
    create_repository,
    print_header,
    print_row,
    render_workflow,
    time_command,
    time_shell,
)

CELL_COUNTS = [256, 2560]
COMMANDS = [
    "check w.yml",
    "plan w.yml --json",
    "simulate --run 1",
    "show 1",
    "show 1 --json",
    "logs 1",
    "runs",
    "runners",
    "artifacts 1",
    "report 1",
    "audit",
    "backup ../backups/{round}",
    "submit w.yml",
    "cancel {submitted}",
]
PAGES = [
    "/",
    "/runs/1",
    "/runs/1/jobs/7",
    "/workflows/local/repo/w.yml",
    "/compare?before=1&after=1",
    "/fleet",
    "/metrics",
    "/api/runs/1",
    "/api/runs/1?format=csv",
    "/api/runs/1/timing",
]


@contextmanager
def start_process(
    command: list[object], root: Path, ready_text: str, token: str = ""
) -> Iterator[tuple[int, str]]:
    """Starts `command`, waits until it logs `ready_text`, and yields its pid and the next word."""
    log_path = root.parent / f"{command[1]}.log"
    env = {**os.environ, "GRIDCI_TOKEN": token}
    with log_path.open("wb") as output:
        process = subprocess.Popen(
            [str(argument) for argument in command], cwd=root, env=env, stderr=output
        )
    try:
        while ready_text not in log_path.read_text():
            if process.poll() is not None:
                raise SystemExit(log_path.read_text())
            time.sleep(0.01)
        yield process.pid, log_path.read_text().split(ready_text)[1].split()[0]
    finally:
        process.terminate()
        process.wait()


@contextmanager
def start_controller(gridci: Path, root: Path) -> Iterator[int]:
    """Starts a controller, sets the environment variables for its clients, and yields its pid."""
    os.environ["GRIDCI_DATA_DIR"] = str(root.parent / "data")
    os.environ["GRIDCI_TOKEN"] = create_token(gridci, "admin")
    with start_process([gridci, "serve", "--listen=127.0.0.1:0"], root, "listening on") as (
        pid,
        url,
    ):
        os.environ["GRIDCI_URL"] = url
        yield pid


@contextmanager
def start_runner(gridci: Path, root: Path) -> Iterator[int]:
    (root.parent / "runner.yml").write_text("user: root" if os.geteuid() == 0 else "{}")
    command: list[object] = [gridci, "runner", f"--slots={SLOTS}", "--config=../runner.yml"]
    with start_process(command, root, "connected to", create_token(gridci, "runner")) as (pid, _):
        yield pid


def create_token(gridci: Path, role: str) -> str:
    return subprocess.check_output([gridci, "token", "create", f"--role={role}"], text=True).strip()


def read_peak_megabytes(pid: int) -> int:
    return (
        int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 // 10**6
    )


def measure_large_artifact(gridci: Path) -> None:
    upload = {"uses": "actions/upload-artifact@v4", "with": {"path": "${{ vars.FILE }}"}}
    download = {"uses": "actions/download-artifact@v4"}
    source = render_workflow(
        {"up": {"steps": [upload]}, "down": {"needs": "up", "steps": [download]}}
    )
    with create_repository(source, "head -c 2000000000 /dev/urandom > ../large") as root:
        baseline_seconds = time_shell("sha256sum ../large; cp ../large ../copy", root)
        time_shell("rm ../copy; sync", root)
        with start_controller(gridci, root) as controller_pid, start_runner(
            gridci, root
        ) as runner_pid:
            submit_command = [
                str(gridci),
                "submit",
                "w.yml",
                f"--var=FILE={root.parent}/large",
                "--wait",
                "--json",
            ]
            report = subprocess.check_output(submit_command, cwd=root, stderr=subprocess.DEVNULL)
            memory = [read_peak_megabytes(controller_pid), read_peak_megabytes(runner_pid)]
    print_header(
        "2 GB artifact",
        "gridci, s",
        "`sha256sum` and `cp`, s",
        "Ratio (at most 2)",
        "Controller, MB",
        "Runner, MB",
    )
    for job in json.loads(report)["jobs"]:
        start, end = (datetime.fromisoformat(job[key]) for key in ("started_at", "finished_at"))
        seconds = (end - start).total_seconds()
        print_row(
            job["id"],
            f"{seconds:.1f}",
            f"{baseline_seconds:.1f}",
            f"{seconds / baseline_seconds:.1f}",
            *memory,
        )


def time_request(path: str) -> float:
    headers = {"Authorization": f"Bearer {os.environ['GRIDCI_TOKEN']}"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    start = time.perf_counter()
    with opener.open(
        urllib.request.Request(os.environ["GRIDCI_URL"] + path, headers=headers)
    ) as page:
        page.read()
    return time.perf_counter() - start


def time_calls(gridci: Path, cell_count: int, repeats: int) -> list[float]:
    matrix = {
        "python": list(range(4)),
        "cuda": list(range(4)),
        "shard": list(range(cell_count // 32)),
    }
    job = {"strategy": {"matrix": matrix}, "steps": [NOOP_STEP]}
    source = render_workflow({"build": job, "test": {**job, "needs": "build"}})
    with create_repository(source) as root, start_controller(gridci, root):
        with start_runner(gridci, root):
            time_command([gridci, "submit", "w.yml", "--wait"], root)
        rounds = []
        for number in range(repeats):
            lines = [line.format(round=number, submitted=number + 2) for line in COMMANDS]
            commands = [time_command([gridci, *line.split()], root) for line in lines]
            rounds.append(commands + [time_request(page) for page in PAGES])
    return [median(times) for times in zip(*rounds, strict=True)]


def measure_calls(gridci: Path, repeats: int) -> None:
    columns = [time_calls(gridci, cell_count, repeats) for cell_count in CELL_COUNTS]
    print_header("Command or page", *(f"{cell_count:,} cells, ms" for cell_count in CELL_COUNTS))
    for name, *times in zip(COMMANDS + PAGES, *columns, strict=True):
        print_row(
            f"`{name.split(' ..')[0].split(' {')[0]}`", *(f"{time * 1000:.0f}" for time in times)
        )
