"""The cast and the GEMM of csrc/kernels, with the signatures of those in `plain`.

The layouts are those of te_backend/ops/quantized.py: a matrix has two axes, each padded with zeros
to a multiple of 16.

Only lowering shows which device a product runs on, and by then its residuals have these layouts.
So on any other device, `plain` does the arithmetic and the layouts stay.
"""

import ctypes
import functools
import importlib.util
import math
import os
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import DTypeLike

from _te_backend_jax_startup import is_set
from te_backend_jax import meshes, plain
from te_backend_jax.quantized import BLOCK, Fp8Matrix, Granularity, MatrixShape, Operand, Scaling
from te_backend_jax.rounding import refuse_derivative

SWITCH = "TE_BACKEND_JAX_KERNELS"
HANDLERS = ("te_backend_cast", "te_backend_gemm")
PLATFORM = "cuda"  # the one that has the handlers, as lowering names it
WORKSPACE_BYTES = 32 << 20  # what cuBLASLt recommends for Hopper


def are_chosen(*shapes: MatrixShape) -> bool:
    """Whether the kernels take a product of these shapes. Unless `SWITCH` says otherwise, they do
    on Hopper, where they run every recipe faster than XLA does."""
    are_wanted = is_set(SWITCH) if os.environ.get(SWITCH) else _is_hopper()
    if not are_wanted or any(0 in shape.sizes for shape in shapes):
        return False
    reason = why_not_on_this_machine()
    if not reason and not meshes.sees_whole_operands():
        reason = "XLA would gather their operands, unless shard_map makes every axis manual"
    if not reason and shapes[0].batch:
        reason = "they take no batch dimensions"
    if reason := reason or why_not_loaded():
        warnings.warn(
            f"a product runs in plain JAX, which is slower than our kernels: {reason} "
            f"({SWITCH}=0 chooses plain JAX without this warning)",
            stacklevel=2,
        )
    return not reason


def cast(
    x: Array,
    shape: MatrixShape,
    scaling: Scaling,
    *,
    rowwise: bool,
    transposed: bool,
    expected_amax: Array | None = None,
) -> Operand:
    expected_amax = jnp.zeros((), jnp.float32) if expected_amax is None else expected_amax
    options = dict(shape=shape, scaling=scaling, rowwise=rowwise, transposed=transposed)
    return _by_platform(_kernel_cast, _plain_cast, (x, expected_amax), options)


def gemm(a: Fp8Matrix, b: Fp8Matrix, dtype: DTypeLike, *, fast: bool) -> Array:
    product = _by_platform(_kernel_gemm, _plain_gemm, (a, b), dict(dtype=dtype, fast=fast))
    return product.reshape(a.shape.rows + b.shape.rows)


def _by_platform(
    kernel: Callable[..., Any],
    otherwise: Callable[..., Any],
    operands: tuple[Any, ...],
    options: dict[str, Any],
) -> Any:
    def branch(function: Callable[..., Any]) -> Callable[..., Any]:
        # In `shard_map`, JAX would take a kernel's results to be the same on all devices.
        return lambda *inputs: meshes.vary_alike((function(*inputs, **options), inputs))[0]

    branches = {PLATFORM: branch(kernel), "default": branch(otherwise)}
    return lax.platform_dependent(*meshes.vary_alike(operands), **branches)


def _kernel_cast(
    x: Array,
    expected_amax: Array,
    shape: MatrixShape,
    scaling: Scaling,
    rowwise: bool,
    transposed: bool,
) -> Operand:
    rows, cols, granularity = math.prod(shape.rows), math.prod(shape.cols), scaling.granularity
    amax_count = _blocks(rows) * _blocks(cols) if granularity is Granularity.TILE else 1
    outputs = (
        *(_buffers(rows, cols, scaling) if rowwise else _buffers(1, 1, scaling)),
        *(_buffers(cols, rows, scaling) if transposed else _buffers(1, 1, scaling)),
        ShapeDtypeStruct((amax_count,), jnp.float32),
    )
    data, scales, data_t, scales_t, amax = _call(
        "te_backend_cast",
        outputs,
        x.reshape(rows, cols),
        expected_amax,
        granularity=int(granularity),
        by_row=bool(rowwise),
        by_column=bool(transposed),
    )
    return Operand(
        _matrix(data, scales, shape, granularity) if rowwise else None,
        _matrix(data_t, scales_t, shape.transposed, granularity) if transposed else None,
        amax[0] if granularity is Granularity.TENSOR else None,
    )


def _kernel_gemm(a: Fp8Matrix, b: Fp8Matrix, dtype: DTypeLike, fast: bool) -> Array:
    outputs = (
        ShapeDtypeStruct((len(a.data), len(b.data)), dtype),
        ShapeDtypeStruct((WORKSPACE_BYTES,), jnp.uint8),
    )
    product, _ = _call(
        "te_backend_gemm",
        outputs,
        *(a.data, a.scale_inv, b.data, b.scale_inv),
        a_granularity=int(a.granularity),
        b_granularity=int(b.granularity),
        fast=bool(fast),
    )
    return product[: math.prod(a.shape.rows), : math.prod(b.shape.rows)]


def _plain_cast(
    x: Array, expected_amax: Array, shape: MatrixShape, scaling: Scaling, **forms: bool
) -> Operand:
    flat = _flat(shape)
    x = x.reshape(flat.sizes)
    made = plain.quantize(x, flat, scaling, expected_amax=expected_amax, **forms)
    return Operand(
        _from_plain(made.rowwise, shape, scaling) if made.rowwise else None,
        _from_plain(made.transposed, shape.transposed, scaling) if made.transposed else None,
        made.amax,
    )


def _plain_gemm(a: Fp8Matrix, b: Fp8Matrix, dtype: DTypeLike, fast: bool) -> Array:
    return plain.gemm(_to_plain(a), _to_plain(b), dtype, fast=fast)


def _from_plain(matrix: Fp8Matrix, shape: MatrixShape, scaling: Scaling) -> Fp8Matrix:
    def pad(x: Array, like: ShapeDtypeStruct, value: int) -> Array:
        widths = [(0, wanted - size) for wanted, size in zip(like.shape, x.shape, strict=True)]
        return jnp.pad(x, widths, constant_values=value)

    scales, granularity = jnp.atleast_1d(matrix.scale_inv), scaling.granularity
    scales = scales.T if granularity is Granularity.ROW_BLOCK else scales
    rows, cols = matrix.data.shape
    like_data, like_scales = _buffers(rows, cols, scaling)
    return Fp8Matrix(
        pad(matrix.data, like_data, 0), pad(scales, like_scales, 1), shape, granularity
    )


def _to_plain(matrix: Fp8Matrix) -> Fp8Matrix:
    flat, scales = _flat(matrix.shape), matrix.scale_inv
    rows, cols = flat.sizes
    if matrix.granularity is Granularity.TENSOR:
        scales = scales[0]
    elif matrix.granularity is Granularity.ROW_BLOCK:
        scales = scales[:, :rows].T
    else:
        scales = scales[:, : _blocks(cols)]
    return Fp8Matrix(matrix.data[:rows, :cols], scales, flat, matrix.granularity)


def _flat(shape: MatrixShape) -> MatrixShape:
    return MatrixShape((), (math.prod(shape.rows),), (math.prod(shape.cols),))


def _call(
    name: str, outputs: tuple[ShapeDtypeStruct, ...], *inputs: Array, **attributes: int
) -> Sequence[Array]:
    handler = jax.ffi.ffi_call(name, outputs, vmap_method="sequential")
    call = jax.custom_jvp(lambda *arrays: handler(*arrays, **attributes))
    call.defjvp(refuse_derivative)
    return call(*inputs)


def _buffers(rows: int, cols: int, scaling: Scaling) -> tuple[ShapeDtypeStruct, ShapeDtypeStruct]:
    scales = {
        Granularity.TENSOR: (1,),
        Granularity.ROW_BLOCK: (_blocks(cols), _padded(rows, 16)),
        Granularity.TILE: (_blocks(rows), _padded(_blocks(cols), 4)),
    }[scaling.granularity]
    data = _padded(rows, 16), _padded(cols, 16)
    return ShapeDtypeStruct(data, scaling.dtype), ShapeDtypeStruct(scales, jnp.float32)


def _matrix(data: Array, scales: Array, shape: MatrixShape, granularity: Granularity) -> Fp8Matrix:
    if granularity is Granularity.TILE:  # No kernel writes the padding of these scales.
        scales = scales.at[:, _blocks(math.prod(shape.cols)) :].set(1)
    return Fp8Matrix(data, scales, shape, granularity)


def _blocks(extent: int) -> int:
    return -(-extent // BLOCK)


def _padded(extent: int, multiple: int) -> int:
    return extent + -extent % multiple


def why_not_on_this_machine() -> str | None:
    if not hasattr(jax.sharding, "auto_axes"):
        return f"JAX {jax.__version__} is too old for them"
    devices = jax.local_devices()
    if not _is_hopper():
        return f"they need a Hopper GPU, and the device is {devices[0].device_kind}"
    if re.search(r"\bcuda 12", devices[0].client.platform_version):
        return "they need JAX for CUDA 13, and this one is for CUDA 12"
    if len(devices) > 1:  # One lock guards cuBLASLt, and a GPU that holds it may wait for another.
        return "they need a process for each GPU"
    return None


def _is_hopper() -> bool:
    return getattr(jax.local_devices()[0], "compute_capability", None) == "9.0"


def library_path() -> str | None:
    spec = importlib.util.find_spec("te_backend_jax._handlers")
    return spec.origin if spec else None


@functools.cache
def why_not_loaded() -> str | None:
    """Loads the kernels, or says why it cannot."""
    cure = f"install te_backend_jax again with {SWITCH}=1"
    if not (path := library_path()):
        return f"they were not compiled; {cure}"
    try:
        register(path, "CUDA")
    except jax.errors.JaxRuntimeError as error:  # XLA drops its old interfaces in time.
        return f"this JAX refuses them ({error}); {cure} and pip's --no-build-isolation"
    return None


def register(path: str, platform: str) -> None:
    library = ctypes.CDLL(path)
    for name in HANDLERS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform)
