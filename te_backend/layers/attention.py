"""Scaled dot-product attention with grouped queries, on cuDNN where it can be."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from te_backend.layers.shapes import autocast
from te_backend.ops.checks import check_beside, check_float

type Kernel = Literal["cudnn", "flash", "efficient", "math"]

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


class Attention(nn.Module):
    """Attention from [sequence, batch, heads, width] tensors to [sequence, batch, heads * width].

    Keys and values may have fewer heads than queries; each then serves a group of queries.

    Args:
        causal: Lets position i see keys 0 to i only.
        dropout: The probability of dropping an attention weight in training.
        scale: Multiplies the scores; 1 / sqrt(width) by default.
        deterministic: Gives the same bits on every run, with a slower kernel. torch's own flag
            has the same effect.
    """

    def __init__(
        self,
        *,
        causal: bool = True,
        dropout: float = 0.0,
        scale: float | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__()
        if not 0 <= dropout < 1:
            raise ValueError(f"the attention dropout is {dropout}; choose 0 or more, and below 1")
        self.causal, self.dropout, self.scale = causal, dropout, scale
        self.deterministic = deterministic
        self._kernels: tuple[Kernel, ...] = ("cudnn", "flash", "efficient")  # best first

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._attend(query, key, value, self.causal)

    def extra_repr(self) -> str:
        return f"causal={self.causal}, dropout={self.dropout}"

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
        query, key, value = autocast(query, key, value)
        _check(query, key, value)
        q, k, v = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        dropout = self.dropout if self.training else 0.0
        if q.is_cuda:
            output = self._attend_on_gpu(q, k, v, causal, dropout)
        else:
            output = self._sdpa(q.float(), k.float(), v.float(), causal, dropout).to(q.dtype)
        return output.permute(2, 0, 1, 3).flatten(2)

    def _attend_on_gpu(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float
    ) -> Tensor:
        repeatable = self.deterministic or torch.are_deterministic_algorithms_enabled()
        if torch.compiler.is_compiling():  # tracing cannot ask, so torch picks from the list
            names = [name for name in self._kernels if not (repeatable and name == "cudnn")]
            names = [] if self.deterministic and not _torch_is_deterministic() else names
            with sdpa_kernel([BACKENDS[name] for name in (*names, "math")], set_priority=True):
                return self._sdpa(q, k, v, causal, dropout)

        kernel = _choose(self._kernels, q, k, v, causal, dropout, repeatable)
        self._report(kernel, repeatable)
        if kernel == "cudnn":  # called outright, since steering torch's choice is slow
            differentiated = torch.is_grad_enabled()
            return torch._scaled_dot_product_cudnn_attention(
                q, k, v, None, differentiated, dropout, causal, scale=self.scale
            )[0]
        if kernel == "efficient":
            k, v = _expand_groups(q, k, v)
        with sdpa_kernel(BACKENDS[kernel]):
            output = self._sdpa(q, k, v, causal, dropout)
        if repeatable and kernel != "math" and output.grad_fn is not None:
            _run_deterministically(output.grad_fn)
        return output

    def _report(self, kernel: Kernel, repeatable: bool) -> None:
        """For subclasses that tell the user which kernel runs."""

    def _sdpa(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float) -> Tensor:
        return F.scaled_dot_product_attention(
            q, k, v, None, dropout, causal, scale=self.scale, enable_gqa=q.shape[1] != k.shape[1]
        )


def _check(query: Tensor, key: Tensor, value: Tensor) -> None:
    check_float("the query", query)
    check_beside("the key", key, query)
    check_beside("the value", value, query)
    if not (
        query.dim() == key.dim() == value.dim() == 4
        and key.shape[:3] == value.shape[:3]
        and (query.shape[1], query.shape[3]) == (key.shape[1], key.shape[3])
        and key.shape[2] > 0
        and query.shape[2] % key.shape[2] == 0
    ):
        raise ValueError(
            f"attention got a query {tuple(query.shape)}, a key {tuple(key.shape)} and a value "
            f"{tuple(value.shape)}; pass [sequence, batch, heads, width] tensors, with a whole "
            "number of query heads for each key and value head"
        )


def _choose(
    kernels: tuple[Kernel, ...],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    dropout: float,
    repeatable: bool,
) -> Kernel:
    problem = cuda.SDPAParams(q, k, v, None, dropout, causal, q.shape[1] != k.shape[1])
    if "cudnn" in kernels and not repeatable and cuda.can_use_cudnn_attention(problem):
        return "cudnn"
    # torch pads other widths, which hides the kernel's node from `_run_deterministically`.
    reachable = not repeatable or q.shape[3] % 8 == 0
    if "flash" in kernels and reachable and cuda.can_use_flash_attention(problem):
        return "flash"
    if "efficient" in kernels:
        problem = cuda.SDPAParams(q, *_expand_groups(q, k, v), None, dropout, causal, False)
        if cuda.can_use_efficient_attention(problem):
            return "efficient"
    return "math"


def _expand_groups(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    repeats = q.shape[1] // k.shape[1]
    k, v = (x.unsqueeze(2).expand(-1, -1, repeats, -1, -1).flatten(1, 2) for x in (k, v))
    return k, v


def _torch_is_deterministic() -> bool:
    return (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )


def _run_deterministically(node: torch.autograd.graph.Node) -> None:
    """torch's backward kernels take their order from its global flag, so set that around them."""
    modes: list[int] = []

    def enter(_: object) -> None:
        modes.append(torch.get_deterministic_debug_mode())
        torch.set_deterministic_debug_mode("error")

    node.register_prehook(enter)
    node.register_hook(lambda *_: torch.set_deterministic_debug_mode(modes.pop()))
