"""The autograd functions of the single layers."""

from typing import Any

from torch import Tensor

from te_backend.layers.dense.lora import DenseCall
from te_backend.layers.differentiation import DirectFunction, Grads, first_order_only
from te_backend.layers.gradients import vector_grad
from te_backend.layers.shapes import as_rows, from_rows
from te_backend.ops.activation import (
    Activation,
    ActivationInput,
    activation_backward,
    activation_forward,
)
from te_backend.ops.cast import cast
from te_backend.ops.norm import Norm, NormInput, norm_backward, norm_forward, norm_rebuild
from te_backend.ops.operand import EMPTY, PLAIN, Operand, Request
from te_backend.ops.qk_norm import PartialSums, head_norm_backward
from te_backend.ops.quantized import Fp8Matrix
from te_backend.ops.rope import Rotation, gather_heads


def save(ctx: Any, *kept: Tensor | Fp8Matrix | None) -> None:
    """Saves FP8 matrices as plain tensors, so that saved-tensor hooks see them too."""
    ctx.fp8_layouts = [x.layout if isinstance(x, Fp8Matrix) else None for x in kept]
    ctx.save_for_backward(*[x.buffer if isinstance(x, Fp8Matrix) else x for x in kept])


def saved(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.fp8_layouts, strict=True)
    return [Fp8Matrix(tensor, layout) if layout else tensor for tensor, layout in pairs]


def linear_forward(
    call: DenseCall, rows: Tensor, keep_input: bool
) -> tuple[Tensor, Tensor | Fp8Matrix | None]:
    """The output, and what backward needs of the input."""
    operand = cast(rows, call.input_request(keep_transposed=not keep_input))
    return call.forward(operand), (operand.transposed or rows) if call.needs_weight_grad else None


def rebuilt_input(call: DenseCall, kept: Tensor | Fp8Matrix | None) -> Operand:
    if isinstance(kept, Tensor):
        return cast(kept, call.rebuild_request())
    return Operand(transposed=kept)


def linear_backward(
    call: DenseCall, grad_output: Tensor, kept: Tensor | Fp8Matrix | None, needs_input_grad: bool
) -> Grads:
    """The gradients of input, weight and bias. `kept` is the input, or its FP8 transpose."""
    grad = cast(grad_output, call.grad_request(needs_input_grad))
    return call.backward(grad, rebuilt_input(call, kept), needs_input_grad)


def activated_linear_backward(
    call: DenseCall,
    grad: Operand,
    hidden: ActivationInput,
    activation: Activation,
    request: Request,
    weights: Tensor | None = None,
    grad_weights: Tensor | None = None,
) -> tuple[Operand, Grads]:
    """Of `call` on `activation(hidden)`: the gradient of `hidden` in the requested forms, and those
    of the parameters. The activation's output is rebuilt in the pass that makes the former."""
    whole_grad = call.receive_grad(grad)
    grad_hidden, activated = activation_backward(
        call.input_grad(whole_grad).wait(),
        hidden,
        activation,
        request,
        call.rebuild_request(),
        weights,
        grad_weights,
    )
    return grad_hidden, call.parameter_grads(grad, whole_grad, call.receive_input(activated))


def norm_parameter_grads(norm: Norm, sums: PartialSums, accumulate: bool) -> Grads:
    """The gradients of a norm's weight and bias."""
    grad_weight = vector_grad(norm.weight, sums[0], accumulate)
    return grad_weight, vector_grad(norm.bias, sums[1], accumulate)


def norm_grads(grad: Tensor, kept: NormInput, norm: Norm, accumulate: bool) -> Grads:
    """The gradients of the input, weight and bias of a norm that runs alone.

    [sequence, batch, heads, head_dim] is summed in the QKV block's order, for the same bits.
    """
    if grad.dim() == 4:
        grad_input, *sums = head_norm_backward(grad, kept, norm)
    else:
        grad_input, *sums = norm_backward(as_rows(grad), kept, norm)
    return grad_input.view(*grad.shape), *norm_parameter_grads(norm, sums, accumulate)


class NormLinearCall:
    """A norm that feeds a linear layer. Its output is not kept, but rebuilt in backward."""

    def __init__(self, norm: Norm, linear: DenseCall) -> None:
        self.norm, self.linear = norm, linear
        self.parameters = (norm.weight, norm.bias, *linear.parameters)

    def forward(self, x: Tensor, addend: Tensor | None = None) -> tuple[Tensor, NormInput]:
        normalized, kept = norm_forward(x, self.norm, self.linear.input_request(), addend)
        return self.linear.forward(normalized), kept

    def backward(
        self, grad: Operand, kept: NormInput, grad_residual: Tensor | None = None
    ) -> tuple[Tensor, Grads]:
        """The gradients of the input and of `parameters`. `grad` answers `linear.grad_request`."""
        linear = self.linear
        x = EMPTY
        if linear.needs_weight_grad:
            x = norm_rebuild(kept, self.norm, linear.rebuild_request())
        grad_normalized, *linear_grads = linear.backward(grad, x)
        assert grad_normalized is not None
        grad_input, *sums = norm_backward(grad_normalized, kept, self.norm, grad_residual)
        others = norm_parameter_grads(self.norm, sums, linear.accumulate_main_grad)
        return grad_input, (*others, *linear_grads)


class LinearFunction(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any,
        call: DenseCall,
        keep_input: bool,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *lora_weights: Tensor,
    ) -> Tensor:
        output, kept = linear_forward(call, as_rows(x), keep_input)
        ctx.call, ctx.shape = call, x.shape
        # Saving the weight costs nothing, and lets autograd notice a change to it.
        save(ctx, kept, call.take_intermediate(), weight, *lora_weights)
        return from_rows(output, x.shape)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_output: Tensor) -> Grads:
        kept, intermediate, *_ = saved(ctx)
        ctx.call.restore_intermediate(intermediate)
        grad_input, *grads = linear_backward(
            ctx.call, as_rows(grad_output), kept, ctx.needs_input_grad[2]
        )
        return None, None, None if grad_input is None else grad_input.view(*ctx.shape), *grads


class NormLinearFunction(DirectFunction):
    @staticmethod
    def forward(ctx: Any, call: NormLinearCall, x: Tensor, *parameters: Tensor | None) -> Tensor:
        output, kept = call.forward(as_rows(x))
        ctx.call, ctx.shape = call, x.shape
        ctx.save_for_backward(*kept, call.linear.take_intermediate(), *parameters)
        return from_rows(output, x.shape)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_output: Tensor) -> Grads:
        call, (*kept, intermediate) = ctx.call, ctx.saved_tensors[:4]
        call.linear.restore_intermediate(intermediate)
        grad = cast(as_rows(grad_output), call.linear.grad_request())
        grad_input, grads = call.backward(grad, NormInput(*kept))
        return None, grad_input.view(*ctx.shape), *grads


class NormFunction(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any, norm: Norm, accumulate: bool, x: Tensor, *parameters: Tensor | None
    ) -> Tensor:
        output, kept = norm_forward(as_rows(x), norm, PLAIN)
        ctx.norm, ctx.accumulate = norm, accumulate
        ctx.save_for_backward(*kept, *parameters)
        return from_rows(output.values, x.shape)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Grads:
        kept = NormInput(*ctx.saved_tensors[:3])
        return None, None, *norm_grads(grad, kept, ctx.norm, ctx.accumulate)


class ResidualNormFunction(DirectFunction):
    """The norm of `x + branch`, and that sum as the next residual, whose gradient the norm's kernel
    then adds in."""

    @staticmethod
    def forward(
        ctx: Any,
        norm: Norm,
        accumulate: bool,
        x: Tensor,
        branch: Tensor | None,
        *parameters: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        addend = None if branch is None else as_rows(branch)
        output, kept = norm_forward(as_rows(x), norm, PLAIN, addend)
        ctx.norm, ctx.accumulate = norm, accumulate
        ctx.save_for_backward(*kept, *parameters)
        residual = x if branch is None else from_rows(kept.x, x.shape)
        return from_rows(output.values, x.shape), residual

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor, grad_residual: Tensor) -> Grads:
        kept = NormInput(*ctx.saved_tensors[:3])
        grad_input, *sums = norm_backward(as_rows(grad), kept, ctx.norm, as_rows(grad_residual))
        grad_input = grad_input.view(*grad.shape)
        grads = norm_parameter_grads(ctx.norm, sums, ctx.accumulate)
        return None, None, grad_input, grad_input if ctx.needs_input_grad[3] else None, *grads


class ActivationFunction(DirectFunction):
    """`activation(x + bias)`."""

    @staticmethod
    def forward(
        ctx: Any, activation: Activation, accumulate: bool, x: Tensor, bias: Tensor | None
    ) -> Tensor:
        rows, late_bias = as_rows(x), bias
        if bias is not None and bias.dtype != x.dtype:  # The sum then has the wider dtype.
            rows, late_bias = rows + bias, None
        output, kept = activation_forward(rows, activation, PLAIN, bias=late_bias)
        ctx.activation, ctx.accumulate, ctx.bias, ctx.shape = activation, accumulate, bias, x.shape
        save(ctx, *kept)
        return from_rows(output.values, x.shape)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Grads:
        request = Request(plain=True, column_sums=ctx.needs_input_grad[3])
        kept = ActivationInput(*saved(ctx))
        grad_input, _ = activation_backward(as_rows(grad), kept, ctx.activation, request)
        grad_bias = vector_grad(ctx.bias, grad_input.column_sums, ctx.accumulate)
        return None, None, grad_input.values.view(*ctx.shape), grad_bias


class RopeFunction(DirectFunction):
    """Rotates a [sequence, batch, heads, head_dim] tensor."""

    @staticmethod
    def forward(ctx: Any, rotation: Rotation, x: Tensor) -> Tensor:
        ctx.rotation = rotation
        return gather_heads([x.unsqueeze(2)], rotation, PLAIN).values.view(*x.shape).detach()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Grads:
        turned_back = gather_heads([grad.unsqueeze(2)], ctx.rotation, PLAIN, inverse=True)
        return None, turned_back.values.view(*grad.shape)
