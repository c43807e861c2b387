"""setuptools' build backend, which also asks for NVIDIA's compiler if that is of use."""

import platform
from typing import Any

import cuda_toolkit
from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403  (the hooks that stay as they are)


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*build_meta.get_requires_for_build_wheel(config_settings), *_compiler()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return [*build_meta.get_requires_for_build_editable(config_settings), *_compiler()]


def _compiler() -> list[str]:
    """A build requirement cannot be optional, so an index without these ends the install."""
    try:
        cuda_toolkit.check_host()
    except cuda_toolkit.Missing:
        return []
    return cuda_toolkit.WHEELS if _platform_has_wheels() and not _has_fit_toolkit() else []


def _platform_has_wheels() -> bool:
    return platform.machine() in ("x86_64", "aarch64") and platform.libc_ver()[0] == "glibc"


def _has_fit_toolkit() -> bool:
    """What any toolkit of one major release builds runs on that release's oldest driver."""
    try:
        return cuda_toolkit.find_toolkit().release[0] == cuda_toolkit.RELEASE[0]
    except cuda_toolkit.Missing:
        return False
