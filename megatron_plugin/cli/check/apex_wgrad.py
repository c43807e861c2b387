"""The one part of Apex that a job on Transformer Engine needs in order to run at its best."""

import importlib
import importlib.util
import sys
from types import ModuleType

from torch import Tensor

APEX_MODULE = "fused_weight_gradient_mlp_cuda"


def provide_apex_wgrad() -> None:
    """Without Apex, TE's GEMM adds the output layer's gradient to `main_grad`. This comes before
    Megatron is imported, and raises where TE cannot be."""
    extensions = importlib.import_module("transformer_engine.pytorch.cpp_extensions")
    if APEX_MODULE in sys.modules or importlib.util.find_spec(APEX_MODULE):
        return

    def accumulate(inputs: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
        extensions.general_gemm(
            inputs,
            grad_output,
            out_dtype=main_grad.dtype,
            layout="NT",
            out=main_grad,
            accumulate=True,
            grad=True,
        )

    sys.modules[APEX_MODULE] = module = ModuleType(APEX_MODULE)
    vars(module).update(wgrad_gemm_accum_fp32=accumulate, wgrad_gemm_accum_fp16=accumulate)
