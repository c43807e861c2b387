"""A cuBLASLt plan that sums each row in the same order, however many rows there are."""

from torch import Tensor

from te_backend.ops.extension import DeviceStream, kernels
from te_backend.ops.gemm_plan import WORKSPACE_BYTES, GemmData, Plan

TYPICAL_ROWS = 4096
FEATURE_MULTIPLE = 64


def lacks_features(count: int) -> bool:
    """For few or unaligned ones, cuBLASLt suggests kernels that take only some numbers of rows."""
    return count < FEATURE_MULTIPLE or count % 8 != 0


class InvariantPlan(Plan):
    """Takes the algorithm that cuBLASLt suggests for a typical batch. It is asked without a
    workspace, which rules out those that divide a sum among whichever SMs are idle."""

    def run(
        self, stream: DeviceStream, data: GemmData, output: Tensor, deterministic: bool
    ) -> None:
        if self._gemm is None:
            a, *others = self._problem
            typical = kernels().Gemm(stream[0], (a[0], TYPICAL_ROWS, *a[2:]), *others, data, 0)
            self._gemm = kernels().Gemm(stream[0], *self._problem, data, WORKSPACE_BYTES)
            self._gemm.follow(typical)
        self._launch(stream, 0, data, output)
