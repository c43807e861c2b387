"""The heads of multi-latent attention: RoPE alone, and as one autograd node with a projection.

In such a node, the kernel that takes a gradient back through RoPE writes FP8 for the GEMMs. Both
ways give the same bits.
"""

from typing import Any

from torch import Tensor

from te_backend.layers.dense.functions import (
    NormLinearCall,
    linear_forward,
    rebuilt_input,
    save,
    saved,
)
from te_backend.layers.dense.linear import Linear, NormLinear
from te_backend.layers.differentiation import DirectFunction, Grads, first_order_only
from te_backend.layers.shapes import as_rows, check_input
from te_backend.ops.latent_rope import (
    LatentRotation,
    rotate_queries,
    rotate_queries_backward,
    split_keys,
    split_keys_backward,
)
from te_backend.ops.norm import NormInput
from te_backend.ops.operand import PLAIN, Operand, Request


def project_queries(layer: Linear, x: Tensor, heads: int, rotation: LatentRotation) -> Tensor:
    """`RotateQueries` of `layer(x)`, for an input [sequence, batch, features]."""
    projection = _Projection(layer, x, heads)
    return _ProjectQueries.apply(projection, rotation, x, *projection.parameters)


def project_keys(
    layer: Linear, x: Tensor, shared: Tensor, heads: int, value_dim: int, rotation: LatentRotation
) -> tuple[Tensor, Tensor]:
    """`SplitKeys` of `layer(x)`, for an input [sequence, batch, features]."""
    projection = _Projection(layer, x, heads)
    return _ProjectKeys.apply(projection, rotation, value_dim, shared, x, *projection.parameters)


class RotateQueries(DirectFunction):
    @staticmethod
    def forward(ctx: Any, rotation: LatentRotation, queries: Tensor) -> Tensor:
        ctx.rotation = rotation
        return rotate_queries(queries, rotation, may_overwrite=False).detach()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return None, rotate_queries_backward(grad, ctx.rotation, PLAIN).values.view(*grad.shape)


class SplitKeys(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any, rotation: LatentRotation, value_dim: int, shared: Tensor, packed: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.rotation, ctx.shape = rotation, packed.shape
        keys, values = split_keys(packed, shared, value_dim, rotation)
        return keys.detach(), values.detach()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_keys: Tensor, grad_values: Tensor) -> Grads:
        grad, grad_shared = split_keys_backward(grad_keys, grad_values, ctx.rotation, PLAIN)
        return None, None, grad_shared, grad.values.view(*ctx.shape)


class _Projection:
    """One call of a linear layer, with or without a norm, whose output is divided into heads."""

    def __init__(self, layer: Linear, x: Tensor, heads: int) -> None:
        check_input(x, layer.weight)
        self.normed: NormLinearCall | None = None
        self.linear = layer._call()
        if isinstance(layer, NormLinear):
            self.normed = NormLinearCall(layer._norm(), self.linear)
        self.parameters = (self.normed or self.linear).parameters
        self.needs_input_grad = x.requires_grad or self.normed is not None
        self.keeps_input, self.shape, self.heads = layer._keeps_input, x.shape, heads

    def forward(self, ctx: Any, x: Tensor) -> Tensor:
        if self.normed:
            output, of_norm = self.normed.forward(as_rows(x))
            save(ctx, *of_norm, *self.parameters)
        else:
            output, kept = linear_forward(self.linear, as_rows(x), self.keeps_input)
            save(ctx, kept, self.linear.weight)
        sequence = len(x) * self.linear.core.gathered_shards
        return output.view(sequence, x.shape[1], self.heads, output.shape[1] // self.heads)

    def grad_request(self) -> Request:
        return self.linear.grad_request(self.needs_input_grad)

    def backward(self, ctx: Any, grad: Operand) -> Grads:
        """The gradients of the input and of `parameters`."""
        kept = saved(ctx)
        if self.normed:
            grad_rows, of_parameters = self.normed.backward(grad, NormInput(*kept[:3]))
            return grad_rows.view(self.shape), *of_parameters
        x = rebuilt_input(self.linear, kept[0])
        grad_input, *grads = self.linear.backward(grad, x, self.needs_input_grad)
        return None if grad_input is None else grad_input.view(self.shape), *grads


class _ProjectQueries(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any,
        projection: _Projection,
        rotation: LatentRotation,
        x: Tensor,
        *parameters: Tensor | None,
    ) -> Tensor:
        ctx.projection, ctx.rotation = projection, rotation
        return rotate_queries(projection.forward(ctx, x), rotation, may_overwrite=True).detach()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_queries: Tensor) -> Grads:
        grad = rotate_queries_backward(grad_queries, ctx.rotation, ctx.projection.grad_request())
        return None, None, *ctx.projection.backward(ctx, grad)


class _ProjectKeys(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any,
        projection: _Projection,
        rotation: LatentRotation,
        value_dim: int,
        shared: Tensor,
        x: Tensor,
        *parameters: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.projection, ctx.rotation = projection, rotation
        keys, values = split_keys(projection.forward(ctx, x), shared, value_dim, rotation)
        return keys.detach(), values.detach()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_keys: Tensor, grad_values: Tensor) -> Grads:
        request = ctx.projection.grad_request()
        grad, grad_shared = split_keys_backward(grad_keys, grad_values, ctx.rotation, request)
        return None, None, None, grad_shared, *ctx.projection.backward(ctx, grad)
