"""Runs the commands that Read the Docs would run for the .readthedocs.yaml in this directory.

    builder.py describe|install|build

The commands use the `python` on the PATH. Each is a log group, so it is timed separately.
"""

from __future__ import annotations

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped, import-not-found, unused-ignore]

CONFIG_PATH = Path(".readthedocs.yaml")
# Any other key could change the build, so it is rejected rather than ignored.
SUPPORTED_KEYS = {
    "": {"version", "build", "python", "sphinx"},
    "build.": {"os", "tools", "jobs"},
    "build.tools.": {"python"},
    "build.jobs.": {"pre_install", "post_install", "pre_build", "post_build"},
    "python.": {"install"},
    "sphinx.": {"configuration", "builder", "fail_on_warning"},
}
REQUIRED_KEYS = ["build.tools.python", "sphinx.configuration"]


class Config:
    def __init__(self) -> None:
        self.document = yaml.safe_load(CONFIG_PATH.read_text())
        for prefix, keys in SUPPORTED_KEYS.items():
            for key in sorted(set(self.get(prefix, {})) - keys):
                sys.exit(f"error: {CONFIG_PATH}: {prefix}{key} is not supported")
        for path in REQUIRED_KEYS:
            if not isinstance(self.get(path), str):
                sys.exit(f"error: {CONFIG_PATH}: {path} must be a string")

    def get(self, path: str, default: object = None) -> Any:  # noqa: ANN401 (YAML has no types)
        value = self.document
        for key in filter(None, path.split(".")):
            value = value.get(key) if isinstance(value, dict) else None
        return default if value is None else value

    def add_hooks(self, stage: str, commands: list[str]) -> list[str]:
        pre_commands = self.get(f"build.jobs.pre_{stage}", [])
        return [*pre_commands, *commands, *self.get(f"build.jobs.post_{stage}", [])]


def format_python_command(*arguments: str) -> str:
    return shlex.join(["python", "-m", *arguments])


def format_install_command(entry: dict[str, Any]) -> str:
    if "requirements" in entry:
        return format_python_command(
            "pip", "install", "--exists-action=w", "-r", entry["requirements"]
        )
    extras = ",".join(entry.get("extra_requirements", []))
    return format_python_command(
        "pip", "install", f"./{entry['path']}" + (f"[{extras}]" if extras else "")
    )


def list_install_commands(config: Config) -> list[str]:
    commands = [format_install_command(entry) for entry in config.get("python.install", [])]
    return [
        format_python_command("pip", "install", "sphinx"),
        *config.add_hooks("install", commands),
    ]


def list_build_commands(config: Config) -> list[str]:
    source = Path(config.get("sphinx.configuration")).parent
    output = Path(os.environ["READTHEDOCS_OUTPUT"])
    strict_flags = ["-W", "--keep-going"] if config.get("sphinx.fail_on_warning") else []
    options = ["-T", *strict_flags, "-b", config.get("sphinx.builder", "html")]
    directory_arguments = ["-d", str(output / "doctrees"), str(source), str(output / "html")]
    return config.add_hooks(
        "build", [format_python_command("sphinx", *options, *directory_arguments)]
    )


def run_command(command: str) -> None:
    print(f"::group::{command}", flush=True)
    environment = {**os.environ, "READTHEDOCS": "True"}
    status = subprocess.call(command, shell=True, env=environment)
    print("::endgroup::", flush=True)
    if status != 0:
        sys.exit(status)


def main() -> None:
    stages = {"install": list_install_commands, "build": list_build_commands}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["describe", *stages])
    stage = parser.parse_args().stage
    config = Config()
    if stage == "describe":
        print(f"python-version={config.get('build.tools.python')}")
    else:
        for command in stages[stage](config):
            run_command(command)


if __name__ == "__main__":
    main()
