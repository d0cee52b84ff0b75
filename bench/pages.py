#!/usr/bin/env python3
"""Times each page and API call with 10,000 runs of 60 jobs stored, and a log of 1 GB.

Usage: bench/pages.py GRIDCI

One real run is duplicated in the database, with timestamps spread over 200 days.
Exits with 1 if any 95th percentile exceeds 50 ms.
"""

import http.client
import json
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUN_COUNT = 10_000
RUN_INTERVAL_MS = 200 * 86_400_000 // RUN_COUNT
REQUEST_COUNT = 100
LOG_LINES = 10_000_000
GRIDCI = str(Path(sys.argv[1]).resolve())
WORKFLOW = "local/repo/ci.yml"
PATHS = [
    "/",
    "/?before={run}",
    "/runs/{run}",
    "/runs/{run}/jobs/7",
    f"/workflows/{WORKFLOW}",
    f"/workflows/{WORKFLOW}?branch=main",
    f"/badges/{WORKFLOW}",
    "/compare?before=1&after={run}",
    "/fleet",
    "/api/runs",
    "/api/runs/{run}",
    "/api/runs/{run}?format=csv",
    "/api/runs/{run}/timing",
    f"/api/workflows/{WORKFLOW}",
    "/api/compare?before=1&after={run}",
    "/api/fleet",
    "/api/runs/1/jobs/1/lines",
    "/api/runs/1/jobs/1/lines?around={line}",
]


def run_gridci(*arguments: str) -> str:
    return subprocess.run([GRIDCI, *arguments], check=True, capture_output=True, text=True).stdout


def create_template_run() -> None:
    """Runs builds and tests paired by artifact name, so that run pages suggest `needs-cell`."""
    matrix = {"python": [8, 9, 10, 11, 12], "cuda": [11, 12, 13], "cc": ["gcc", "clang"]}
    name = {"name": "${{ matrix.python }}-${{ matrix.cuda }}-${{ matrix.cc }}"}
    steps = [{"run": "echo 'a.c:1:1: warning: unused' | tee out"}] * 12
    upload = {"uses": "actions/upload-artifact@v4", "with": {**name, "path": "out"}}
    download = {"uses": "actions/download-artifact@v4", "with": name}
    job = {"runs-on": "x", "strategy": {"matrix": matrix}}
    jobs = {
        "build": {**job, "steps": [*steps, upload]},
        "test": {**job, "needs": "build", "steps": [download, *steps]},
    }
    Path("ci.yml").write_text(json.dumps({"on": "push", "jobs": jobs}))
    subprocess.run(["git", "init", "-q", "-b", "main"], check=True)
    run_gridci("run", "ci.yml", "--slots=6")


def duplicate_run(database: Path) -> None:
    db = sqlite3.connect(database)
    db.execute("CREATE TEMP TABLE copies (n)")
    db.executemany("INSERT INTO copies VALUES (?)", [(n,) for n in range(2, RUN_COUNT + 1)])
    time_offset = f"({RUN_COUNT} - n) * {RUN_INTERVAL_MS}"
    # Make each job take twenty minutes, because the suggestion's search time grows with run time.
    db.execute("UPDATE cells SET finished_at = finished_at + 1200000 + number * 7000 % 300000")
    for table in ["runs", "run_specs", "cells", "steps", "findings", "usage"]:
        columns = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
        id_columns = {"id", "number"} if table == "runs" else {"run"}
        values = [
            "n"
            if name in id_columns
            else f"{name} - {time_offset}"
            if name.endswith("_at")
            else name
            for name in columns
        ]
        run_column = "id" if table == "runs" else "run"
        query = f"SELECT {', '.join(values)} FROM copies CROSS JOIN {table} WHERE {run_column} = 1"
        db.execute(f"INSERT INTO {table} {query}")
    db.commit()
    db.close()


def measure_latency(port: int, token: str) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def time_request_ms(path: str) -> float:
        start = time.perf_counter()
        connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
        reply = connection.getresponse()
        if reply.read() and reply.status != 200:
            raise SystemExit(f"{path} returned status {reply.status}")
        return (time.perf_counter() - start) * 1000

    lines_path = "/api/runs/1/jobs/1/lines"
    print(f"first request for the large log: {time_request_ms(lines_path):.0f} ms")
    print(f"search of the entire log: {time_request_ms(lines_path + '?search=absent'):.0f} ms")
    max_p95 = 0.0
    for path in PATHS:
        targets = [
            (random.randint(1, RUN_COUNT), random.randint(1, LOG_LINES))
            for _ in range(REQUEST_COUNT)
        ]
        times = sorted(time_request_ms(path.format(run=run, line=line)) for run, line in targets)
        median, p95 = times[REQUEST_COUNT // 2], times[REQUEST_COUNT * 95 // 100]
        max_p95 = max(max_p95, p95)
        print(f"{median:6.1f} {p95:6.1f}  {path}")
    return max_p95 <= 50


def main() -> int:
    random.seed(1)
    with tempfile.TemporaryDirectory() as directory:
        data = Path(directory, "data")
        Path(directory, "repo").mkdir()
        os.chdir(Path(directory, "repo"))
        os.environ["GRIDCI_DATA_DIR"] = str(data)
        create_template_run()
        duplicate_run(data / "gridci.db")
        with (data / "blobs/logs/1/1.log").open("w") as log:
            log.writelines(f"[{line:09}] {'x' * 87}\n" for line in range(LOG_LINES))
        token = run_gridci("token", "create", "--role=admin").strip()
        serve_command = [GRIDCI, "serve", "--listen=127.0.0.1:0"]
        with subprocess.Popen(serve_command, stderr=subprocess.PIPE, text=True) as controller:
            try:
                first_log_line = controller.stderr.readline() if controller.stderr else ""
                return (
                    0
                    if measure_latency(int(first_log_line.split("127.0.0.1:")[1].split()[0]), token)
                    else 1
                )
            finally:
                controller.kill()


if __name__ == "__main__":
    sys.exit(main())
