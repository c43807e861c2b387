"""Decides where the compiled kernels run, and spells tensors the way they take them."""

import functools
import importlib
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from te_backend.ops import cuda_releases

DeviceStream = tuple[int, int]  # a device's index, and the handle of a stream on it

DTYPE_CODES = {
    torch.float32: 0,
    torch.float16: 1,
    torch.bfloat16: 2,
    torch.float8_e4m3fn: 3,
    torch.float8_e5m2: 4,
}
HOPPER = (9, 0)
CUBLAS_FOR_BLOCK_SCALES = 120900
CUBLAS_FOR_CONCURRENT_GEMMS = 130300  # 13.3.0, which came with CUDA 13.2
EXTENSION = "te_backend._kernels"
BUILD_NOTE = Path(__file__).parents[1] / "_kernels.missing"  # from a build that had no compiler


@functools.cache
def why_no_extension() -> str | None:
    """Why the extension cannot be loaded, with the cure, or None if it can."""
    try:
        importlib.import_module(EXTENSION)
    except ImportError as error:
        if BUILD_NOTE.exists():
            cause = BUILD_NOTE.read_text(encoding="utf-8")
            return f"te-backend was built without its extension, as {cause}"
        return (
            f"te-backend's compiled extension cannot be loaded ({error}). "
            "Build it with `pip install .`, or with `pip install -e .` to run from a checkout"
        )
    return None


@functools.cache
def kernels() -> Any:
    if problem := why_no_extension():
        raise ImportError(problem)
    extension = importlib.import_module(EXTENSION)
    extension.choose_cublas(cuda_releases.of_torch()[0])
    return extension


@functools.cache
def why_reference(device: int) -> str | None:
    """Why this device (-1 is the CPU) takes the reference path, or None if it runs the kernels."""
    if device < 0:
        return "there is no GPU"
    if reason := _why_no_kernels(device):
        warn_of_fallback(f"running the plain-torch reference path, because {reason}")
    return reason


def _why_no_kernels(device: int) -> str | None:
    capability = torch.cuda.get_device_capability(device)
    name = torch.cuda.get_device_name(device)
    if capability < (8, 9):
        return f"{name} has no FP8 units"
    if problem := cuda_releases.why_torch_is_unfit() or cuda_releases.why_driver_is_too_old(
        kernels().cuda_version, kernels().driver_version()
    ):
        raise RuntimeError(f"{problem}.")
    if any(_runs_on(built, capability) for built in kernels().architectures.split()):
        return None
    if capability == HOPPER:
        raise RuntimeError(
            "te-backend's extension was built without Hopper code. "
            "Install it again with TE_BACKEND_ARCHITECTURES unset."
        )
    return "the extension has no code for {} (sm_{}{})".format(name, *capability)


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """Code also runs on later chips of its major version, unless its name ends in "a"."""
    built = divmod(int(architecture.rstrip("af")), 10)
    if architecture.endswith("a"):
        return built == capability
    return built[0] == capability[0] and built <= capability


@functools.cache
def multiprocessor_count(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def runs_hopper_kernels(device: int) -> bool:
    return why_reference(device) is None and torch.cuda.get_device_capability(device) == HOPPER


def cublas_has_block_scales() -> bool:
    return kernels().cublas_version() >= CUBLAS_FOR_BLOCK_SCALES


@functools.cache
def warn_of_fallback(text: str) -> None:
    """Once in each process, since one rank's GPU may differ from the others'."""
    warnings.warn(f"te-backend: {text}", RuntimeWarning, stacklevel=2)


def why_gemms_take_turns(device: int) -> str | None:
    """Why two GEMMs must not run at once on this device, or None if they may."""
    if device < 0 or torch.cuda.get_device_capability(device)[0] not in (10, 11):
        return None
    if kernels().cublas_version() >= CUBLAS_FOR_CONCURRENT_GEMMS:
        return None
    # cuBLAS issue 5807900: algorithm 66 goes wrong beside any kernel that uses Tensor Memory.
    name = torch.cuda.get_device_name(device)
    return f"two GEMMs at once can give wrong results on {name} before CUDA 13.2's cuBLAS"


def runs_kernels(tensor: Tensor) -> bool:
    return why_reference(tensor.get_device()) is None and tensor.numel() > 0


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def current_capture(tensor: Tensor) -> object:
    """Asked during a capture, which it tells from all others. Without kernels it equals nothing."""
    return kernels().capture_id(device_stream(tensor)) if runs_kernels(tensor) else object()


def device_stream(tensor: Tensor) -> DeviceStream:
    device = tensor.get_device()
    # The public way to ask builds a Stream object, and costs as much as the launch itself.
    return device, torch._C._cuda_getCurrentRawStream(device)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
