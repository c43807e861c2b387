"""What newer JAX asks of a custom gradient on a mesh whose axes are explicit or manual."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax


def call(product: Callable[..., Array], operands: tuple[Any, ...], result: Any) -> Array:
    """Calls `product`, whose result is to be sharded like the abstract `result`."""
    operands = vary_alike(operands)  # JAX then sums the gradient of one that devices share.
    mesh = getattr(result.sharding, "mesh", None)
    if mesh is None or not hasattr(jax.sharding, "auto_axes") or not mesh.explicit_axes:
        return product(*operands)
    # Inside, XLA chooses the shardings, as it does on a mesh with automatic axes.
    automatic = jax.sharding.auto_axes(
        product, axes=mesh.explicit_axes, out_sharding=result.sharding
    )
    return automatic(*operands)


def sees_whole_operands() -> bool:
    """Whether XLA is sure to leave the traced product on one device."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.device_count() == 1 or len(mesh.manual_axes) == len(mesh.axis_names) > 0


def vary_alike(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """In `shard_map`, marks each array as varying over every axis that any of them does."""
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(operands)))

    def vary(x: Array) -> Array:
        missing = tuple(axes - _varying_axes(x))
        if not missing:
            return x
        if hasattr(lax, "pcast"):
            return lax.pcast(x, missing, to="varying")
        return lax.pvary(x, missing)  # type: ignore[attr-defined]

    return jax.tree.map(vary, operands)


def _varying_axes(x: Array) -> frozenset[str]:
    kind: Any = jax.typeof(x) if hasattr(jax, "typeof") else None
    if hasattr(kind, "manual_axis_type"):
        return kind.manual_axis_type.varying
    return getattr(kind, "vma", frozenset())
