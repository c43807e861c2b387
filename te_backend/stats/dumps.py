"""Writes tensors as safetensors files."""

from collections import Counter
from pathlib import Path

import torch
from torch import Tensor

from te_backend.ops.groups import Groups
from te_backend.ops.quantized import Fp8Matrix

METADATA = {"te-backend dump": "1"}  # the version; other tools give "format" a meaning of their own


class Dumps:
    """One rank's files of one step."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._counts = folder, Counter[str]()

    def write(self, name: str, x: Tensor, fp8: Fp8Matrix | None, groups: Groups | None) -> None:
        from safetensors.torch import save_file

        tensors = {"values": x}
        if groups is not None:
            tensors = {"values": x[: groups.used_rows()], "counts": torch.as_tensor(groups.counts)}
        if fp8 is not None:
            tensors["dequantized"] = fp8.dequantize()
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"{name}.{self._counts[name]}.safetensors"
        self._counts[name] += 1
        on_host = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
        save_file(on_host, path, METADATA)
