"""Shared benchmark helpers: temporary repositories, command timing and table output."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

SLOTS = 4
NOOP_STEP = {"run": "true"}
Jobs = Mapping[str, Mapping[str, object]]


def render_workflow(jobs: Jobs) -> str:
    labeled_jobs = {name: {"runs-on": "self-hosted", **job} for name, job in jobs.items()}
    return json.dumps({"on": "push", "jobs": labeled_jobs})


@contextmanager
def create_repository(source: str, setup: str = ":") -> Iterator[Path]:
    """Creates a git repository with `source` as `w.yml`, in an empty temporary directory."""
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory, "repo")
        root.mkdir()
        (root / "w.yml").write_text(source)
        identity = "git config user.name bench; git config user.email bench@example.invalid"
        init = f"git init -q; {identity}; git config gc.auto 0; git add -A; git commit -qm first"
        time_shell(f"{init}; {setup}; sync", root)
        yield root


def time_command(
    command: Sequence[object], directory: Path, expected_codes: Sequence[int] = (0,)
) -> float:
    """Returns the wall time of `command` in seconds. Its output is written to `../log`."""
    log_path = directory.parent / "log"
    with log_path.open("wb") as output:
        start = time.perf_counter()
        exit_code = subprocess.call(
            [str(argument) for argument in command], cwd=directory, stdout=output, stderr=output
        )
        seconds = time.perf_counter() - start
    if exit_code not in expected_codes:
        sys.exit(f"{command[:3]} exited with {exit_code}:\n{log_path.read_text()[-2000:]}")
    return seconds


def time_shell(script: str, directory: Path) -> float:
    return time_command(["bash", "-ec", script], directory)


def build_shell_loop(count: int, concurrency: int) -> str:
    return f"seq {count} | xargs -P {concurrency} -n 1 bash -e -c true"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---|" + "--:|" * (len(cells) - 1))
