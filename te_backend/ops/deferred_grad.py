"""A master weight's FP32 gradient, whose widening, unscaling and clipping are left to Adam."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from te_backend.ops.checksum import checksums

# Down to this factor, the square of every unscaled FP16 value is a normal FP32 number.
SMALLEST_EXACT_UNSCALE = 2.0**-39

_PROPERTIES = (
    *("dtype", "shape", "device", "layout", "ndim", "nbytes", "itemsize"),
    *("requires_grad", "grad", "grad_fn", "is_leaf", "retains_grad", "output_nr"),
    *("is_cuda", "is_cpu", "is_meta", "is_mps", "is_xla", "is_xpu"),
    *("is_sparse", "is_sparse_csr", "is_mkldnn", "is_nested", "is_quantized"),
)
_METHODS = (
    *("numel", "nelement", "size", "dim", "ndimension", "__len__", "element_size", "get_device"),
    *("stride", "storage_offset", "is_contiguous", "requires_grad_"),
    *("is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg", "is_inference"),
)
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
    *(torch.numel, torch.is_floating_point, torch.is_complex),
}
_FACTORIES = {
    *(torch.empty_like, torch.zeros_like, torch.ones_like, torch.full_like),
    *(Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor),
}
_ALIASES = {Tensor.detach, Tensor.data.__get__}  # type: ignore[attr-defined]


class DeferredGrad(Tensor):
    """Stands for `source.float() * unscale * clip_factor`, and has no memory of its own.

    The norm and Adam read `source`. Any other use first works the values out, as separate passes
    would have: in place if `source` is in FP32, and otherwise in a copy.
    """

    source: Tensor
    unscale: float
    clip_factor: Tensor | None
    known_norm: Tensor | None  # of the unscaled values, if the check for Inf has found it
    is_open: bool  # Only its own step, in which no foreign code runs, may put work off.
    checksum: Tensor | None  # of a 16-bit source, as the step left it
    _source_version: int

    @staticmethod
    def __new__(cls, source: Tensor) -> "DeferredGrad":
        grad = Tensor._make_wrapper_subclass(
            cls, source.shape, dtype=torch.float32, device=source.device
        )
        grad._hold(source)
        grad.is_open = True
        return grad

    def __init__(self, source: Tensor) -> None:
        pass

    def materialize(self) -> Tensor:
        """The gradient as a plain tensor, which is the same one from then on."""
        source = self.source
        if self._has_lost_source():
            raise RuntimeError(
                "a master weight's `.grad` is worked out from the 16-bit `main_grad` when it is "
                "first read, and that has changed since the step; read it before "
                "`zero_grad_buffer()`, or clone it there"
            )
        with torch.inference_mode(mode=False), torch.no_grad():
            values = source.float()
            if self.unscale != 1:
                values.mul_(self.unscale)
            if self.clip_factor is not None:
                values.mul_(self.clip_factor[0])
        self._hold(values)
        return values

    def hand_to_adam(self) -> tuple[Tensor, float, Tensor | None]:
        """The source and both factors, for `master_adam`, which scales an FP32 source in place."""
        if not self.is_open:
            return self.materialize(), 1.0, None
        parts = self.source, self.unscale, self.clip_factor
        if self.source.dtype == torch.float32:
            self._hold(self.source)
        return parts

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Copying a master copies its gradient. Lost values raise only if the copy's are read."""
        if not self._has_lost_source():
            return copy.deepcopy(self.materialize(), memo)
        lost = DeferredGrad(self._blank(self.source.dtype))
        lost.is_open, lost._source_version = False, -1
        return lost

    def _blank(self, dtype: torch.dtype) -> Tensor:
        """A plain tensor of this shape, in the memory of one element."""
        with torch.inference_mode(mode=False):
            return self.source.new_empty((), dtype=dtype).expand(self.source.shape)

    def _hold(self, source: Tensor) -> None:
        self.source, self._source_version, self.checksum = source, source._version, None
        self.unscale, self.clip_factor, self.known_norm = 1.0, None, None

    def _has_lost_source(self) -> bool:
        source = self.source
        if source.dtype == torch.float32:
            return False
        is_freed = source.numel() > 0 and not source.untyped_storage().nbytes()
        if is_freed or source._version != self._source_version:
            return True
        # Kernels and writes through `.data` bump no version.
        return self.checksum is not None and bool(checksums([source]) != self.checksum)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _NEED_NO_VALUES or (func is Tensor.type and len(args) == 1 and not kwargs):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in _ALIASES and (args[0].is_open or args[0]._has_lost_source()):
            return args[0]
        if func in _FACTORIES and args and isinstance(args[0], DeferredGrad):
            return func(args[0]._blank(torch.float32), *args[1:], **kwargs)
        if func is Tensor.zero_ and args[0].source.dtype != torch.float32:
            args[0]._hold(torch.zeros_like(args[0].source, dtype=torch.float32))
            return args[0]
        if func is torch._amp_foreach_non_finite_check_and_unscale_:
            return _check_and_unscale(*args, **kwargs)
        return _run_on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _run_on_values(func, args, kwargs or {})


def _run_on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(DeferredGrad, DeferredGrad.materialize, (args, kwargs))
    return func(*args, **kwargs)


def _can_defer(grad: Tensor) -> bool:
    return isinstance(grad, DeferredGrad) and grad.is_open and grad.clip_factor is None


def _plain(grad: Tensor) -> Tensor:
    return grad.materialize() if isinstance(grad, DeferredGrad) else grad


def defer_clipping(grads: Sequence[Any], factor: float | Tensor) -> list[Tensor]:
    """Notes the factor in those gradients that can wait. Returns the others, to be scaled now."""
    others = [_plain(grad) for grad in grads if not _can_defer(grad)]
    if waiting := [grad for grad in grads if _can_defer(grad)]:
        clip = torch.as_tensor(factor, dtype=torch.float32, device=waiting[0].device).view(1)
        for grad in waiting:
            grad.clip_factor = clip
    return others


def norm_of_each(tensors: Sequence[Any]) -> list[Tensor]:
    """FP32 norms. That of a deferred gradient has the bits that its FP32 values would give."""
    norms: dict[int, Tensor] = {}
    # torch sums in another order for a list of mixed dtypes, and for a tensor that is not aligned.
    by_dtype: dict[torch.dtype, dict[int, Tensor]] = {}
    for index, tensor in enumerate(tensors):
        if not _can_defer(tensor):
            source = _plain(tensor).detach()
        elif tensor.known_norm is not None:
            norms[index] = tensor.known_norm
            continue
        else:
            source = tensor.source
            if source.dtype != torch.float32 and source.data_ptr() % 16:
                source = source.clone()
        by_dtype.setdefault(source.dtype, {})[index] = source
    for sources in by_dtype.values():
        found = torch._foreach_norm([*sources.values()], 2, dtype=torch.float32)
        norms.update(zip(sources, found, strict=True))
    return [norms[index] for index in range(len(tensors))]


def close_all(grads: Sequence[DeferredGrad]) -> list[Tensor]:
    """What the masters keep as their gradients after the step, which may have been skipped."""
    if narrow := [grad for grad in grads if grad.source.dtype != torch.float32]:
        for grad, checksum in zip(narrow, checksums([x.source for x in narrow]), strict=True):
            grad.checksum = checksum
    for grad in grads:
        grad.is_open = False
    return [x.materialize() if x.source.dtype == torch.float32 else x for x in grads]


def unscales_exactly(unscale: float) -> bool:
    """Whether FP16 values, and their norm, are multiplied by it without rounding."""
    return SMALLEST_EXACT_UNSCALE <= unscale <= 1 and math.frexp(unscale)[0] == 0.5


def _check_and_unscale(grads: Sequence[Any], found_inf: Tensor, inv_scale: Tensor) -> None:
    """The norm of FP16 values is finite exactly if they all are, so one read serves both."""
    unscale = inv_scale.item()  # Megatron is about to wait for `found_inf` anyway.
    is_exact, waiting, others = unscales_exactly(unscale), [], []
    for grad in grads:
        if (
            is_exact
            and _can_defer(grad)
            and grad.known_norm is None
            and grad.source.dtype == torch.half
        ):
            waiting.append(grad)
        else:
            others.append(_plain(grad))
    if others:
        torch._amp_foreach_non_finite_check_and_unscale_(others, found_inf, inv_scale)
    if waiting:
        norms = torch.stack(norm_of_each(waiting)).mul_(unscale)
        found_inf.masked_fill_(~norms.isfinite().all(), 1)
        for grad, norm in zip(waiting, norms.unbind(), strict=True):
            grad.unscale, grad.known_norm = unscale, norm
