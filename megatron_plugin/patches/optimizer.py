"""The functions that Megatron takes from Apex or TE, under their names and signatures."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from te_backend import optimizer
from te_backend.layers.shapes import as_rows
from te_backend.ops.gemm import gemm

TensorLists = Sequence[Sequence[Tensor]]


def _add_weight_grad(x: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    gemm(as_rows(grad_output).t(), as_rows(x).t(), main_grad.dtype, out=main_grad, accumulate=True)


weight_gradient_module = SimpleNamespace(
    wgrad_gemm_accum_fp32=_add_weight_grad, wgrad_gemm_accum_fp16=_add_weight_grad
)


def multi_tensor_l2norm(
    chunk_size: int, overflow: Any, lists: TensorLists, per_tensor: bool
) -> tuple[Tensor, None]:
    return optimizer.l2_norm(lists[0]), None


def multi_tensor_scale(
    chunk_size: int, overflow: Any, lists: TensorLists, factor: float | Tensor
) -> None:
    optimizer.scale(lists[0], lists[1], factor)
