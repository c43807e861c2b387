"""Finds what compiles the kernels, or says what is missing."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

OLDEST = (12, 8)
STANDARD = "-std=c++17"  # Without it, nvcc can fail on the headers of g++ 8.
# NVIDIA numbers cuBLAS apart from the toolkit. Its pip packages for CUDA 12 hold no nvcc.
WHEELS = [
    "nvidia-cuda-nvcc==13.0.*",
    "nvidia-nvvm==13.0.*",
    "nvidia-cuda-crt==13.0.*",
    "nvidia-cuda-cccl==13.0.*",
    "nvidia-cuda-runtime==13.0.*",
    "nvidia-cublas==13.1.0.*",
]
CURE = (
    "Let pip fetch a compiler (leave out --no-build-isolation, and use an index that has "
    "nvidia-cuda-nvcc 13.0), or set CUDA_HOME to a toolkit of CUDA 12.8 or newer"
)
CURE_FOR_12 = "Set CUDA_HOME to a CUDA 12.8 or 12.9 toolkit, which pip cannot fetch"
# None of our code is in it, so its failure is the machine's, and any later one is ours.
TRIAL = """
#include <Python.h>
#include <cublasLt.h>
#include <cuda_fp8.h>
__global__ void nothing() {}
"""


class Missing(Exception):
    """What the machine lacks, and then the cure."""


class Toolkit(NamedTuple):
    root: Path
    release: tuple[int, int]
    includes: list[Path]

    @property
    def nvcc(self) -> Path:
        return self.root / "bin" / "nvcc"


def named_architectures() -> list[str]:
    return os.environ.get("TE_BACKEND_ARCHITECTURES", "").lower().split()


def named_release() -> int | None:
    named = os.environ.get("TE_BACKEND_CUDA", "")
    if named not in ("", "12", "13"):
        sys.exit(f"error: TE_BACKEND_CUDA is {named!r}. Set it to 12 or 13, or unset it.")
    return int(named) if named else None


def preferred_release() -> int:
    """What a toolkit builds runs on the drivers of its own major release, and of later ones."""
    return named_release() or (12 if 0 < driver_version() < 13000 else 13)


def driver_version() -> int:
    """The newest CUDA release that the driver supports, as 1000 * major + 10 * minor, or 0."""
    version = ctypes.c_int(0)
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return 0 if failed else version.value


def check_host() -> None:
    """Raises `Missing` for what no CUDA toolkit would cure."""
    if named_architectures() == ["none"]:
        raise Missing("TE_BACKEND_ARCHITECTURES was none. Unset it")
    if sys.platform != "linux":
        raise Missing(f"the kernels do not compile on {sys.platform}. Move to Linux")
    if not (shutil.which("g++") or os.environ.get("NVCC_CCBIN")):
        raise Missing("there was no g++ on the PATH. Install g++")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise Missing("Python's headers were missing. Install them (python3-dev, or python3-devel)")


def find_toolkit() -> Toolkit:
    """The first that works, of pip's packages, CUDA_HOME and the nvcc on PATH. One of another
    release than the preferred is the last resort."""
    check_host()
    from_pip = [Path(entry, "nvidia", "cu13") for entry in sys.path]
    roots = [*from_pip, Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")]
    if nvcc := shutil.which("nvcc"):
        roots.append(Path(nvcc).resolve().parents[1])
    preferred, others, problems = preferred_release(), [], []
    for root in dict.fromkeys(root.resolve() for root in roots if (root / "bin/nvcc").exists()):
        try:
            toolkit = _working_toolkit(root, from_pip)
        except Missing as problem:
            problems.append(str(problem))
            continue
        if toolkit.release[0] == preferred:
            return toolkit
        others.append(toolkit)
    if others and not named_release():
        return others[0]
    problems += [f"{other.nvcc} was not of CUDA {preferred}" for other in others]
    cure = CURE_FOR_12 if named_release() == 12 else CURE
    raise Missing(f"{'; '.join(problems) or 'there was no CUDA compiler'}. {cure}")


def requirements() -> list[str]:
    """The compiler for pip to fetch, if that is of use. An index without it ends the install."""
    try:
        check_host()
    except Missing:
        return []
    can_fetch = named_release() != 12 and _platform_has_wheels()
    return WHEELS if can_fetch and not _has_fit_toolkit() else []


def _platform_has_wheels() -> bool:
    return platform.machine() in ("x86_64", "aarch64") and platform.libc_ver()[0] == "glibc"


def _has_fit_toolkit() -> bool:
    """Whether the machine's own is at least as good as the CUDA 13 that pip would fetch."""
    try:
        return find_toolkit().release[0] in (preferred_release(), 13)
    except Missing:
        return False


def _working_toolkit(root: Path, from_pip: list[Path]) -> Toolkit:
    nvcc = root / "bin" / "nvcc"
    found = re.search(r"release (\d+)\.(\d+)", _output(nvcc, "--version"))
    release = (int(found[1]), int(found[2])) if found else (0, 0)
    if release < OLDEST:
        raise Missing(f"{nvcc} was too old ({found[0] if found else 'it names no release'})")
    # A toolkit may come without cuBLAS, whose headers torch's own packages bring. Those lie
    # among CUDA 13's other headers, which must not reach an older compiler.
    trees = [root, *from_pip] if release >= (13, 0) else [root]
    cublas = [tree for tree in trees if (tree / "include/cublasLt.h").exists()]
    includes = [tree / "include" for tree in (root, *cublas[:1])]
    includes.append(Path(sysconfig.get_path("include")))
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "trial.cu")).write_text(TRIAL)
        flags = [STANDARD, *(f"-I{each}" for each in includes)]
        _output(nvcc, *flags, "-c", source, "-o", f"{source}.o")
    return Toolkit(root, release, includes)


def _output(nvcc: Path, *arguments: str | Path) -> str:
    try:
        job = subprocess.run([nvcc, *arguments], capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise Missing(f"{nvcc} could not run ({error.strerror})") from error
    if job.returncode:
        cause = re.search(r"(?:error|fatal)\s*: *(.+)", job.stderr)
        raise Missing(f"{nvcc} did not work ({cause[1] if cause else job.stderr.strip()})")
    return job.stdout
