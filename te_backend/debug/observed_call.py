"""A layer's call that shows its tensors to a probe.

It asks each producer for the plain form beside the FP8 ones, and changes nothing else. So blocks
stay fused, communication stays overlapped, and no bit of training changes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_backend.debug.probe import NOT_CAST, Probe, Scalings
from te_backend.debug.rules import READERS
from te_backend.debug.treatments import scaling_for
from te_backend.fp8.fp8_parameter import Fp8Parameter
from te_backend.layers.core import LinearCall, LinearCore
from te_backend.layers.moe.grouped_call import GroupedCall
from te_backend.ops.gemm import gemm
from te_backend.ops.moe.grouped_gemm import grouped_weight_grad
from te_backend.ops.operand import EMPTY, Operand, Request, Scaling
from te_backend.parallel.collectives import Pending
from te_backend.parallel.tensor.comm import PendingInput


class ObservedCall(LinearCall):
    groups: Any = None

    def __init__(
        self, probe: Probe, core: LinearCore, weight: Any, bias: Any, training: bool, *more: Any
    ) -> None:
        super().__init__(core, weight, bias, training, *more)
        self._probe, self._requested = probe, probe.requested if training else {}
        self._microbatches: dict[bool, int] = {}  # by whether the pass is the backward one
        self._own_grad = EMPTY

    def input_request(self, keep_transposed: bool = False) -> Request:
        request = super().input_request(keep_transposed)
        is_observed = "activation" in self._requested and not _recomputing()
        return request._replace(plain=True) if is_observed else request

    def forward(self, x: Operand) -> Tensor:
        output = super().forward(x)
        if self._requested and not _recomputing():
            self._show_weights()
            sharers = self.core.input_group if self._gathers_input else None
            scalings = self._scalings("activation", self._input_scaling)
            self._show("activation", x, scalings, self.groups, sharers, backward=False)
            self._show("output", Operand(output), NOT_CAST, self.groups, backward=False)
        return output

    def grad_request(self, needs_input_grad: bool = True) -> Request:
        request = super().grad_request(needs_input_grad)
        return request._replace(plain=True) if "gradient" in self._requested else request

    def receive_grad(self, grad: Operand) -> PendingInput:
        self._own_grad = grad
        return super().receive_grad(grad)

    def input_grad(self, grad: PendingInput) -> Pending:
        pending = super().input_grad(grad)
        return Pending(
            pending.tensor,
            lambda: self._show(
                "dgrad", Operand(pending.wait()), NOT_CAST, self.groups, backward=True
            ),
        )

    def weight_grad(self, grad: PendingInput, x: PendingInput) -> Tensor | None:
        result = super().weight_grad(grad, x)
        own, self._own_grad = self._own_grad, EMPTY
        sharers = self.core.output_group if self._gathers_grad else None
        scalings = self._scalings("gradient", self._grad_scaling(grad))
        self._show("gradient", own, scalings, self.groups, sharers, backward=True)
        return result

    def _weight_product(self, grad: Operand, x: Operand) -> Tensor | None:
        # The real product is summed into `main_grad` as it is made, so this takes a second one.
        for matrix in self._own_weight_grads(grad, x) if "wgrad" in self._requested else ():
            self._show("wgrad", Operand(matrix), backward=True)
        return super()._weight_product(grad, x)

    def _grad_scaling(self, grad: PendingInput) -> Scaling | None:
        return grad.scaling()

    def _scalings(self, tensor: str, rowwise: Scaling | None) -> Scalings:
        """Another GEMM reads the transposed form, and may treat it in another way."""
        first, second = (self._probe.treatments[gemm, tensor] for gemm in READERS[tensor])
        if rowwise and first == second:
            return rowwise, rowwise
        other = scaling_for(second, tensor, self.recipe)
        if other and second == "delayed" and tensor != "weight" and self._delayed:
            history = self.histories[tensor == "gradient"]
            other = history.scaling(other, record=False, must_measure=True)
        return rowwise, other

    def _plain_weights(self) -> list[Tensor]:
        weights = self._weights_as_stored()
        return [w.detach().clone() if _is_fp8_parameter(w) else w.contiguous() for w in weights]

    def _weights_as_stored(self) -> Sequence[Tensor]:
        return [self.weight]

    def _own_weight_grads(self, grad: Operand, x: Operand) -> Sequence[Tensor]:
        operands, fast = (grad.matrix_t(), x.matrix_t()), self._fast_backward
        return [gemm(*operands, torch.float32, fast_accumulation=fast, deterministic=True)]

    def _show_weights(self) -> None:
        if "weight" in self._requested:
            treatment = self._probe.treatments["fprop", "weight"]
            scaling = scaling_for(treatment, "weight", self.recipe)
            in_fp8 = any(map(_is_fp8_parameter, self._weights_as_stored()))
            self._requested["weight"].has_errors = not in_fp8
            scalings = self._scalings("weight", scaling)
            for weight in self._plain_weights():
                self._show("weight", Operand(weight), scalings, backward=False)
            del self._requested["weight"]  # once a step

    def _show(self, tensor: str, operand: Operand, *how: Any, backward: bool) -> None:
        if requested := self._requested.get(tensor):
            if backward not in self._microbatches:
                self._microbatches[backward] = self._probe.passes[backward]
                self._probe.passes[backward] += 1
            self._probe.observe(tensor, requested, operand, self._microbatches[backward], *how)


class ObservedGroupedCall(ObservedCall, GroupedCall):
    def _weights_as_stored(self) -> Sequence[Tensor]:
        return self._weights.members

    def _own_weight_grads(self, grad: Operand, x: Operand) -> Sequence[Tensor]:
        outputs = self.weight.new_empty(self.weight.shape, dtype=torch.float32).unbind()
        operands = (grad.matrix_t(), x.matrix_t(), self.groups)
        grouped_weight_grad(*operands, outputs, accumulate=False, deterministic=True)
        return outputs


def _is_fp8_parameter(weight: Tensor) -> bool:
    return isinstance(weight, Fp8Parameter)


def _recomputing() -> bool:
    """Whether a forward pass runs within backward, where it repeats one that was seen."""
    return torch._C._current_graph_task_id() != -1
