"""What Megatron takes from Apex or TE for its optimizer step."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_backend.ops.adam import AdamStep, adam, adam_in_fp32, join_master, remainders_of
from te_backend.ops.deferred_grad import DeferredGrad, defer_clipping, norm_of_each
from te_backend.ops.master_adam import MasterUpdate, master_adam

STATE_DTYPES = (torch.float32, torch.bfloat16)
MASTER = "master_param"


class Destination(NamedTuple):
    """What Adam writes beside an FP32 master: its rounded weight, or its amax."""

    weight: Tensor | None = None
    amax: Tensor | None = None


class FusedAdam(torch.optim.Optimizer):
    """Adam or AdamW with Apex's arguments and state: one step count for each parameter group.

    Args:
        exp_avg_dtype, exp_avg_sq_dtype: What the moments are kept in between steps; by default
            the dtype of the weights that are updated. With either, the arithmetic is in FP32.
        master_weights: Keeps an FP32 master of each parameter, which gets the rounded result.
        master_weight_dtype: FP16 asks for two bytes a master, so it turns the next one on.
        store_param_remainders: Keeps only the 16 bits of a master that its BF16 parameter lacks.
        use_decoupled_grad: Reads `decoupled_grad`, which unlike `grad` may have any dtype.

    Attributes:
        destinations: By master, for the next step, which removes those that it has written.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        adam_w_mode: bool = True,
        capturable: bool = False,
        *,
        exp_avg_dtype: torch.dtype | None = None,
        exp_avg_sq_dtype: torch.dtype | None = None,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        store_param_remainders: bool = False,
        use_decoupled_grad: bool = False,
    ) -> None:
        if capturable:
            raise ValueError("te-backend's Adam cannot be captured; turn off optimizer_cuda_graph")
        self._moment_dtypes = {"exp_avg": exp_avg_dtype, "exp_avg_sq": exp_avg_sq_dtype}
        for name, dtype in self._moment_dtypes.items():
            if dtype not in (None, *STATE_DTYPES):
                raise ValueError(f"{name}_dtype is {dtype}; choose torch.float32 or torch.bfloat16")
        if master_weight_dtype not in (torch.float32, torch.float16):
            raise ValueError(
                f"master_weight_dtype is {master_weight_dtype}; choose torch.float32 or "
                "torch.float16"
            )
        store_param_remainders |= master_weight_dtype == torch.float16
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "bias_correction": True})
        self.adam_w_mode, self.use_decoupled_grad = adam_w_mode, use_decoupled_grad
        self.master_weights, self.store_param_remainders = master_weights, store_param_remainders
        self.destinations: dict[Tensor, Destination] = {}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            if group["params"]:
                group["step"] = int(group.get("step", 0)) + 1
                self._step_group(group)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for group in self.param_groups if self.use_decoupled_grad else ():
            for parameter in group["params"]:
                grad = self._grad_of(parameter)
                parameter.decoupled_grad = None if set_to_none or grad is None else grad.zero_()

    def initialize_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """The parameter's state, which is made if it has none."""
        state = self.state[parameter]
        if "exp_avg" not in state:
            default = torch.float32 if self.master_weights else parameter.dtype
            for name, dtype in self._moment_dtypes.items():
                state[name] = torch.zeros_like(parameter, dtype=dtype or default)
            self.reset_master(parameter)
        return state

    def reset_master(self, parameter: Tensor) -> None:
        """Starts the master anew from the parameter, after somebody else has written that."""
        if self._keeps_remainders(parameter):
            self.state[parameter][MASTER] = torch.zeros_like(parameter, dtype=torch.int16)
        elif self.master_weights:
            self.state[parameter][MASTER] = parameter.detach().to(torch.float32, copy=True)

    def get_unscaled_state(self, parameter: Tensor, name: str) -> Tensor:
        """In FP32, and a master whole, so that a checkpoint does not depend on how it is kept."""
        stored = self.state[parameter][name]
        return join_master(parameter, stored) if stored.dtype == torch.int16 else stored.float()

    @torch.no_grad()
    def set_scaled_state(self, parameter: Tensor, name: str, values: Tensor) -> None:
        """The inverse of `get_unscaled_state`. It leaves the parameter as it is."""
        stored = self.initialize_state(parameter)[name]
        values = values.to(stored.device)
        is_as_stored = values.dtype == stored.dtype == torch.int16
        if name == MASTER and parameter.dtype == torch.bfloat16 and not is_as_stored:
            values = _whole_master(parameter, values)
            if stored.dtype == torch.int16:
                values = remainders_of(values, values.bfloat16())
        stored.copy_(values)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would cast all state to its parameter's dtype."""
        if not self.is_precision_aware:
            return super().load_state_dict(state_dict)
        super().load_state_dict({**state_dict, "state": {}})
        for own, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, key in zip(own["params"], saved["params"], strict=True):
                for name, values in state_dict["state"].get(key, {}).items():
                    if name in self.initialize_state(parameter):
                        self.set_scaled_state(parameter, name, values)
        return None

    @property
    def is_precision_aware(self) -> bool:
        return self.master_weights or any(self._moment_dtypes.values())

    def _keeps_remainders(self, parameter: Tensor) -> bool:
        is_asked_for = self.master_weights and self.store_param_remainders
        return is_asked_for and parameter.dtype == torch.bfloat16

    def _grad_of(self, parameter: Tensor) -> Any:
        return getattr(parameter, "decoupled_grad" if self.use_decoupled_grad else "grad", None)

    def _step_group(self, group: dict[str, Any]) -> None:
        step = AdamStep(
            number=group["step"],
            lr=group["lr"],
            betas=group["betas"],
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            decoupled=self.adam_w_mode,
        )
        alike: dict[object, list[Tensor]] = {}
        masters = []
        for parameter in group["params"]:
            # An empty shard has no gradient, but a save needs all ranks' states in the same order.
            if hasattr(parameter, "to_local"):
                self.initialize_state(parameter)
            if (grad := self._grad_of(parameter)) is None:
                continue
            if self._is_plain_master(parameter, grad):
                masters.append(parameter)
            else:
                key = parameter.device, parameter.dtype, grad.dtype
                alike.setdefault(key, []).append(parameter)
        self._step_masters(step, masters)
        names = [*self._moment_dtypes, *([MASTER] if self.master_weights else [])]
        for parameters in alike.values():
            states = [self.initialize_state(parameter) for parameter in parameters]
            grads = [self._grad_of(parameter) for parameter in parameters]
            kept = ([state[name] for state in states] for name in names)
            update = adam_in_fp32 if self.is_precision_aware else adam
            update(step, *map(_local, (parameters, grads, *kept)))

    def _is_plain_master(self, parameter: Tensor, grad: Tensor) -> bool:
        """Whether it and its moments are contiguous FP32 tensors, and no `DTensor`s."""
        if self.is_precision_aware or type(parameter) not in (Tensor, torch.nn.Parameter):
            return False
        state = self.initialize_state(parameter)
        kept = parameter, state["exp_avg"], state["exp_avg_sq"]
        return grad.is_contiguous() and all(
            tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in kept
        )

    def _step_masters(self, step: AdamStep, masters: list[Tensor]) -> None:
        alike: dict[object, tuple[float, Tensor | None, list[MasterUpdate]]] = {}
        for master in masters:
            grad, unscale, clip = self._grad_of(master), 1.0, None
            if isinstance(grad, DeferredGrad):
                grad, unscale, clip = grad.hand_to_adam()
            state, (weight, amax) = self.state[master], self.destinations.pop(master, Destination())
            key = master.device, grad.dtype, getattr(weight, "dtype", None), unscale, id(clip)
            update = MasterUpdate(master, grad, state["exp_avg"], state["exp_avg_sq"], weight, amax)
            alike.setdefault(key, (unscale, clip, []))[2].append(update)
        for unscale, clip, updates in alike.values():
            master_adam(step, updates, unscale, clip)


def _local(tensors: list[Tensor]) -> list[Tensor]:
    """Under FSDP they are `DTensor`s, of which this rank updates its own shards."""
    if not hasattr(tensors[0], "to_local"):
        return tensors
    return [tensor.to_local() for tensor in tensors]  # type: ignore[attr-defined]


def _whole_master(parameter: Tensor, saved: Tensor) -> Tensor:
    """TE's checkpoints hold remainders, and loading one may have cast them to FP32. They are whole
    numbers that do not round to the parameter."""
    if saved.dtype == torch.int16:
        return join_master(parameter, saved)
    saved = saved.float()
    are_remainders = (saved == saved.round()).all() & (saved.bfloat16() != parameter).any()
    return torch.where(are_remainders, join_master(parameter, saved.to(torch.int16)), saved)


def l2_norm(tensors: Sequence[Tensor]) -> Tensor:
    """The norm of all the tensors' elements together, as an FP32 tensor of one element."""
    return torch.linalg.vector_norm(torch.stack(norm_of_each(tensors))).view(1)


def scale(sources: Sequence[Tensor], targets: Sequence[Tensor], factor: float | Tensor) -> None:
    """Sets each target to its source times `factor`, without reading a tensor `factor` back."""
    if any(source is not target for source, target in zip(sources, targets, strict=True)):
        torch._foreach_copy_(list(targets), list(sources))
    if not (targets := defer_clipping(targets, factor)):
        return
    if isinstance(factor, Tensor):
        torch._foreach_mul_(list(targets), factor.reshape(()))
    elif factor != 1:
        torch._foreach_mul_(list(targets), factor)
