"""Tells a machine that has no GPU from one whose GPU torch cannot use."""

import contextlib
import os
import re
import subprocess
import warnings
from pathlib import Path

import torch

DEVICE_FILES = Path("/dev")
DRIVER = "NVIDIA's driver R580 or newer"  # what CUDA 13 needs


def why_gpu_is_unusable() -> str | None:
    """With the cure. None if torch can use a GPU, or if there is none, or the user hid them all."""
    # CUDA reads the list up to the first entry that names no GPU, such as "" or "-1".
    if not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0")):
        return None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
        is_seen = torch.cuda.device_count() > 0  # through NVML, which any driver has
    complaints = [str(each.message) for each in caught]
    try:  # torch warns only the first time that it is asked, but this raises every time
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        complaints.append(str(error))
    too_old = [text for text in complaints if re.search("too old|version is insufficient", text)]
    if not (too_old or is_seen or _opens_a_device_file() or _is_listed()):
        return None

    cure = f"Install {DRIVER}"
    if torch.version.cuda is None:
        problem = f"torch {torch.__version__} was built without CUDA"
    elif too_old:
        found = re.search(r"found version (\d+)(\d\d)\d\)", too_old[0])
        problem = f"the driver is too old for torch's CUDA {torch.version.cuda}"
        problem += f" (it supports CUDA {found[1]}.{int(found[2])})" if found else ""
    else:
        problem = "torch cannot start CUDA" + "".join(f' ("{text}")' for text in complaints[-1:])
        cure = f"Check the GPU with nvidia-smi; te-backend needs {DRIVER}"
    if int((torch.version.cuda or "0").partition(".")[0]) < 13:
        cure = f"Install torch for CUDA 13, which needs {DRIVER}"
    return (
        f"this machine has a GPU, but {problem}. {cure}. "
        'To run on the CPU instead, set CUDA_VISIBLE_DEVICES="".'
    )


def _opens_a_device_file() -> bool:
    """A job that was given no GPU may see the files of the node's, but cannot open them."""
    for path in DEVICE_FILES.glob("nvidia[0-9]*"):
        with contextlib.suppress(OSError):
            os.close(os.open(path, os.O_RDONLY))
            return True
    return False


def _is_listed() -> bool:
    """For a torch without CUDA where there are no such files, as under WSL."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(
            ["nvidia-smi", "-L"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30
        )
        return listing.returncode == 0 and listing.stdout.startswith(b"GPU ")
    return False
