#!/usr/bin/env python3
"""Times gridci, its peers and shell baselines, and prints the tables of docs/performance.md.

cargo build --release && bench/run.py [PART...]
"""

import argparse
import subprocess
from collections.abc import Callable
from pathlib import Path

import client_server
import growth
import peers

ROOT = Path(__file__).resolve().parent.parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="benchmarks to run (default: all)")
    parser.add_argument("--gridci", type=Path, default=ROOT / "target/release/gridci")
    parser.add_argument(
        "--shared",
        type=Path,
        default=ROOT.parent / "shared",
        help="directory with the workloads for the peer comparisons",
    )
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    gridci, shared_directory = args.gridci.resolve(), args.shared.resolve()
    load_binary = gridci.with_name("gridci-load")
    benchmarks: dict[str, Callable[[], object]] = {
        "act": lambda: peers.compare_with_act(gridci, shared_directory, args.repeats),
        "actionlint": lambda: peers.compare_with_actionlint(gridci, shared_directory, args.repeats),
        "overhead": lambda: subprocess.call([load_binary, gridci, "overhead"]),
        "artifact": lambda: client_server.measure_large_artifact(gridci),
        "calls": lambda: client_server.measure_calls(gridci, args.repeats),
        "growth": lambda: growth.measure_growth(gridci, args.repeats),
    }
    if not set(args.parts) <= set(benchmarks):
        parser.error(f"PART must be one of {', '.join(benchmarks)}")
    for name in args.parts or benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main()
