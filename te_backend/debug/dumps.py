"""Writes tensors as safetensors files."""

import contextlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from te_backend.ops.groups import Groups
from te_backend.ops.quantized import Fp8Matrix

METADATA = {"te-backend dump": "1"}  # the version; other tools give "format" a meaning of their own


class Dumps:
    """One rank's files, a folder for each step. A dump lands whole or not at all.

    A failed write is given to `on_failure`. It must not raise: the other ranks go on with the pass.
    """

    def __init__(self, folder: Path, rank: int, on_failure: Callable[[Exception], None]) -> None:
        self._root, self._rank, self._on_failure = folder, rank, on_failure
        self.begin_step(0)

    def begin_step(self, step: int) -> None:
        self._folder = self._root / f"step-{step}" / f"rank-{self._rank}"
        self._counts = Counter[str]()

    def write(self, name: str, x: Tensor, fp8: Fp8Matrix | None, groups: Groups | None) -> None:
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        tensors = {"values": x}
        if groups is not None:
            tensors = {"values": x[: groups.used_rows()], "counts": torch.as_tensor(groups.counts)}
        if fp8 is not None:
            tensors["dequantized"] = fp8.dequantize()
        path = self._folder / f"{name}.{self._counts[name]}.safetensors"
        self._counts[name] += 1
        on_host = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
        partial = path.with_name(f".{path.stem}.partial")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            save_file(on_host, partial, METADATA)
            partial.replace(path)
        except (OSError, SafetensorError) as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            self._on_failure(error)
