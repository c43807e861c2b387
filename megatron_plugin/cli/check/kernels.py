"""Each kernel against its reference, which is the same op on the same values on the CPU."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from megatron_plugin.cli.check.outcome import Outcome, within
from te_backend import (
    Attention,
    BlockwiseScaling,
    DelayedScaling,
    GroupedMLP,
    Linear,
    Packing,
    TensorwiseScaling,
    begin_step,
)
from te_backend.attention import flash4
from te_backend.attention.choice import FP8, KERNELS
from te_backend.fp8.recipes import Recipe
from te_backend.ops import activation, cast, cross_entropy, norm, rope, scale_update, sum_parts
from te_backend.ops.extension import runs_hopper_kernels, why_reference
from te_backend.ops.moe import router
from te_backend.ops.operand import PLAIN, Operand, Request, Scaling
from te_backend.ops.quantized import E4M3, E5M2, Granularity

Draw = Callable[..., Tensor]  # takes a shape, and gives BF16 on the device under test
Results = Iterator[Tensor | Operand]

RECIPES: dict[str, Recipe | None] = {
    "bf16": None,
    "delayed": DelayedScaling(),
    "tensorwise": TensorwiseScaling(),
    "blockwise": BlockwiseScaling(),
}
SCALINGS = (Scaling(E4M3), Scaling(E5M2), Scaling(E4M3, Granularity.ROW_BLOCK))
EVERYTHING = Request(plain=True, rowwise=True, transposed=True, column_sums=True)
ALL_FORMS = [EVERYTHING._replace(scaling=scaling) for scaling in SCALINGS]
ROWS, COLS = 200, 384  # several tiles each way, the last one ragged
# Of the relative L2 error. Each side rounds to BF16 once; tensor cores also round as they sum.
FP32, BF16, TENSOR_CORES = 1e-5, 6e-3, 1e-2
FP8_WEIGHTS = 2e-2  # That rounding also tips some of attention's weights to the next FP8 value.


def check_kernel(name: str, device: torch.device) -> Outcome:
    if reason := why_reference(device.index if device.type == "cuda" else -1):
        return Outcome("skipped", f"no kernel runs, because {reason}")
    if name == "FP8 attention" and not runs_hopper_kernels(device.index):
        return Outcome("skipped", "it runs on Hopper only")
    return compare(name, device)


def compare(name: str, device: torch.device) -> Outcome:
    case, bound = CASES[name]
    found, wanted = (
        list(case(partial(_draw, torch.Generator().manual_seed(0), where)))
        for where in (device, torch.device("cpu"))
    )
    return within([e for pair in zip(found, wanted, strict=True) for e in _errors(*pair)], bound)


def _draw(generator: torch.Generator, device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator).bfloat16().to(device)


def _errors(found: Tensor | Operand, wanted: Tensor | Operand) -> Iterator[float]:
    if isinstance(found, Tensor) and isinstance(wanted, Tensor):
        found, wanted = (x.detach().cpu().double() for x in (found, wanted))
        yield ((found - wanted).norm() / wanted.norm().clamp(min=1e-300)).item()
        return
    assert isinstance(found, Operand) and isinstance(wanted, Operand)
    yield from _errors(found.values, wanted.values)
    if found.scaling:
        # One BF16 rounding can move a scale, and so every byte. The reference therefore casts the
        # kernel's own plain result.
        request = EVERYTHING._replace(scaling=Scaling(*found.scaling[:2]))
        recast = cast.cast(found.values.cpu(), request)
        for ours, theirs in zip(_forms(found), _forms(recast), strict=True):
            yield from _errors(ours, theirs)


def _forms(operand: Operand) -> Iterator[Tensor]:
    yield from (form.dequantize() for form in (operand.rowwise, operand.transposed) if form)
    if operand.column_sums is not None:
        yield operand.column_sums.sum(0)


def _cast(draw: Draw) -> Results:
    x = draw(ROWS, COLS)
    yield (amax := cast.measure_amax(x))
    delayed = Scaling(E4M3, measure=False, expected=2 * amax, record=(record := 0 * amax))
    for scaling in (*SCALINGS, delayed, Scaling(E4M3, Granularity.TILE)):
        yield from _forms(cast.cast(x, Request(rowwise=True, transposed=True, scaling=scaling)))
    yield record


def _sum_rows(draw: Draw) -> Results:
    for accumulate in (False, True):
        yield cast.sum_rows(draw(ROWS, COLS).float(), draw(COLS).float(), accumulate)


def _sum_parts(draw: Draw) -> Results:
    output = draw(ROWS, 2 * COLS)
    sum_parts.sum_parts(draw(ROWS, COLS), draw(3, ROWS, COLS), output[:, COLS:])
    yield output


def _scale_update(draw: Draw) -> Results:
    for most_recent in (False, True):
        recorded, history, expected = (draw(*s).float().abs() for s in ((9,), (9, 16), (9,)))
        scale_update.update_scales(recorded, history, expected, 1, most_recent)
        yield from (recorded, history, expected)


def _norm(draw: Draw) -> Results:
    for has_bias, request in product((False, True), ALL_FORMS):
        weights = norm.Norm(draw(COLS), draw(COLS) if has_bias else None, 1e-5, has_bias)
        output, saved = norm.norm_forward(draw(ROWS, COLS), weights, request, draw(ROWS, COLS))
        grad, *sums = norm.norm_backward(draw(ROWS, COLS), saved, weights, draw(ROWS, COLS))
        yield output
        yield from (saved.x, grad, *(each.sum(0) for each in sums if each is not None))
        yield norm.norm_rebuild(saved, weights, request._replace(scaling=output.scaling))


def _activation(draw: Draw) -> Results:
    for function, gated, request in product(activation.Function, (False, True), ALL_FORMS):
        kind = activation.Activation(function, gated, keeps_fp8=request is ALL_FORMS[-1])
        if function is activation.Function.QUICK_GELU:
            kind = kind._replace(limit=1.5, offset=1.0)
        output, kept = activation.activation_forward(draw(ROWS, COLS * (1 + gated)), kind, request)
        yield output
        yield from activation.activation_backward(draw(ROWS, COLS), kept, kind, request, PLAIN)


def _rope(draw: Draw) -> Results:
    for interleaved, backward, request in product((False, True), (False, True), ALL_FORMS):
        pairs = 100 * draw(70, 32).float()
        angles = pairs.repeat_interleave(2, 1) if interleaved else pairs.repeat(1, 2)
        parts, rotation = draw(70, 2, 3, 6, 64).split([4, 1, 1], 3), (angles, interleaved)
        yield rope.gather_heads(
            parts, rope.Rotation(*rotation), request, inverse=backward, grouped=backward
        )


def _cross_entropy(draw: Draw) -> Results:
    logits = 4 * draw(ROWS, COLS)
    labels = torch.arange(ROWS, device=logits.device) * 7 % COLS
    yield (statistics := cross_entropy.softmax_statistics(logits, labels, 0))
    yield cross_entropy.cross_entropy_backward(
        logits, labels, 0, statistics[0], draw(ROWS).float(), PLAIN
    )


def _gemms(recipe: Recipe | None, draw: Draw) -> Results:
    weight = draw(272, COLS)
    layer = Linear(COLS, 272, False, recipe=recipe, device=weight.device, dtype=weight.dtype)
    layer.weight.data.copy_(weight)
    for _ in range(4):  # by then there is an amax history, and a tuned algorithm
        begin_step(layer)
        yield (output := layer(x := draw(ROWS, COLS).requires_grad_()))
        yield from torch.autograd.grad(output, [x, layer.weight], draw(*output.shape))


def _experts(draw: Draw) -> Results:
    """In BF16, since one rounding of the hidden rows would move their FP8 bytes."""
    x, counts = draw(ROWS, COLS).requires_grad_(), [130, 0, ROWS - 130]
    mlp = GroupedMLP(len(counts), COLS, 272, device=x.device, dtype=x.dtype)
    for weight in mlp.parameters():
        weight.data.copy_(draw(*weight.shape) / COLS**0.5)
    yield (output := mlp(x, torch.tensor(counts, device=x.device)))
    yield from torch.autograd.grad(output, [x, *mlp.parameters()], draw(*output.shape))


def _router(draw: Draw) -> Results:
    for kind in (router.Router(8), router.Router(8, sigmoid=True, groups=8, top_groups=4)):
        logits = draw(ROWS, 96)
        weights, _, chosen = router.router_forward(logits, kind)
        yield from (weights, router.router_backward(draw(ROWS, 96), logits, chosen, kind))


def _attend(
    layer: Attention, kernel: str | None, draw: Draw, packing: Packing | None = None
) -> Results:
    """It must run on `kernel`, if one is named."""
    if packing is None:
        inputs = [draw(256, 2, heads, 128).requires_grad_() for heads in (4, 2, 2)]
    else:  # views of one tensor, as in Megatron
        inputs = [*draw(256, 1, 8, 128).requires_grad_().split([4, 2, 2], 2)]
    yield (output := layer(*inputs, packing=packing))
    yield from torch.autograd.grad(output, inputs, draw(*output.shape))
    if kernel not in (None, layer.kernel):
        raise RuntimeError(f"attention fell back from {kernel} to the {layer.kernel} kernel")


def _attention(draw: Draw) -> Results:
    """The plain case goes through torch. A window builds a graph through cuDNN's frontend."""
    for layer in (Attention(), Attention(window=(100, 0))):
        yield from _attend(layer, "cudnn" if draw(0).is_cuda else None, draw)


def _soft_capped_attention(draw: Draw) -> Results:
    """Even at this size it takes FlashAttention-4, where that is installed and runs."""
    has_flash4 = flash4.is_installed() and runs_hopper_kernels(draw(0).get_device())
    return _attend(Attention(softcap=50.0), "flash4" if has_flash4 else None, draw)


def _fp8_attention(draw: Draw) -> Results:
    return _attend(Attention(fp8=True), FP8, draw)


def _packed_attention(kernel: str, draw: Draw) -> Results:
    layer, sums = Attention(), torch.tensor([0, 100, 101, 256], device=draw(0).device)
    layer._kernels = (kernel,)
    return _attend(layer, kernel if sums.is_cuda else None, draw, Packing(sums))


CASES: dict[str, tuple[Callable[[Draw], Results], float]] = {
    "cast": (_cast, FP32),
    "sum_rows": (_sum_rows, FP32),
    "sum_parts": (_sum_parts, FP32),
    "scale_update": (_scale_update, FP32),
    "norm": (_norm, BF16),
    "activation": (_activation, BF16),
    "rope": (_rope, BF16),
    "cross_entropy": (_cross_entropy, BF16),
    **{f"gemm {name}": (partial(_gemms, each), TENSOR_CORES) for name, each in RECIPES.items()},
    "router": (_router, BF16),
    "experts": (_experts, TENSOR_CORES),
    "attention": (_attention, TENSOR_CORES),
    "soft-capped attention": (_soft_capped_attention, TENSOR_CORES),
    "FP8 attention": (_fp8_attention, FP8_WEIGHTS),
    **{
        f"packed {name}": (partial(_packed_attention, name), TENSOR_CORES)
        for name in KERNELS
        if name != "flash4"  # It takes no packed sequences.
    },
}
