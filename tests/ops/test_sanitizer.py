"""compute-sanitizer on small cases of every kernel. Run as a script, this file is those cases."""

import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch

import te_backend
from te_backend.layers.core import LinearCore
from te_backend.layers.dense import fused_blocks
from te_backend.layers.dense.latent_heads import project_keys, project_queries
from te_backend.layers.dense.loss import linear_cross_entropy
from te_backend.layers.moe.grouped_functions import stack_biases
from te_backend.layers.moe.grouped_linear import fused_mlp
from te_backend.layers.moe.routing import route
from te_backend.ops import gemm
from te_backend.ops.accumulate_stats import accumulate_stats, empty_totals
from te_backend.ops.activation import Activation, Function
from te_backend.ops.adam import AdamStep
from te_backend.ops.cast import cast, measure_amax
from te_backend.ops.cast_masters import cast_masters
from te_backend.ops.checksum import checksums
from te_backend.ops.dropout import Dropout, bias_dropout_add
from te_backend.ops.fingerprint import Fingerprint, Report
from te_backend.ops.groups import Groups, raise_if_bad_counts
from te_backend.ops.latent_rope import LatentRotation
from te_backend.ops.master_adam import MasterUpdate, master_adam
from te_backend.ops.moe.gating import split_floats
from te_backend.ops.moe.router import Router
from te_backend.ops.moe.token_permutation import TokenPermutation
from te_backend.ops.operand import Request, Scaling
from te_backend.ops.quantized import E4M3, Granularity
from te_backend.ops.rope import Rotation
from te_backend.ops.sinks import dot_heads, scale_heads
from te_backend.ops.sum_parts import sum_parts
from te_backend.ops.transpose import transpose
from te_backend.optimizer import FusedAdam


def one_layer(recipe, tokens, hidden, ffn, width, gated, device):
    settings = dict(recipe=recipe, deterministic=True, device=device, dtype=torch.bfloat16)
    normalization = "RMSNorm" if gated else "LayerNorm"
    layers = torch.nn.ModuleList(
        [
            te_backend.NormLinear(hidden, 8 * width, normalization=normalization, **settings),
            te_backend.Linear(8 * width, hidden, **settings),
            te_backend.NormLinear(
                hidden, ffn * (1 + gated), normalization=normalization, **settings
            ),
            te_backend.Linear(ffn, hidden, **settings),
        ]
    )
    x = torch.randn(tokens, 1, hidden, device=device).bfloat16().requires_grad_()
    rotation = Rotation(torch.randn(tokens, width, device=device), interleaved=not gated)
    labels = torch.randint(ffn, (tokens, 1), device=device)
    head, weight = LinearCore(recipe, x.device), layers[2].weight[:ffn]
    for keeps_fp8 in (False, True):
        te_backend.begin_step(layers)
        *qkv, residual = fused_blocks.project_qkv(
            layers[0], x, fused_blocks.Heads(2, 2, width), rotation
        )
        branch = layers[1](torch.cat(qkv, dim=2).flatten(2))
        activation = Activation(Function.SILU, gated, keeps_fp8)
        y = fused_blocks.mlp(
            layers[2], activation, layers[3], residual, branch, skip_bias_add=hidden < 100
        )
        linear_cross_entropy(head, True, y, weight, labels, None, None).sum().backward()
    assert x.grad.isfinite().all()


def tall_norms(device):
    """Only with many rows does a block of the backward kernel take turns, and prefetch."""
    for kind, width in ((te_backend.RMSNorm, 4096), (te_backend.LayerNorm, 2056)):
        norm = kind(width, device=device, dtype=torch.bfloat16)
        x = torch.randn(1301, width, device=device).bfloat16().requires_grad_()
        norm(x).sum().backward()
        assert x.grad.isfinite().all() and norm.weight.grad.isfinite().all()


def qk_norms(recipe, tokens, width, kind, device):
    settings = dict(device=device, dtype=torch.bfloat16)
    layer = te_backend.NormLinear(24, 5 * width, recipe=recipe, **settings)
    norms = [kind(width, **settings) for _ in range(2)]
    x = torch.randn(tokens, 1, 24, **settings).requires_grad_()
    rotation = Rotation(torch.randn(tokens, width, device=device), interleaved=width == 8)
    te_backend.begin_step(layer)
    q, *others = fused_blocks.project_qkv(
        layer, x, fused_blocks.Heads(1, 3, width), rotation, norms
    )
    sum(part.sum() for part in (norms[0](q), *others)).backward()
    assert x.grad.isfinite().all() and norms[1].weight.grad.isfinite().all()


def latent_heads(recipe, tokens, rotary, device):
    settings = dict(device=device, dtype=torch.bfloat16)
    layer = te_backend.NormLinear(24, 3 * 40, recipe=recipe, **settings)
    x = torch.randn(tokens, 1, 24, **settings).requires_grad_()
    shared = torch.randn(tokens, 1, 1, rotary, **settings).requires_grad_()
    rotation = LatentRotation(*(torch.randn(tokens, rotary, **settings) for _ in range(2)))
    te_backend.begin_step(layer)
    queries = project_queries(layer, x, 3, rotation)
    keys, values = project_keys(layer, x, shared, 3, 16, rotation)
    (queries.sum() + keys.sum() + values.sum()).backward()
    assert x.grad.isfinite().all() and shared.grad.isfinite().all()


def experts(recipe, hidden, ffn, device):
    settings = dict(recipe=recipe, device=device, dtype=torch.bfloat16)
    bias = hidden % 2 == 1
    mlp = te_backend.GroupedMLP(4, hidden, ffn, bias, accumulate_main_grad=True, **settings)
    for parameter in mlp.linear_fc1.parameters():  # the second layer's gradients are returned
        parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
    x = torch.randn(140, hidden, device=device).bfloat16().requires_grad_()
    chosen = torch.rand(140, 4, device=device) < torch.tensor([0.02, 0, 1, 0.2], device=device)
    routing, weights = TokenPermutation.of_choices(chosen, 280), torch.rand(280, device=device)
    layers = (mlp.linear_fc1, Activation(Function.SILU, True), mlp.linear_fc2)
    te_backend.begin_step(mlp)
    fused_mlp(*layers, x, Groups(routing.counts, 280, x), weights, routing).sum().backward()
    assert x.grad.isfinite().all() and routing.per_choice(weights).any()
    groups, addends = Groups(routing.counts, 280, x), (x.clone(), x.clone())
    fused_mlp(*layers, x, groups, None, routing, addends=addends).sum().backward()
    gated = Activation(Function.QUICK_GELU, True, limit=0.5, offset=1.0)
    values = torch.randn(4, hidden, device=device).requires_grad_()
    skipped = dict(make_biases=lambda dtype: stack_biases(values.unbind(), dtype, False))
    for given, order in ((x, routing), (x.repeat(2, 1), None)) if not bias else ():
        groups = Groups(routing.counts, 280, x)
        fused_mlp(
            layers[0], gated, layers[2], given, groups, weights, order, **skipped
        ).sum().backward()
        assert values.grad.isfinite().all()
    for counts in ([-5, 100, 0, 1], [100, 100, 2**33, 0]):
        with pytest.raises(ValueError, match="is given"):
            groups = Groups(torch.tensor(counts, device=device), 140, x)
            fused_mlp(*layers, x, groups, weights[:140]).sum().backward()
            torch.cuda.synchronize()
            raise_if_bad_counts()


def long_experts(recipe, device):
    """Only in a long sum is there time to fetch the gradient's old values."""
    settings = dict(recipe=recipe, accumulate_main_grad=True, device=device, dtype=torch.bfloat16)
    layer = te_backend.GroupedLinear(70, 264, 72, bias=False, **settings)
    for parameter in layer.parameters():
        parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
    te_backend.begin_step(layer)
    counts = [1500, *[520] * 69]  # more tiles than blocks, so that buffers are used again
    layer(torch.randn(sum(counts), 264, device=device).bfloat16(), counts).sum().backward()
    assert all(parameter.main_grad.any() for parameter in layer.parameters())


def masters(size, offset, grad_dtype, device):
    """Each tensor ends where its allocation does."""

    def shard(dtype=torch.float32):
        return torch.rand(offset + size, device=device).to(dtype)[offset:]

    amax, clip = torch.zeros(1, device=device), torch.full((1,), 0.5, device=device)
    update = MasterUpdate(shard(), shard(grad_dtype), shard(), shard(), shard(torch.bfloat16), amax)
    master_adam(AdamStep(1, 1e-3, (0.9, 0.95), 1e-8, 0.1, True), [update], clip=clip)
    cast_masters([update.master], amax, torch.bfloat16, [shard(torch.uint8)])
    checksums([update.weight])
    for part in (update.weight, update.master):
        Fingerprint([part, part]).compare([part, part], Report(), (1, 2))


def fp8_attention(device):
    for tokens, heads, width, packed in (
        (1, 2, 8, False),
        (130, 4, 72, True),
        (4200, 1, 128, False),  # The keys' sums take three runs.
    ):
        q, k, v = (
            torch.randn(tokens, 1, n, width, device=device).bfloat16() for n in (heads, 1, 1)
        )
        lengths = torch.tensor([0, 5, 5, 120], device=device)
        layer, packing = te_backend.Attention(fp8=True), te_backend.Packing(lengths)
        layer(q.requires_grad_(), k, v, packing=packing if packed else None).sum().backward()
        assert q.grad.isfinite().all()


def leave_out_cublaslt():
    """racecheck finds hazards in cuBLASLt's Hopper kernels, and crashes if told to skip them."""
    reference = gemm._reference
    gemm._has_kernel = gemm._takes_plans = lambda *_: False
    gemm._reference = lambda *pair: reference(
        *(x.float() if torch.is_tensor(x) else x for x in pair)
    )


def small_cases(device):
    delayed, blockwise = (
        te_backend.DelayedScaling(history_length=300),
        te_backend.BlockwiseScaling(),
    )
    for recipe in (None, delayed, blockwise):
        one_layer(recipe, 7, 71, 133, 6, True, device)
        one_layer(recipe, 130, 136, 128, 16, True, device)
        one_layer(recipe, 33, 8200, 72, 16, False, device)
        qk_norms(recipe, 7, 8, te_backend.LayerNorm, device)
        qk_norms(recipe, 130, 64, te_backend.RMSNorm, device)
        qk_norms(recipe, 33, 256, te_backend.RMSNorm, device)
        latent_heads(recipe, 130, 16, device)
        latent_heads(recipe, 7, 6, device)
        experts(recipe, 264, 128, device)
        experts(recipe, 71, 20, device)
        experts(recipe, 70, 24, device)
    long_experts(delayed, device)
    tall_norms(device)
    with mock.patch("te_backend.ops.activation.LARGE_INPUT", 0):
        for gated in (False, True):
            one_layer(te_backend.TensorwiseScaling(), 133, 24, 136, 8, gated, device)
        experts(te_backend.TensorwiseScaling(), 648, 136, device)
    fp8_attention(device)
    for router in (Router(3), Router(4, sigmoid=True, groups=7, top_groups=2)):
        logits = torch.randn(5, 35, device=device).bfloat16().requires_grad_()
        route(logits, router, torch.randn(35, device=device))[0].sum().backward()
    split_floats(torch.randn(9, 35, device=device))
    for cols in (8, 13):
        own, *others = torch.randn(4, 33, cols, device=device).bfloat16()
        sum_parts(own, torch.stack(others), own.new_empty(33, 2 * cols)[:, cols:])
        measure_amax(own)
        dropout, both = Dropout.draw(0.1, own.device), Request(plain=True, column_sums=True)
        bias_dropout_add(own, own[0], others[0], dropout, both)
        bias_dropout_add(own, None, None, dropout, both)
    x = torch.randn(133, 141, device=device).bfloat16()
    for groups in (None, Groups([1, 0, 130], len(x), x)):
        for granularity in Granularity:
            scaling = Scaling(E4M3, granularity)
            forms = cast(x, Request(rowwise=True, transposed=True, scaling=scaling, groups=groups))
            for transposed in (False, True):
                accumulate_stats(
                    x, empty_totals(1, x.device)[0], 0, forms[1 + transposed], transposed, groups
                )
    transpose(cast(x, Request(rowwise=True, scaling=Scaling(E4M3))).rowwise)
    for head_dim in (13, 64, 192):
        heads = torch.randn(33, 1, 3, head_dim, device=x.device).bfloat16()
        scale_heads(heads, dot_heads(heads, heads))
    shards = torch.randn(1300, device=x.device).bfloat16().split([1, 0, 1025, 274])
    for shard in shards:
        shard.grad = torch.randn_like(shard)
    for remainders in (False, True):
        FusedAdam(shards, master_weights=True, store_param_remainders=remainders).step()
    for size, offset in ((1, 0), (4096, 0), (4099, 0), (4099, 1)):
        for grad_dtype in (torch.float32, torch.bfloat16):
            masters(size, offset, grad_dtype, device)
    print("all cases ran")


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_is_clean(tool):
    command = f"compute-sanitizer --tool {tool} --error-exitcode 1 --kernel-name kns=te_backend"
    if tool == "synccheck":  # its own guess overflows, and it then ends the kernel
        command += " --num-cuda-barriers 4096"
    job = subprocess.run(
        [*command.split(), sys.executable, __file__, tool],
        # With torch's allocator, an access past one tensor would land in the next.
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )
    assert job.returncode == 0 and "all cases ran" in job.stdout, job.stdout[-4000:] + job.stderr


if __name__ == "__main__":
    if sys.argv[1:] == ["racecheck"]:
        leave_out_cublaslt()
    small_cases("cuda")
