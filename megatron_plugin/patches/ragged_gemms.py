"""Keeps the products that Megatron leaves to torch from losing a sum's last terms.

cuBLAS does that for some lengths that are not round, such as a packed batch's token count or an
unpadded vocabulary. torch offers no say in the algorithm, so those products go to our GEMM.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor

from megatron_plugin.runtime.patching import (
    Feature,
    Original,
    Patch,
    wrap,
)
from te_backend.ops import batch_invariance
from te_backend.ops.checks import FLOATS
from te_backend.ops.matmul import matmul

# What a faulty algorithm drops is a whole number of stages, and fewer terms than it has splits.
# So it drops nothing from a multiple of this, which is more than any GPU has SMs to split over.
ROUND_LENGTH = 256


class _WholeSums(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Any = (),
        kwargs: Any = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in (torch.matmul, Tensor.matmul, F.linear) and kwargs.keys() <= {"out"}:
            x, matrix, *bias = args
            if _is_at_risk(x, matrix):
                result = _product(x, matrix.t() if func is F.linear else matrix, *bias)
                return result if kwargs.get("out") is None else kwargs["out"].copy_(result)
        return func(*args, **kwargs)


def _is_at_risk(x: Tensor, matrix: Tensor) -> bool:
    """Any of the three lengths is summed over, in the product or in one of its gradients."""
    is_plain = {type(x), type(matrix)} <= {Tensor, torch.nn.Parameter}
    if not (is_plain and x.dtype in FLOATS and matrix.dim() == 2):
        return False
    if batch_invariance.enabled:  # One GEMM must then serve all lengths.
        return True
    if not _uses_cublas(x):
        # On some CPUs torch sums 16-bit values in another order than the fused head does.
        return x.dtype != torch.float32
    return any(length % ROUND_LENGTH for length in (x.shape[:-1].numel(), *matrix.shape))


def _uses_cublas(x: Tensor) -> bool:
    return x.is_cuda


def _product(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, matrix, bias = x.to(dtype), matrix.to(dtype), None if bias is None else bias.to(dtype)
    rows = matmul(x.reshape(x.shape[:-1].numel(), x.shape[-1]), matrix, x.dtype, bias)
    # As in torch's matmul: autograd forbids changing a view that a custom function returns.
    return torch.ops.aten._unsafe_view(rows, (*x.shape[:-1], matrix.shape[1]))


def _with_whole_sums(original: Original, *args: object, **kwargs: object) -> object:
    if torch.compiler.is_compiling():
        return original(*args, **kwargs)
    with _WholeSums():
        return original(*args, **kwargs)


def _with_whole_gate_sums(
    original: Original, experts: SharedExpertMLP, *args: object, **kwargs: object
) -> object:
    if experts.use_shared_expert_gate:
        return _with_whole_sums(original, experts, *args, **kwargs)
    return original(experts, *args, **kwargs)


_REASON = "torch's GEMM may lose the last terms of a sum whose length is not round"
_LINEARS = ("LinearWithGradAccumulationAndAsyncCommunication", "LinearWithFrozenWeight")

FEATURE = Feature(
    "GEMMs of any length",
    [
        *(
            Patch(f"core.tensor_parallel.layers:{function}.{name}", wrap(_with_whole_sums), _REASON)
            for function in _LINEARS
            for name in ("forward", "backward")
        ),
        Patch("core.models.bert.bert_lm_head:BertLMHead.forward", wrap(_with_whole_sums), _REASON),
        *(
            Patch(
                f"core.transformer.moe.shared_experts:SharedExpertMLP.{name}",
                wrap(_with_whole_gate_sums),
                _REASON,
            )
            for name in ("forward", "pre_forward_comm")
        ),
    ],
)
