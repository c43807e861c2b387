"""A layer's call under an intervention. Its producers write plain tensors, and each GEMM casts its
own operands as it has been told to."""

from typing import Any

import torch
from torch import Tensor

from te_backend.debug.observed_call import ObservedCall, ObservedGroupedCall
from te_backend.debug.rules import RESULTS
from te_backend.debug.treatments import FAKES, OFF, scaling_for
from te_backend.ops.cast import cast, cast_stack
from te_backend.ops.groups import Groups
from te_backend.ops.operand import PLAIN, Operand, Request, Scaling
from te_backend.ops.quantized import BLOCK
from te_backend.parallel.collectives import Pending
from te_backend.parallel.tensor.comm import PendingInput, ReadyInput


class InterventionCall(ObservedCall):
    _dgrad_scaling: Scaling | None = None

    def input_grad(self, grad: PendingInput) -> Pending:
        prepared = self._prepared_input("dgrad", "gradient", grad)
        pending = super().input_grad(prepared)
        self._dgrad_scaling = prepared.scaling()
        return Pending(pending.tensor, lambda: self._finish("dgrad", pending.wait()))

    def _output(self, x: PendingInput) -> Tensor:
        return self._finish(
            "fprop", super()._output(self._prepared_input("fprop", "activation", x))
        )

    def _weight_product(self, grad: Operand, x: Operand) -> Tensor | None:
        return super()._weight_product(
            self._operand("wgrad", "gradient", grad.values, transposed=True),
            self._operand("wgrad", "activation", x.values, transposed=True),
        )

    def _weight_matrix(self, transposed: bool) -> Any:
        [weight] = self._plain_weights()
        forms = self._operand("dgrad" if transposed else "fprop", "weight", weight, transposed)
        return forms.matrix_t() if transposed else forms.matrix()

    def _whole_input_request(self, transposed: bool) -> Request:
        return PLAIN

    def _whole_rebuild_request(self) -> Request:
        return PLAIN

    def _whole_grad_request(self, needs_input_grad: bool, sums: bool) -> Request:
        return Request(plain=True, column_sums=sums)

    def _grad_scaling(self, grad: PendingInput) -> Scaling | None:
        return self._dgrad_scaling

    def _prepared_input(self, gemm: str, tensor: str, x: PendingInput) -> PendingInput:
        if self._probe.treatments[gemm, tensor] == OFF:
            return x  # its GEMM can still begin on the first tokens that come
        return ReadyInput(self._operand(gemm, tensor, x.wait().values, transposed=False))

    def _operand(self, gemm: str, tensor: str, x: Tensor, transposed: bool) -> Operand:
        treatment, groups = self._probe.treatments[gemm, tensor], self.groups
        if treatment == OFF:
            return Operand(x)
        if treatment in FAKES:
            return fake_quantized(x, FAKES[treatment], groups)
        scaling = scaling_for(treatment, tensor, self.recipe)
        if treatment == "delayed" and tensor == "activation":
            scaling = super()._whole_input_request(transposed=False).scaling
        elif treatment == "delayed" and tensor == "gradient":
            scaling = super()._whole_grad_request(needs_input_grad=True, sums=False).scaling
        return cast(x, Request.one_layout(scaling, transposed, groups))

    def _finish(self, gemm: str, result: Tensor) -> Tensor:
        if fake := self._probe.treatments.get((gemm, RESULTS[gemm])):
            result.copy_(fake_quantized(result, FAKES[fake], self.groups).values)
        return result


class InterventionGroupedCall(InterventionCall, ObservedGroupedCall):
    def _weight_matrix(self, transposed: bool) -> Any:
        treatment = self._probe.treatments["dgrad" if transposed else "fprop", "weight"]
        weights = self._plain_weights()
        if treatment == OFF:
            return weights
        if treatment in FAKES:
            return [fake_quantized(weight, FAKES[treatment]).values for weight in weights]
        scaling = scaling_for(treatment, "weight", self.recipe)
        forms = cast_stack(weights, Request.one_layout(scaling, transposed))
        return forms.transposed if transposed else forms.rowwise


def fake_quantized(x: Tensor, dtype: torch.dtype, groups: Groups | None = None) -> Operand:
    """Rounded through FP8 with its own amax, and back in its dtype."""
    operand = cast(x, Request(rowwise=True, scaling=Scaling(dtype), groups=groups))
    fp8 = operand.rowwise
    assert fp8 is not None
    if groups is None:
        return Operand(fp8.dequantize().to(x.dtype), scaling=operand.scaling)
    counts, rows = (
        torch.as_tensor(groups.counts, device=x.device),
        torch.arange(len(x), device=x.device),
    )
    group = torch.searchsorted(counts.cumsum(0)[:-1], rows, right=True)
    padding = -counts % BLOCK  # follows each group in the FP8 form
    place = (rows + (padding.cumsum(0) - padding)[group]).clamp_(0, fp8.layout.rows - 1)
    stored = fp8.data.view(torch.uint8)[place, : x.shape[1]].view(dtype).float()
    values = (stored * fp8.scale_inv[group, None]).where(groups.is_used()[:, None], 0)
    return Operand(values.to(x.dtype), scaling=operand.scaling)
