"""What Megatron takes from Apex or TE for its optimizer step, on torch's multi-tensor kernels."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


class FusedAdam(torch.optim.Optimizer):
    """Adam or AdamW with Apex's arguments and state: one step count for each parameter group."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        adam_w_mode: bool = True,
        capturable: bool = False,
    ) -> None:
        if capturable:
            raise ValueError("te-backend's Adam cannot be captured; turn off optimizer_cuda_graph")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "bias_correction": True})
        self.adam_w_mode = adam_w_mode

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

    def _step_group(self, group: dict[str, Any]) -> None:
        alike: dict[object, list[Tensor]] = {}
        for parameter in group["params"]:
            if parameter.grad is not None:
                alike.setdefault((parameter.device, parameter.dtype), []).append(parameter)
        update = torch._fused_adamw_ if self.adam_w_mode else torch._fused_adam_
        for parameters in alike.values():
            states = [self._state_of(parameter) for parameter in parameters]
            step = parameters[0].new_full((), group["step"], dtype=torch.float32)
            update(
                parameters,
                [parameter.grad.to(parameter.dtype) for parameter in parameters],  # type: ignore[union-attr]
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                [step] * len(parameters),
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
            )

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        state = self.state[parameter]
        if "exp_avg" not in state:
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        return state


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
