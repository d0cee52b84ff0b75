#!/usr/bin/env python3
"""Measures the scheduler's speedup on a trace of builds and their tests, and its decision time.

Usage: bench/scheduling.py GRIDCI WORKFLOW TIMES.csv TUNING BUILD_LABEL TEST_LABEL

The first half of TIMES.csv lists the builds, and the second half their tests in the same order.
Exits with 1 if a target is missed.
"""

import contextlib
import csv
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

FLEETS = [(4, 4), (6, 8), (8, 16)]
SAMPLE_COUNT = 30
TIME_SCALE = 400

Times = list[tuple[str, float]]
GRIDCI, WORKFLOW, TIMES, TUNING = (str(Path(argument).resolve()) for argument in sys.argv[1:5])
LABELS = sys.argv[5:7]


def run_gridci(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([GRIDCI, *arguments], check=True, capture_output=True, text=True)


def write_times_csv(name: str, times: Times) -> str:
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([("job", "seconds"), *times])
    return name


def simulate_makespan(
    fleet: tuple[int, int], *extra_arguments: str, times: str = TIMES, file: str = WORKFLOW
) -> float:
    fleet_flags = [f"--fleet={label}={count}" for label, count in zip(LABELS, fleet, strict=True)]
    result = run_gridci(
        "simulate", file, "--json", "--times", times, *fleet_flags, *extra_arguments
    )
    return float(json.loads(result.stdout)["makespan_s"])


def add_noise(times: Times, sigma: float) -> Times:
    return [(name, seconds * random.lognormvariate(0, sigma)) for name, seconds in times]


def print_makespans() -> None:
    print("fleet, GitHub's rule, needs-cell in file order, needs-cell, pairwise (mean, worst)")
    for fleet in [*FLEETS, (30, 30)]:
        tuning_flags = ("--tuning", TUNING)
        pairwise_makespans = [
            simulate_makespan(fleet, *tuning_flags, "--event=pull_request", f"--commit={commit}")
            for commit in range(SAMPLE_COUNT)
        ]
        file_order_makespans = [
            simulate_makespan(fleet, *extra_arguments, "--order=file")
            for extra_arguments in [(), tuning_flags]
        ]
        print(
            fleet,
            *file_order_makespans,
            simulate_makespan(fleet, *tuning_flags),
            round(statistics.mean(pairwise_makespans)),
            max(pairwise_makespans),
        )


def check_random_traces(trace: Times) -> bool:
    build_count = len(trace) // 2
    medians = [
        statistics.median(s for _, s in stage_times)
        for stage_times in (trace[:build_count], trace[build_count:])
    ]
    uniform_times = [(name, medians[index // build_count]) for index, (name, _) in enumerate(trace)]
    print("fleet, gain over file order: log-normal, with estimates 20% off, the trace 20% off")
    rows = []
    for fleet in FLEETS:

        def compute_speedup(times: Times, error: float, fleet: tuple[int, int] = fleet) -> float:
            actual_csv, estimates_csv = (
                write_times_csv("actual.csv", times),
                write_times_csv("estimates.csv", add_noise(times, error)),
            )
            optimized_makespan = simulate_makespan(
                fleet, "--tuning", TUNING, "--estimates", estimates_csv, times=actual_csv
            )
            return (
                simulate_makespan(fleet, "--tuning", TUNING, "--order=file", times=actual_csv)
                / optimized_makespan
            )

        random_traces = [add_noise(uniform_times, 0.6) for _ in range(SAMPLE_COUNT)]
        samples = [
            (compute_speedup(times, 0), compute_speedup(times, 0.2), compute_speedup(trace, 0.2))
            for times in random_traces
        ]
        rows.append([statistics.mean(column) for column in zip(*samples, strict=True)])
        print(fleet, *(f"{mean:.3f}" for mean in rows[-1]))
    exact_speedup, noisy_speedup, noisy_trace_speedup = (
        statistics.mean(column) for column in zip(*rows, strict=True)
    )
    print(f"mean {exact_speedup:.3f} {noisy_speedup:.3f} {noisy_trace_speedup:.3f}")
    return bool(exact_speedup >= 1.18 and min(noisy_speedup, noisy_trace_speedup) >= 1)


def write_two_stage_workflow(seconds: list[float]) -> Times:
    """Writes a workflow and a tuning file whose builds and tests sleep for `seconds`."""
    build_count = len(seconds) // 2
    jobs, times = {}, []
    for job, label, stage_times in zip(
        ["build", "test"], LABELS, [seconds[:build_count], seconds[build_count:]], strict=True
    ):
        jobs[job] = {
            "runs-on": label,
            "needs": ["build"] if job == "test" else [],
            "name": job + " ${{ matrix.n }}",
            "strategy": {
                "matrix": {"include": [{"n": n, "s": s} for n, s in enumerate(stage_times)]}
            },
            "steps": [{"run": "sleep ${{ matrix.s }}"}],
        }
        times += [(f"{job} {n}", s) for n, s in enumerate(stage_times)]
    del jobs["build"]["needs"]
    Path("ci.yml").write_text(json.dumps({"on": "push", "jobs": jobs}))
    Path(".github").mkdir(exist_ok=True)
    pairing = "workflows: {ci.yml: {jobs: {test: {needs-cell: {build: [n]}}}}}"
    Path(".github/gridci.yml").write_text(pairing)
    return times


def check_real_run(trace: Times) -> bool:
    fleet = FLEETS[1]
    times = write_two_stage_workflow([round(seconds / TIME_SCALE, 3) for _, seconds in trace])
    subprocess.run("git init -q && git add -A && git commit -qm trace", shell=True, check=True)
    expected = simulate_makespan(fleet, times=write_times_csv("actual.csv", times), file="ci.yml")
    admin_token, runner_token = (
        run_gridci("token", "create", f"--role={role}").stdout.strip()
        for role in ["admin", "runner"]
    )
    with contextlib.ExitStack() as stack:

        def start_process(*arguments: str, ready_pattern: str) -> str:
            log = stack.enter_context(tempfile.NamedTemporaryFile("w+"))
            process = stack.enter_context(subprocess.Popen([GRIDCI, *arguments], stderr=log))
            stack.callback(process.kill)
            while not (match := re.search(ready_pattern, Path(log.name).read_text())):
                time.sleep(0.05)
            return match[0]

        url = start_process("serve", "--listen=127.0.0.1:0", ready_pattern=r"http://\S+")
        for label, count in zip(LABELS, fleet, strict=True):
            for number in range(count):
                flags = [f"--name={label}-{number}", f"--label={label}", "--slots=1"]
                start_process(
                    "runner",
                    f"--url={url}",
                    f"--token={runner_token}",
                    *flags,
                    ready_pattern="connected to",
                )
        submit_arguments = [
            "submit",
            "ci.yml",
            "--wait",
            "--json",
            f"--url={url}",
            f"--token={admin_token}",
        ]
        # The first run provides the history from which the second run's estimates are computed.
        report = [json.loads(run_gridci(*submit_arguments).stdout) for _ in range(2)][-1]
    start_time, end_time = (
        datetime.fromisoformat(report[key]) for key in ["created_at", "finished_at"]
    )
    actual = (end_time - start_time).total_seconds()
    print(f"real run {actual:.2f} s, simulated {expected:.2f} s: {actual / expected - 1:+.1%}")
    return abs(actual / expected - 1) <= 0.05


def check_decision_time() -> bool:
    cells = {"a": list(range(100)), "b": list(range(100))}
    job = {"runs-on": "x", "strategy": {"matrix": cells}, "steps": [{"run": "true"}]}
    Path("wide.yml").write_text(json.dumps({"on": "push", "jobs": {"job": job}}))
    uniform_times = [(f"job ({a}, {b})", 1000.0) for a in cells["a"] for b in cells["b"]]
    times = write_times_csv("wide.csv", add_noise(uniform_times, 0.6))
    stderr = run_gridci(
        "simulate", "wide.yml", "--times", times, "--fleet=x=100", "--profile"
    ).stderr
    line = stderr.splitlines()[-1]
    print("with 10,000 jobs queued,", line)
    return int(line.split("median ")[1].split()[0]) < 1000


def main() -> int:
    with Path(TIMES).open(newline="") as file:
        trace = [(row["job"], float(row["seconds"])) for row in csv.DictReader(file)]
    random.seed(1)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        Path(directory, "repo").mkdir()
        os.chdir(Path(directory, "repo"))
        os.environ["GRIDCI_DATA_DIR"] = f"{directory}/data"
        for role in ["AUTHOR", "COMMITTER"]:
            os.environ |= {f"GIT_{role}_NAME": "bench", f"GIT_{role}_EMAIL": "bench@example.org"}
        print_makespans()
        return (
            0
            if all([check_random_traces(trace), check_real_run(trace), check_decision_time()])
            else 1
        )


if __name__ == "__main__":
    sys.exit(main())
