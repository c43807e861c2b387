"""Scaled dot-product attention: its masks and layouts, and its split across ranks."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from te_backend.attention import checks, traced
from te_backend.attention.choice import Choice, through_torch
from te_backend.attention.packing import Packing
from te_backend.attention.problem import Problem
from te_backend.layers.attention import layouts as layouts
from te_backend.layers.attention.layouts import CpCommType, Paddings, Subgroups
from te_backend.layers.shapes import autocast
from te_backend.parallel.collectives import group_size

Packings = tuple[Packing, Packing]  # of queries, and of keys

EXCHANGES = ("p2p", "all_gather", "a2a", "a2a+p2p")


class Attention(nn.Module):
    """Attention from [sequence, batch, heads, head_dim] to [sequence, batch, heads * head_dim].

    Keys and values may have fewer heads than queries; each then serves a group of queries. Values
    may have a head dimension of their own. A query that sees no key gives zeros. After an eager
    call, `kernel` names what ran: "fp8", "flash4", "cudnn", "flash" or "tiled".

    Args:
        causal: Lets position i see keys 0 to i only.
        dropout: The probability of dropping an attention weight in training.
        scale: Multiplies the scores; 1 / sqrt(head_dim) by default.
        deterministic: Gives the same bits on every run, with a slower kernel. torch's own flag
            has the same effect.
        window: How many keys a query sees before its own, and after it; -1 is all.
        bottom_right: Where there are more keys than queries, as with a cache, the last key is the
            last query's own. Otherwise the first is the first's.
        group: Ranks that share each sequence, in Megatron's layout: of 2n chunks, rank r passes
            chunks r and 2n - 1 - r.
        exchange: How they meet: "p2p" passes keys round a ring, "all_gather" gathers them, and
            "a2a" trades tokens for heads. A window takes the first of these that can serve it,
            and a mask takes "all_gather". "a2a+p2p" needs `subgroups`.
        subgroups: The run of consecutive ranks of `group` with which this one trades tokens for
            heads, and the ring of ranks that have its place in each run.
        softcap: Turns each scaled score into `softcap * tanh(score / softcap)`, before any bias.
            The "flash" kernel lacks it.
        fp8: Computes forward and backward in FP8, on Hopper and on the CPU. A case that the FP8
            kernel does not take keeps the inputs' dtype, and rank 0 says why.
    """

    def __init__(
        self,
        *,
        causal: bool = True,
        dropout: float = 0.0,
        scale: float | None = None,
        deterministic: bool = False,
        window: tuple[int, int] = (-1, -1),
        bottom_right: bool = False,
        group: dist.ProcessGroup | None = None,
        exchange: CpCommType = "p2p",
        subgroups: Subgroups | None = None,
        softcap: float | None = None,
        fp8: bool = False,
    ) -> None:
        super().__init__()
        if not 0 <= dropout < 1:
            raise ValueError(f"the attention dropout is {dropout}; choose 0 or more, and below 1")
        if len(window) != 2 or not all(isinstance(side, int) and side >= -1 for side in window):
            raise ValueError(f"the window is {window}; give two counts of keys, or -1 for all")
        if scale is not None and not math.isfinite(scale):
            raise ValueError(f"the attention scale is {scale}; give a finite number, or None")
        if exchange not in EXCHANGES:
            raise ValueError(f"the exchange is {exchange!r}; choose one of {', '.join(EXCHANGES)}")
        if softcap is not None and not 0 < softcap < math.inf:
            raise ValueError(f"the soft cap is {softcap}; give a finite number above 0, or None")
        self.causal, self.dropout, self.scale = causal, dropout, scale
        self.deterministic, self.window, self.bottom_right = deterministic, window, bottom_right
        self.group, self.exchange, self.subgroups = group, exchange, subgroups
        self.softcap, self.fp8 = softcap, fp8
        self.kernel: str | None = None
        self._kernels: tuple[str, ...] | None = None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        packing: Packing | Packings | None = None,
        padding: Tensor | Paddings | None = None,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attends from each query to the keys that the layer and these arguments let it see.

        Args:
            packing: Where the sequences lie, in a batch of one. A pair is for queries and keys.
            padding: [batch, sequence] booleans, true for tokens to leave out; or such a pair.
            mask: Booleans that broadcast to [batch, heads, queries, keys]; true hides a key.
                With a `group`, it has this rank's queries, and all keys in their true order.
            bias: Is added to the scaled scores, and broadcasts likewise.
            sinks: For each head, the score of one more key, whose value is zero.
        """
        problem = self._problem(query, self.causal, self.bottom_right, mask, bias)
        return self._attend(query, key, value, problem, self.group, packing, padding, sinks)

    def extra_repr(self) -> str:
        return f"causal={self.causal}, dropout={self.dropout}, window={self.window}"

    def _problem(
        self, q: Tensor, causal: bool, bottom_right: bool, mask: Tensor | None, bias: Tensor | None
    ) -> Problem:
        left, right = (None if side < 0 else side for side in self.window)
        scale = q.shape[-1] ** -0.5 if self.scale is None else float(self.scale)
        return Problem(
            scale=scale,
            left=left,
            right=0 if causal else right,
            bottom_right=bottom_right,
            mask=mask,
            bias=bias,
            dropout=self.dropout if self.training else 0.0,
            deterministic=self.deterministic or torch.are_deterministic_algorithms_enabled(),
            # A checkpoint's first pass has gradients off, and must pick its recompute's kernel.
            differentiated=self.training or torch.is_grad_enabled(),
            kernels=self._kernels if scale > 0 else (),  # Fused kernels mask before they scale.
            softcap=self.softcap,
            fp8=self.fp8,
        )

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        problem: Problem,
        group: dist.ProcessGroup | None,
        packing: Packing | Packings | None,
        padding: Tensor | Paddings | None,
        sinks: Tensor | None,
    ) -> Tensor:
        q, k, v = autocast(q, k, v)
        checks.check_heads(q, k, v)
        if packing is padding is sinks is None and group_size(group) == 1:
            if torch.compiler.is_compiling():
                if traced.is_traceable(q, k, problem):
                    problem = checks.with_checked_extras(q, k, problem, None, None)
                    return traced.attend(q, k, v, problem).flatten(2)
            elif (output := through_torch(q, k, v, problem)) is not None:
                self._report(Choice("cudnn"))
                return output.flatten(2)
        return self._attend_any(q, k, v, problem, group, _pair(packing), _pair(padding), sinks)

    @torch.compiler.disable
    def _attend_any(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        problem: Problem,
        group: dist.ProcessGroup | None,
        given: Packings | None,
        paddings: Paddings | None,
        sinks: Tensor | None,
    ) -> Tensor:
        packings = given and checks.checked_packings(q, given, paddings)
        problem = checks.with_checked_extras(q, k, problem, paddings, sinks, group_size(group))
        if group is not None and group.size() > 1:
            checks.check_shared(problem, packings, paddings)
            exchange = self._exchange_for(problem)
            output, choice = layouts.across(
                group, exchange, self.subgroups, q, k, v, problem, packings, sinks
            )
        elif paddings:
            output, choice = layouts.padded(q, k, v, problem, paddings, sinks)
        else:
            output, choice = layouts.here(q, k, v, problem, packings, sinks)
        self._report(choice)
        return output.flatten(2)

    def _exchange_for(self, problem: Problem) -> CpCommType:
        if problem.mask is not None:
            return "all_gather"
        if not problem.is_banded or (problem.left, problem.right) == (None, 0):
            return self.exchange
        return "all_gather" if problem.right == 0 and self.exchange != "a2a" else "a2a"

    def _report(self, choice: Choice) -> None:
        if self.kernel != choice.kernel:
            self.kernel = choice.kernel


def _pair(value: Any) -> tuple[Any, Any] | None:
    if isinstance(value, tuple | list):
        first, second = value
        return first, second
    return None if value is None else (value, value)
