"""The linear core: forward, input gradient and weight gradient, written once.

    output      = input @ weight.T
    grad_input  = grad @ weight
    grad_weight = grad.T @ input

The core never reads a plain activation of its own accord. It says which forms it wants, as a
`Request`, and whichever kernel produces the activation writes those. Tensor-parallel communication
goes through the core's `comms`, which may or may not overlap it with the GEMMs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from te_backend.fp8 import recipes, untracked_writes
from te_backend.fp8.delayed import AmaxHistory
from te_backend.fp8.recipes import DelayedScaling, Recipe
from te_backend.fp8.scale_choice import ScaleChoice, Scales
from te_backend.fp8.weight_audit import raise_after_backward
from te_backend.fp8.weight_cast import StackCast, WeightCast
from te_backend.fp8.weight_snapshot import WeightSnapshot
from te_backend.layers.delayed_grads import DelayedGrads
from te_backend.layers.gradients import main_grad_of, placeholder_grad, vector_grad
from te_backend.layers.handle import Handle
from te_backend.ops.gemm import BoundGemm, gemm
from te_backend.ops.operand import NOTHING, PLAIN, Operand, Request, Scaling
from te_backend.parallel.collectives import Pending, group_size, includes, largest_amax
from te_backend.parallel.tensor.comm import (
    PendingInput,
    ReadyInput,
    TensorParallelComm,
    TensorParallelComms,
)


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
        untracked_writes.start_counting()  # before DDP, or anybody else, takes an alias
        self.accumulate_main_grad = accumulate_main_grad
        self.deterministic = deterministic
        self.caches_weight = True
        self.is_fully_sharded = False  # whether FSDP gathers the weight anew for each pass
        self.recipe: Recipe | None = None
        self.weight_cast: WeightCast | None = None
        self.histories: tuple[AmaxHistory, ...] = ()  # of the input, then of the gradient
        self.scale_choice = ScaleChoice()
        self.delayed_grads = DelayedGrads()
        # It may call `set_recipe`, for an owner whose recipe is a setting that can change.
        self.recipe_source: Callable[[LinearCore], None] | None = None
        self.device, self._amax_group, self._groups = device, amax_group, groups
        self.call_kind: type[LinearCall] = LinearCall
        self.make_call: Callable[..., Any] = LinearCall  # statistics put in a subclass for a while
        self.handle = Handle(self)
        self.distribute(split=None, group=None, sequence_parallel=False)
        self.set_recipe(recipe)

    def set_recipe(self, recipe: Recipe | None) -> None:
        """Amax histories outlast the change, and calls that have begun keep the old recipe."""
        if recipe is not None and not isinstance(recipe, Recipe):
            raise TypeError(
                f"the recipe is {recipe!r}; pass DelayedScaling(), TensorwiseScaling(), "
                "BlockwiseScaling() or None"
            )
        self.recipe = recipe
        if recipe is None:
            self.weight_cast = None
        elif not self.weight_cast or self.weight_cast.scaling != recipes.weight_scaling(recipe):
            kind = WeightCast if self._groups is None else StackCast
            self.weight_cast = kind(recipes.weight_scaling(recipe))
        if isinstance(recipe, DelayedScaling) and not self.histories:
            slots = self._groups or 1
            self.histories = tuple(AmaxHistory(recipe, self._amax_group, slots) for _ in range(2))
        elif isinstance(recipe, DelayedScaling):
            self.histories = tuple(history.under(recipe) for history in self.histories)
        self.move(self.device)

    def refresh_recipe(self) -> None:
        if self.recipe_source:
            self.recipe_source(self)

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
            self.comms = TensorParallelComms(*[TensorParallelComm(group, sequence_parallel)] * 3)
        # Ranks cast their own tokens with one scale. Histories that differ could not give it.
        shares_amax = bool(group and includes(self._amax_group, group))
        self.must_measure = bool(group and sequence_parallel and not shares_amax)
        # The ranks that each see a part of the input, and whose histories take the largest amax.
        has_parts = shares_amax if split == "row" else sequence_parallel
        self.input_amax_group = group if has_parts else None

    def begin_step(self, snapshot: WeightSnapshot | None, microbatches: int | None) -> None:
        self.refresh_recipe()
        if self.weight_cast:
            untracked_writes.start_counting()  # A layer that was unpickled has not been built here.
            may_watch = bool(self.histories) and not self.is_fully_sharded
            self.scale_choice.begin_step(snapshot if may_watch else None)
            self.weight_cast.begin_step(microbatches)

    def move(self, device: torch.device) -> None:
        self.device = device
        if self.weight_cast:
            self.weight_cast.move(device)
        for history in self.histories:
            history.move(device)
        self.scale_choice.move(device)

    def reset(self) -> None:
        """Drops what was learnt from weights that have been replaced."""
        if self.weight_cast:
            self.weight_cast.invalidate()
        for history in self.histories:
            history.reset()
        self.scale_choice.reset()


def is_training_pass(training: bool) -> bool:
    """As against evaluation or scoring. A checkpoint's first pass has gradients off, but trains.

    It runs inside an autograd function, where torch turns forward-mode gradients off as well.
    """
    if not training or torch.is_grad_enabled():
        return training
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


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
        core.refresh_recipe()
        if core.device != weight.device:  # the parameter was replaced, not moved
            core.move(weight.device)
        self.core, self.weight, self.bias = core, weight, bias
        self.parameters = (weight, bias)
        self.recipe = recipe = core.recipe
        self.histories, self._weight_cast = core.histories, core.weight_cast
        differentiated = torch.is_grad_enabled()
        self.needs_weight_grad = differentiated and (weight.requires_grad or learns)
        self.fp8_wgrad = bool(self.needs_weight_grad and recipe and recipe.fp8_wgrad)
        self.accumulate_main_grad = core.accumulate_main_grad
        self._fast_forward = recipe is not None and recipe.fast_forward
        self._fast_backward = recipe is not None and recipe.fast_backward
        trains = is_training_pass(training)
        self._reuses_weight = trains and core.caches_weight
        if self._weight_cast and not trains:  # weights are often swapped in for it, and out again
            self._weight_cast.invalidate()
        self._scales, self._records = Scales.MEASURED, training and differentiated
        if isinstance(recipe, DelayedScaling):
            self._choose_scales(trains)
        self._delayed = training and self._scales is Scales.HISTORY
        self._gathers_input = core.gathered_shards > 1
        self._gathers_grad = core.scattered_shards > 1
        self._input_scaling: Scaling | None = None

    def _choose_scales(self, trains: bool) -> None:
        core, history = self.core, self.histories[0]
        history.wait_for_amax()
        # Nobody may end this step before it is scored. The ranks that run the pass together then
        # reduce its amax here, whatever each of them chooses.
        is_unreduced = history.is_pending and not (trains or core.scale_choice.will_be_ended)
        group = core.input_amax_group if is_unreduced else None
        gathers = core.gathered_shards > 1
        # Ranks that gather must end a step together, whatever one of them does to its shard.
        must_agree = gathers or (core.scattered_shards > 1 and trains)
        self._scales = core.scale_choice.of_pass(
            self._watched_weights(),
            trains=trains,
            may_watch=bool(group) or not (must_agree or core.is_fully_sharded),
            # Each rank would gather bytes that were made with a scale of its own.
            ranks_agree=not gathers or core.must_measure or history.is_reduced or bool(group),
        )
        if self._scales is Scales.NEXT:
            history.catch_up()
        self._recorded = history.recorded
        if group:
            # An amax of zero changes no scale, so it stands for a step that is not over.
            self._recorded = history.recorded * (self._scales is Scales.NEXT)
            largest_amax(self._recorded, group).wait()
            if self._scales is Scales.HISTORY:
                self._scales = Scales.NEXT

    def _watched_weights(self) -> Sequence[Tensor]:
        """Where nobody announces steps, a change of these tells that one has ended."""
        return (self.weight,)

    # Forward

    def input_request(self, keep_transposed: bool = False) -> Request:
        """With `keep_transposed`, also the FP8 form that the weight gradient reads, if any."""
        if self._gathers_input:
            return PLAIN
        return self._whole_input_request(keep_transposed and self.fp8_wgrad)

    def forward(self, x: Operand) -> Tensor:
        if not self._gathers_input:
            return self._output(ReadyInput(x))
        request = self._whole_input_request(transposed=False)
        return self._output(self.core.comms.forward.all_gather(x.values, request))

    def take_intermediate(self) -> Tensor | None:
        """What an adapter made in `forward`, for the caller to save where autograd sees it."""
        return None

    # Backward

    def restore_intermediate(self, intermediate: Tensor | None) -> None:
        """Gives back what `take_intermediate` returned."""

    def backward(
        self, grad: Operand, x: Operand, needs_input_grad: bool = True
    ) -> tuple[Tensor | None, ...]:
        """The gradients of input, weight and bias. `grad` and `x` answer the two requests."""
        whole_grad, whole_input = self.receive_grad(grad), self.receive_input(x)
        pending = self.input_grad(whole_grad) if needs_input_grad else None
        grads = self.parameter_grads(grad, whole_grad, whole_input)
        return pending and pending.wait(), *grads

    def grad_request(self, needs_input_grad: bool = True) -> Request:
        """The forms of the output's gradient to pass to `receive_grad` and `bias_grad`."""
        sums = self.bias is not None and self.bias.requires_grad
        if self._gathers_grad:
            return Request(plain=True, column_sums=sums)
        return self._whole_grad_request(needs_input_grad, sums)

    def receive_grad(self, grad: Operand) -> PendingInput:
        if not self._gathers_grad:
            return ReadyInput(grad)
        request = self._whole_grad_request(needs_input_grad=True, sums=False)
        return self.core.comms.backward_gather.all_gather(grad.values, request)

    def rebuild_request(self) -> Request:
        """The forms of the input to pass to `receive_input`, scaled as they were in forward."""
        if not self.needs_weight_grad:
            return NOTHING
        return PLAIN if self._gathers_input else self._whole_rebuild_request()

    def receive_input(self, x: Operand) -> PendingInput:
        """Where it comes before `input_grad`, the all-gather goes on beside that GEMM."""
        if not (self._gathers_input and self.needs_weight_grad):
            return ReadyInput(x)
        return self.core.comms.backward_gather.all_gather(x.values, self._whole_rebuild_request())

    def input_grad(self, grad: PendingInput) -> Pending:
        """Its reduction over ranks goes on beside whatever comes before `wait`."""
        core = self.core
        product = self._bound_gemm(transposed=True, bias=None, fast=self._fast_backward)
        if core.input_group:
            return core.comms.backward_sum.matmul_reduce(grad.wait().matrix(), product)
        return Pending(grad.matmul(product))

    def parameter_grads(
        self, grad: Operand, whole_grad: PendingInput, x: PendingInput
    ) -> tuple[Tensor | None, ...]:
        return self.weight_grad(whole_grad, x), self.bias_grad(grad)

    def weight_grad(self, grad: PendingInput, x: PendingInput) -> Tensor | None:
        if self.needs_weight_grad and self._scales is not Scales.MEASURED and not self._records:
            self.core.scale_choice.note_unrecorded_weight_grad()
        raise_after_backward()  # The input may need no gradient, and the copy then goes unused.
        whole_grad = grad.wait()  # even if unused: an all-gather that has begun must end
        return self._weight_product(whole_grad, x.wait()) if self.needs_weight_grad else None

    def bias_grad(self, grad: Operand) -> Tensor | None:
        return vector_grad(self.bias, grad.column_sums, self.accumulate_main_grad)

    # The GEMMs themselves

    def _output(self, x: PendingInput) -> Tensor:
        core = self.core
        bias = None if core.output_group else self.bias
        product = self._bound_gemm(transposed=False, bias=bias, fast=self._fast_forward)
        if core.output_group:
            output = core.comms.forward.matmul_reduce(x.wait().matrix(), product).wait()
            if self.bias is not None:
                output += self.bias
        else:
            output = x.matmul(product)
        self._input_scaling = x.scaling()
        is_frozen = self._delayed and self._records and not self.needs_weight_grad
        if is_frozen and (board := self.histories[0].board):
            board.post_after_frozen_forward()
        return output

    def _bound_gemm(self, *, transposed: bool, bias: Tensor | None, fast: bool) -> BoundGemm:
        matrix = self._weight_matrix(transposed)
        return BoundGemm(
            matrix,
            self.weight.dtype,
            bias,
            fast_accumulation=fast,
            deterministic=self.core.deterministic,
        )

    def _weight_matrix(self, transposed: bool) -> Any:
        weight = self.weight
        forms = self._fp8_weight(weight, transposed) if self.recipe else Operand(weight)
        return forms.matrix_t() if transposed else forms.matrix()

    def _fp8_weight(self, weight: Any, transposed: bool) -> Operand:
        cast = self._weight_cast
        assert cast is not None
        cast.has_learnt |= self.needs_weight_grad
        reuses = self._reuses_weight
        if reuses and (kept := cast.if_unchanged(weight)):
            return kept
        if self.core.caches_weight and (kept := cast.of_resting(weight, transposed, reuses)):
            return kept
        return (cast.of if reuses else cast.afresh)(weight, transposed)

    def _weight_product(self, grad: Operand, x: Operand) -> Tensor | None:
        main_grad = main_grad_of(self.weight, self.accumulate_main_grad)
        product = partial(
            gemm,
            grad.matrix_t(),
            x.matrix_t(),
            self.weight.dtype if main_grad is None else main_grad.dtype,
            out=main_grad,
            accumulate=True,
            fast_accumulation=self._fast_backward,
            deterministic=self.core.deterministic,
        )
        if main_grad is None:
            return product()
        self.core.delayed_grads.submit(product)
        return placeholder_grad(self.weight)

    # What the GEMMs read, once any gathering is done

    def _whole_input_request(self, transposed: bool) -> Request:
        recipe = self.recipe
        if recipe is None:
            return PLAIN
        scaling = recipes.input_scaling(recipe)
        if self._scales is Scales.HISTORY:
            scaling = self.histories[0].scaling(scaling, self._records, self.core.must_measure)
        elif self._scales is Scales.NEXT:
            scaling = self.histories[0].next_scaling(scaling, self._recorded)
        return Request(rowwise=True, transposed=transposed, scaling=scaling)

    def _whole_rebuild_request(self) -> Request:
        if not self.fp8_wgrad:
            return PLAIN
        scaling = self._input_scaling or self._whole_input_request(transposed=True).scaling
        return Request(transposed=True, scaling=scaling)

    def _whole_grad_request(self, needs_input_grad: bool, sums: bool) -> Request:
        recipe = self.recipe
        if recipe is None:
            return Request(plain=True, column_sums=sums)
        scaling = recipes.gradient_scaling(recipe)
        if self._delayed:
            scaling = self.histories[1].scaling(
                scaling, record=True, must_measure=self.core.must_measure
            )
        plain = self.needs_weight_grad and not self.fp8_wgrad
        return Request(
            plain=plain,
            rowwise=needs_input_grad,
            transposed=self.fp8_wgrad,
            column_sums=sums,
            scaling=scaling,
        )
