"""setuptools' build backend, which also asks for NVIDIA's compiler if that is of use.

A build requirement cannot be optional: one that the index lacks ends the install. So the installer
is first asked, in a dry run, whether it could get them.
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import cuda_toolkit
from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403  (the hooks that stay as they are)

INDEX_OPTIONS = ("--index-url", "--extra-index-url", "--find-links", "--index", "--default-index")
SHORT_OPTIONS = {"--index-url": ["-i"], "--find-links": ["-f"]}
NOT_THERE = re.compile(b"No matching distribution|No solution found")  # from pip, and from uv
PATIENCE = 120  # seconds


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*build_meta.get_requires_for_build_wheel(config_settings), *_compiler()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return [*build_meta.get_requires_for_build_editable(config_settings), *_compiler()]


def _compiler() -> list[str]:
    try:
        cuda_toolkit.check_host()
    except cuda_toolkit.Missing:
        return []
    with contextlib.suppress(cuda_toolkit.Missing):
        if cuda_toolkit.find_toolkit().release == cuda_toolkit.RELEASE:
            return []
    return [] if _index_lacks(cuda_toolkit.WHEELS) else cuda_toolkit.WHEELS


def _index_lacks(requirements: list[str]) -> bool:
    """In doubt it is False, so that kernels which could have been built are never left out."""
    installer = Path(f"/proc/{os.getppid()}")
    try:
        command = _dry_run(os.fsdecode((installer / "cmdline").read_bytes()).split("\0"))

        def ask(*wanted: str) -> subprocess.CompletedProcess[bytes]:
            return subprocess.run(
                [*command, *wanted],
                cwd=installer / "cwd",
                # A constraint on the user's own packages need not bind the build's.
                env={**os.environ, "PIP_CONSTRAINT": os.devnull, "UV_CONSTRAINT": os.devnull},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=PATIENCE,
            )

        # The installer has just found pybind11. A dry run that cannot is looking somewhere else.
        return ask("pybind11").returncode == 0 and bool(NOT_THERE.search(ask(*requirements).stderr))
    except (OSError, subprocess.TimeoutExpired, argparse.ArgumentError):
        return False


def _dry_run(installer: list[str]) -> list[str]:
    """It reads the installer's files and variables itself, but has to be given its flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for option in INDEX_OPTIONS:
        parser.add_argument(option, *SHORT_OPTIONS.get(option, []), action="append", dest=option)
    for switch in ("--no-index", "--offline"):
        parser.add_argument(switch, action="append_const", const=switch, dest="switches")
    given = vars(parser.parse_known_args(installer)[0])
    flags = [f"{option}={value}" for option in INDEX_OPTIONS for value in given[option] or ()]
    flags += [*(given["switches"] or ()), "--dry-run", "--no-deps", "--only-binary=:all:"]
    if Path(installer[0]).name == "uv":
        return [installer[0], "pip", "install", f"--python={sys.executable}", "--reinstall", *flags]
    # -I gets past build isolation, which hides pip itself.
    return [sys.executable, "-I", "-m", "pip", "install", "--ignore-installed", *flags]
