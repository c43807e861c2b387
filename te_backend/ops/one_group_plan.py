"""A dense blockwise FP8 GEMM as a grouped GEMM with one group, for a cuBLAS that has none."""

import torch
from torch import Tensor

from te_backend.ops.extension import DTYPE_CODES, DeviceStream, kernels
from te_backend.ops.gemm_matrix import MAP_BYTES, ROW_MULTIPLE, GemmMatrix, GroupedProduct
from te_backend.ops.gemm_plan import GemmData
from te_backend.ops.groups import Groups
from te_backend.ops.log import notice
from te_backend.ops.quantized import E4M3, Fp8Layout, Granularity, padded

OWN_KERNEL = "blockwise FP8 GEMMs run on te-backend's own kernel, as cuBLAS has them only from 12.9"


class OneGroupPlan:
    """`[m, k] @ [n, k].T`, where `a` has 1 x 128 blocks.

    A `b` in 128 x 128 tiles takes the forward kernel, which can add a bias. One in 1 x 128 blocks
    takes the weight gradient's, which can accumulate. Unless `is_direct`, the output is the bare
    product in FP32, with `output_shape`.
    """

    def __init__(
        self, a: Fp8Layout, b: Fp8Layout, has_bias: bool, accumulate: bool, aligned: bool
    ) -> None:
        notice(OWN_KERNEL)
        self._a, self._b, self._is_forward = a, b, b.granularity is Granularity.TILE
        lacks_epilogue = accumulate if self._is_forward else has_bias
        self.is_direct = aligned and b.rows % ROW_MULTIPLE == 0 and not lacks_epilogue
        self.output_shape = (a.rows, padded(b.rows, ROW_MULTIPLE))
        self._accumulate = accumulate and self.is_direct

    @staticmethod
    def takes(a: Fp8Layout, b: Fp8Layout) -> bool:
        """It takes the operands of every GEMM that a layer runs."""
        return a.granularity is Granularity.ROW_BLOCK and b.dtype is E4M3

    def run(
        self, stream: DeviceStream, data: GemmData, output: Tensor, deterministic: bool
    ) -> None:
        """`output` is the tensor at `data.output`. These kernels always sum in one order."""
        a = GemmMatrix(DTYPE_CODES[self._a.dtype], *self._a.padded_shape, data.a, data.a_scales)
        b = GemmMatrix(DTYPE_CODES[self._b.dtype], *self._b.padded_shape, data.b, data.b_scales)
        result = GemmMatrix(DTYPE_CODES[output.dtype], *self.output_shape, data.output)
        # A table holds the counter of tiles, so GEMMs on two streams cannot share one.
        rows = self._a.rows if self._is_forward else self._a.cols
        groups = Groups([rows], rows, output)
        if self._is_forward:
            product = GroupedProduct(groups.table, a, b, blockwise=True, bias=data.bias)
            kernels().grouped_gemm(stream, product, result)
            return
        maps = output.new_empty(MAP_BYTES, dtype=torch.uint8)
        kernels().grouped_weight_grad(
            stream,
            groups.table,
            a,
            b,
            True,
            result,
            [data.output],
            self._accumulate,
            maps.data_ptr(),
        )
