"""What Megatron takes from Apex or TE for its optimizer step, on torch's multi-tensor kernels."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

STATE_DTYPES = (torch.float32, torch.bfloat16)
MASTER = "master_param"
# Narrow state is widened to FP32 for so many elements at a time, which bounds the memory for it.
ELEMENTS_AT_ONCE = 2**24


class FusedAdam(torch.optim.Optimizer):
    """Adam or AdamW with Apex's arguments and state: one step count for each parameter group.

    Args:
        exp_avg_dtype, exp_avg_sq_dtype: What the moments are kept in between steps; by default
            the dtype of the weights that are updated. With either, the arithmetic is in FP32.
        master_weights: Keeps an FP32 master of each parameter, which gets the rounded result.
        master_weight_dtype: FP16 asks for two bytes a master, so it turns the next one on.
        store_param_remainders: Keeps only the 16 bits of a master that its BF16 parameter lacks.
        use_decoupled_grad: Reads `decoupled_grad`, which unlike `grad` may have any dtype.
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
        return _joined(parameter, stored) if stored.dtype == torch.int16 else stored.float()

    @torch.no_grad()
    def set_scaled_state(self, parameter: Tensor, name: str, values: Tensor) -> None:
        """The inverse of `get_unscaled_state`. It leaves the parameter as it is."""
        stored = self.initialize_state(parameter)[name]
        values = values.to(stored.device)
        is_as_stored = values.dtype == stored.dtype == torch.int16
        if name == MASTER and parameter.dtype == torch.bfloat16 and not is_as_stored:
            values = _whole_master(parameter, values)
            if stored.dtype == torch.int16:
                values = _remainders(values, values.bfloat16())
        stored.copy_(values)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would cast all state to its parameter's dtype."""
        if not self._is_precision_aware:
            return super().load_state_dict(state_dict)
        super().load_state_dict({**state_dict, "state": {}})
        for own, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, key in zip(own["params"], saved["params"], strict=True):
                for name, values in state_dict["state"].get(key, {}).items():
                    if name in self.initialize_state(parameter):
                        self.set_scaled_state(parameter, name, values)
        return None

    @property
    def _is_precision_aware(self) -> bool:
        return self.master_weights or any(self._moment_dtypes.values())

    def _keeps_remainders(self, parameter: Tensor) -> bool:
        is_asked_for = self.master_weights and self.store_param_remainders
        return is_asked_for and parameter.dtype == torch.bfloat16

    def _grad_of(self, parameter: Tensor) -> Any:
        return getattr(parameter, "decoupled_grad" if self.use_decoupled_grad else "grad", None)

    def _step_group(self, group: dict[str, Any]) -> None:
        alike: dict[object, list[Tensor]] = {}
        for parameter in group["params"]:
            if self._grad_of(parameter) is not None:
                alike.setdefault((parameter.device, parameter.dtype), []).append(parameter)
        for parameters in alike.values():
            states = [self.initialize_state(parameter) for parameter in parameters]
            grads = [self._grad_of(parameter) for parameter in parameters]
            moments = [[state[name] for state in states] for name in self._moment_dtypes]
            masters = [[state[MASTER] for state in states]] if self.master_weights else []
            parameters, grads = _local(parameters), _local(grads)
            moments, masters = list(map(_local, moments)), list(map(_local, masters))
            step = parameters[0].new_full((), group["step"], dtype=torch.float32)
            if not self._is_precision_aware:
                grads = [grad.to(parameters[0].dtype) for grad in grads]
                self._update(group, step, parameters, grads, *moments)
                continue
            for chunk in _chunks([parameters, grads, *moments, *masters]):
                self._update_in_fp32(group, step, *chunk)

    def _update_in_fp32(
        self,
        group: dict[str, Any],
        step: Tensor,
        parameters: list[Tensor],
        grads: list[Tensor],
        exp_avgs: list[Tensor],
        exp_avg_sqs: list[Tensor],
        masters: list[Tensor] | None = None,
    ) -> None:
        sizes, whole = [len(piece) for piece in parameters], None
        if masters and masters[0].dtype == torch.int16:
            whole = _joined(torch.cat(parameters), torch.cat(masters))
        weights = _widened(masters or parameters) if whole is None else list(whole.split(sizes))
        first, second = _widened(exp_avgs), _widened(exp_avg_sqs)
        self._update(group, step, weights, _widened(grads), first, second)
        for stored, widened in ((exp_avgs, first), (exp_avg_sqs, second), (parameters, weights)):
            if stored is not widened:
                torch._foreach_copy_(stored, widened)
        if masters and whole is not None:
            torch._foreach_copy_(masters, _remainders(whole, whole.bfloat16()).split(sizes))

    def _update(self, group: dict[str, Any], step: Tensor, *tensors: list[Tensor]) -> None:
        weights, grads, exp_avgs, exp_avg_sqs = tensors
        (torch._fused_adamw_ if self.adam_w_mode else torch._fused_adam_)(
            weights,
            grads,
            exp_avgs,
            exp_avg_sqs,
            [],
            [step] * len(weights),
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )


def _local(tensors: list[Tensor]) -> list[Tensor]:
    """Under FSDP they are `DTensor`s, of which this rank updates its own shards."""
    if not hasattr(tensors[0], "to_local"):
        return tensors
    return [tensor.to_local() for tensor in tensors]  # type: ignore[attr-defined]


def _chunks(lists: Sequence[Sequence[Tensor]]) -> Iterator[list[list[Tensor]]]:
    """The lists again as flat views, cut alike into runs of `ELEMENTS_AT_ONCE` at the most."""
    rows: list[tuple[Tensor, ...]] = []
    held = 0
    for tensors in zip(*lists, strict=True):
        for row in zip(*(x.view(-1).split(ELEMENTS_AT_ONCE) for x in tensors), strict=True):
            if held + len(row[0]) > ELEMENTS_AT_ONCE:
                yield [list(column) for column in zip(*rows, strict=True)]
                rows, held = [], 0
            rows.append(row)
            held += len(row[0])
    yield [list(column) for column in zip(*rows, strict=True)]


def _widened(pieces: list[Tensor]) -> list[Tensor]:
    if all(piece.dtype == torch.float32 for piece in pieces):
        return pieces
    sizes = [len(piece) for piece in pieces]
    copies = list(pieces[0].new_empty(sum(sizes), dtype=torch.float32).split(sizes))
    torch._foreach_copy_(copies, pieces)
    return copies


def _joined(rounded: Tensor, remainders: Tensor) -> Tensor:
    """A remainder is the distance from a BF16 value to its master, in FP32's last places."""
    return rounded.detach().float().view(torch.int32).add_(remainders).view(torch.float32)


def _remainders(masters: Tensor, rounded: Tensor) -> Tensor:
    """A tie that was rounded towards zero is too far by one, so that master loses a last place."""
    distances = rounded.float().view(torch.int32).neg_().add_(masters.view(torch.int32))
    return distances.clamp_(max=2**15 - 1).to(torch.int16)


def _whole_master(parameter: Tensor, saved: Tensor) -> Tensor:
    """TE's checkpoints hold remainders, and loading one may have cast them to FP32. They are whole
    numbers that do not round to the parameter."""
    if saved.dtype == torch.int16:
        return _joined(parameter, saved)
    saved = saved.float()
    are_remainders = (saved == saved.round()).all() & (saved.bfloat16() != parameter).any()
    return torch.where(are_remainders, _joined(parameter, saved.to(torch.int16)), saved)


def l2_norm(tensors: Sequence[Tensor]) -> Tensor:
    """The norm of all the tensors' elements together, as an FP32 tensor of one element."""
    norms = torch._foreach_norm([tensor.detach() for tensor in tensors], 2, dtype=torch.float32)
    return torch.linalg.vector_norm(torch.stack(norms)).view(1)


def scale(sources: Sequence[Tensor], targets: Sequence[Tensor], factor: float | Tensor) -> None:
    """Sets each target to its source times `factor`, without reading a tensor `factor` back."""
    if not sources:
        return
    if any(source is not target for source, target in zip(sources, targets, strict=True)):
        torch._foreach_copy_(list(targets), list(sources))
    if isinstance(factor, Tensor):
        torch._foreach_mul_(list(targets), factor.reshape(()))
    elif factor != 1:
        torch._foreach_mul_(list(targets), factor)
