"""The linear core: forward, input gradient and weight gradient, written once.

    output      = input @ weight.T
    grad_input  = grad @ weight
    grad_weight = grad.T @ input

The core never reads a plain activation of its own accord. It says which forms it wants, as a
`Request`, and whichever kernel produces the activation writes those. What crosses ranks goes by the
core's `routes`, which may or may not overlap it with the GEMMs.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from te_backend.fp8 import optimizer_steps, recipes
from te_backend.fp8.delayed import AmaxHistory
from te_backend.fp8.recipes import DelayedScaling, Recipe
from te_backend.fp8.weight_cast import StackCast, WeightCast
from te_backend.layers.gradients import main_grad_of, placeholder_grad, vector_grad
from te_backend.layers.handle import Handle
from te_backend.ops.gemm import Product, gemm
from te_backend.ops.operand import NOTHING, PLAIN, Operand, Request, Scaling
from te_backend.parallel.collectives import Pending, group_size, includes
from te_backend.parallel.routes import Arrived, Arriving, Route, Routes


class LinearCore:
    """The settings of one linear layer, and the FP8 state that it keeps between calls."""

    def __init__(
        self,
        recipe: Recipe | None,
        device: torch.device,
        *,
        amax_group: dist.ProcessGroup | None = None,
        accumulate_main_grad: bool = False,
        deterministic: bool = False,
        groups: int | None = None,
    ) -> None:
        """With `groups`, the layer has that many weights, and as many of each scale."""
        if recipe is not None and not isinstance(recipe, Recipe):
            raise TypeError(
                f"the recipe is {recipe!r}; pass DelayedScaling(), TensorwiseScaling(), "
                "BlockwiseScaling() or None"
            )
        self.recipe = recipe
        self.accumulate_main_grad = accumulate_main_grad
        self.deterministic = deterministic
        kind = WeightCast if groups is None else StackCast
        self.weight_cast = kind(recipes.weight_scaling(recipe)) if recipe else None
        self.histories: tuple[AmaxHistory, ...] = ()  # of the input, then of the gradient
        if isinstance(recipe, DelayedScaling):
            self.histories = tuple(AmaxHistory(recipe, amax_group, groups or 1) for _ in range(2))
        self.announced_step: int | None = None
        self.call_kind: type[LinearCall] = LinearCall
        self.make_call: Callable[..., Any] = LinearCall  # statistics put in a subclass for a while
        self.handle = Handle(self)
        self.distribute(None, None, False)
        self.move(device)

    def distribute(
        self,
        split: Literal["column", "row"] | None,
        group: dist.ProcessGroup | None,
        sequence_parallel: bool,
    ) -> None:
        group = group if group_size(group) > 1 else None
        # The ranks that each hold a part of the output's sum, and of the input gradient's.
        self.output_group = group if split == "row" else None
        self.input_group = group if split == "column" else None
        self.gathered_shards = group_size(self.input_group) if sequence_parallel else 1
        self.scattered_shards = group_size(self.output_group) if sequence_parallel else 1
        if group is not None:
            self.routes = Routes(*[Route(group, sequence_parallel)] * 3)
        # Ranks cast their own tokens with one scale. Histories that differ could not give it.
        self.must_measure = bool(
            self.histories
            and group
            and sequence_parallel
            and not includes(self.histories[0].group, group)
        )

    def begin_step(self) -> None:
        if self.weight_cast:
            optimizer_steps.start_counting()
            self.announced_step = optimizer_steps.count
            self.weight_cast.begin_step()

    def move(self, device: torch.device) -> None:
        self.device = device
        if self.weight_cast:
            self.weight_cast.move(device)
        for history in self.histories:
            history.move(device)

    def forget(self) -> None:
        """Drops what was learnt from weights that have been replaced."""
        if self.weight_cast:
            self.weight_cast.expire()
        for history in self.histories:
            history.forget()


class LinearCall:
    """One forward pass and its backward pass. Made before autograd turns gradient mode off."""

    def __init__(
        self,
        core: LinearCore,
        weight: Tensor,
        bias: Tensor | None,
        training: bool,
        learns: bool = False,
    ) -> None:
        """`learns` stands in for `weight.requires_grad` where that flag has been stripped."""
        if core.device != weight.device:  # the parameter was replaced, not moved
            core.move(weight.device)
        if core.histories:
            core.histories[0].settle()
        self.core, self.weight, self.bias = core, weight, bias
        differentiated = torch.is_grad_enabled()
        self.needs_weight_grad = differentiated and (weight.requires_grad or learns)
        self.fp8_wgrad = bool(self.needs_weight_grad and core.recipe and core.recipe.fp8_wgrad)
        self.accumulate_main_grad = core.accumulate_main_grad
        # Evaluation scales by what it sees and leaves the histories alone. So does a step that
        # nobody announced, since its scales would be stale.
        announced = core.announced_step == optimizer_steps.count
        self._delayed = training and announced and bool(core.histories)
        self._fast_backward = core.recipe is not None and core.recipe.fast_backward
        self._records = differentiated
        self._gathers_input = core.gathered_shards > 1
        self._gathers_grad = core.scattered_shards > 1
        self._input_scaling: Scaling | None = None

    # Forward

    def input_request(self, keep_transposed: bool = False) -> Request:
        """With `keep_transposed`, also the FP8 form that the weight gradient reads, if any."""
        if self._gathers_input:
            return PLAIN
        return self._whole_input_request(keep_transposed and self.fp8_wgrad)

    def forward(self, x: Operand) -> Tensor:
        if not self._gathers_input:
            return self._output(Arrived(x))
        request = self._whole_input_request(False)
        return self._output(self.core.routes.forward.gather(x.values, request))

    # Backward

    def backward(
        self, grad: Operand, x: Operand, needs_input_grad: bool = True
    ) -> tuple[Tensor | None, ...]:
        """The gradients of input, weight and bias. `grad` and `x` answer the two requests."""
        whole_grad, whole_input = self.receive_grad(grad), self.receive_input(x)
        pending = self.input_grad(whole_grad) if needs_input_grad else None
        grads = self.weight_grad(whole_grad, whole_input), self.bias_grad(grad)
        return pending and pending.wait(), *grads

    def grad_request(self, needs_input_grad: bool = True) -> Request:
        """The forms of the output's gradient to pass to `receive_grad` and `bias_grad`."""
        sums = self.bias is not None and self.bias.requires_grad
        if self._gathers_grad:
            return Request(plain=True, column_sums=sums)
        return self._whole_grad_request(needs_input_grad, sums)

    def receive_grad(self, grad: Operand) -> Arriving:
        if not self._gathers_grad:
            return Arrived(grad)
        request = self._whole_grad_request(needs_input_grad=True, sums=False)
        return self.core.routes.backward_gather.gather(grad.values, request)

    def rebuild_request(self) -> Request:
        """The forms of the input to pass to `receive_input`, scaled as they were in forward."""
        if not self.needs_weight_grad:
            return NOTHING
        return PLAIN if self._gathers_input else self._whole_rebuild_request()

    def receive_input(self, x: Operand) -> Arriving:
        """Where it comes before `input_grad`, the gather goes on beside that GEMM."""
        if not (self._gathers_input and self.needs_weight_grad):
            return Arrived(x)
        return self.core.routes.backward_gather.gather(x.values, self._whole_rebuild_request())

    def input_grad(self, grad: Arriving) -> Pending:
        """Its sum over ranks goes on beside whatever comes before `wait`."""
        core, product = self.core, self._product(True, None, self._fast_backward)
        if core.input_group:
            return core.routes.backward_sum.sum(grad.wait().matrix(), product)
        return Pending(grad.times(product))

    def weight_grad(self, grad: Arriving, x: Arriving) -> Tensor | None:
        whole_grad = grad.wait()  # even if unused: a gather that has begun must end
        return self._weight_product(whole_grad, x.wait()) if self.needs_weight_grad else None

    def bias_grad(self, grad: Operand) -> Tensor | None:
        return vector_grad(self.bias, grad.column_sums, self.accumulate_main_grad)

    # The GEMMs themselves

    def _output(self, x: Arriving) -> Tensor:
        core = self.core
        product = self._product(False, None if core.output_group else self.bias, fast=True)
        if core.output_group:
            output = core.routes.forward.sum(x.wait().matrix(), product).wait()
            if self.bias is not None:
                output += self.bias
        else:
            output = x.times(product)
        self._input_scaling = x.scaling()
        return output

    def _product(self, transposed: bool, bias: Tensor | None, fast: bool) -> Product:
        matrix = self._weight_matrix(transposed)
        return Product(matrix, self.weight.dtype, bias, fast, self.core.deterministic)

    def _weight_matrix(self, transposed: bool) -> Any:
        cast, weight = self.core.weight_cast, self.weight
        forms = cast.of(weight, transposed) if cast else Operand(weight)
        return forms.matrix_t() if transposed else forms.matrix()

    def _weight_product(self, grad: Operand, x: Operand) -> Tensor | None:
        main_grad = main_grad_of(self.weight, self.accumulate_main_grad)
        result = gemm(
            grad.matrix_t(),
            x.matrix_t(),
            self.weight.dtype if main_grad is None else main_grad.dtype,
            out=main_grad,
            accumulate=True,
            fast_accumulation=self._fast_backward,
            deterministic=self.core.deterministic,
        )
        return result if main_grad is None else placeholder_grad(self.weight)

    # What the GEMMs read, once any gathering is done

    def _whole_input_request(self, transposed: bool) -> Request:
        recipe = self.core.recipe
        if recipe is None:
            return PLAIN
        scaling = recipes.input_scaling(recipe)
        if self._delayed:
            scaling = self.core.histories[0].scaling(scaling, self._records, self.core.must_measure)
        return Request(False, True, transposed, False, scaling)

    def _whole_rebuild_request(self) -> Request:
        if not self.fp8_wgrad:
            return PLAIN
        scaling = self._input_scaling or self._whole_input_request(True).scaling
        return Request(transposed=True, scaling=scaling)

    def _whole_grad_request(self, needs_input_grad: bool, sums: bool) -> Request:
        recipe = self.core.recipe
        if recipe is None:
            return Request(plain=True, column_sums=sums)
        scaling = recipes.gradient_scaling(recipe)
        if self._delayed:
            scaling = self.core.histories[1].scaling(scaling, True, self.core.must_measure)
        plain = self.needs_weight_grad and not self.fp8_wgrad
        return Request(plain, needs_input_grad, self.fp8_wgrad, sums, scaling)
