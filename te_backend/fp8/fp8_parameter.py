"""A weight that is stored in FP8, and that autograd and everybody else take for an ordinary one."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from te_backend.fp8.weight_store import WeightStore

aten = torch.ops.aten
_BLANKS: dict[Any, Any] = {
    aten.empty_like.default: torch.empty,
    aten.zeros_like.default: torch.zeros,
}
_GATHERS = ("c10d::allgather_", "c10d::_allgather_base_", "c10d::gather_")  # The output is first.


class Fp8Parameter(Tensor):
    """Has a shape, a dtype and a device, but no memory: its `data_ptr()` is null.

    The linear core reads `store`. Any torch operator works too, slowly, on a passing copy of the
    values, which is cast again if the operator wrote to it. A view shares the store.
    """

    store: WeightStore

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, store: WeightStore, view: Tensor | None = None) -> "Fp8Parameter":
        like = _outline(store) if view is None else view
        weight = Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=store.dtype,
            device=store.bytes.device,
        )
        weight.store = store
        return weight

    def __init__(self, store: WeightStore, view: Tensor | None = None) -> None:
        pass

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """How `Module.to` moves a parameter."""
        if isinstance(values, Fp8Parameter):
            if values.store is self.store:
                return
            values = values.clone()
        self.store.write(values)
        Tensor.data.__set__(self, Fp8Parameter(self.store))  # type: ignore[attr-defined]

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as a plain tensor. Frameworks know this from TE's FP8 tensors."""
        return self.detach().clone().to(dtype or self.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Fp8Parameter({self.detach().clone()})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin: Any = type(self)(copy.deepcopy(self.store, memo), self)
        memo[id(self)] = twin.requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _BLANKS:  # each backward pass asks for one, as the gradient's placeholder
            like = args[0]
            dtype, device = kwargs.get("dtype") or like.dtype, kwargs.get("device") or like.device
            layout = kwargs.get("layout") or torch.strided
            return _BLANKS[func](like.shape, dtype=dtype, device=device, layout=layout)
        if func is aten.detach.default:
            return cls(args[0].store, args[0])
        # Under inference mode, operators such as `to` arrive whole, and pass for views.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view and func is not aten.view.dtype:
            store = args[0].store
            views = func(_part(_outline(store), args[0]), *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: cls(store, view), views)
        return _run_on_copies(func, args, kwargs)


def _outline(store: WeightStore) -> Tensor:
    return torch.empty(store.bytes.shape, dtype=store.dtype, device="meta")


def _part(whole: Tensor, view: Tensor) -> Tensor:
    return whole.as_strided(view.shape, view.stride(), view.storage_offset())


def _run_on_copies(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    schema = func._schema.arguments
    named = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    written = [named.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
    broadcasts = func.name() == "c10d::broadcast_"
    if broadcasts:  # collectives do not declare what they write
        written = args[0]
    elif func.name() in _GATHERS and not any(
        isinstance(x, Fp8Parameter) for x in tree_leaves(args[0])
    ):
        written = []
    elif func.namespace == "c10d":
        raise TypeError(f"{func.name()} cannot take a weight that is stored in FP8; pass a clone")

    copies: dict[WeightStore, Tensor] = {}

    def plain(weight: Fp8Parameter) -> Tensor:
        if weight.store not in copies:
            copies[weight.store] = weight.store.read()
        return _part(copies[weight.store], weight)

    plain_args, plain_kwargs = tree_map_only(Fp8Parameter, plain, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if broadcasts and (work := dist.Work.unbox(result[1])) is not None:
        work.wait()
    for store in {leaf.store for leaf in tree_leaves(written) if isinstance(leaf, Fp8Parameter)}:
        store.write(copies[store])
    return result
