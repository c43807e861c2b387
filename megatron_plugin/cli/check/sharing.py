"""Context and expert parallelism, each against what one rank computes alone."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import megatron_plugin
from megatron_plugin.cli.check.outcome import Outcome, within
from te_backend import Attention
from te_backend.layers.attention.layouts import CpCommType
from te_backend.parallel.collectives import gather_rows
from te_backend.parallel.context.zigzag import Zigzag

EXCHANGES: tuple[CpCommType, ...] = ("p2p", "all_gather", "a2a")
BOUND = 5e-2  # Both sides round to BF16 several times. A row that did not arrive is off by about 1.
LOCAL_EXPERTS, TOP_K, EXPERT_FEATURES = 2, 2, 256


def check_context(
    exchange: CpCommType, group: dist.ProcessGroup, device: torch.device, tokens: int
) -> Outcome:
    ranks, generator = group.size(), torch.Generator().manual_seed(0)
    own_tokens, head_dim = 2 * math.ceil(tokens / ranks / 2), 128 if device.type == "cuda" else 16
    *inputs, grad = (
        torch.randn(own_tokens * ranks, 1, heads * ranks, head_dim, generator=generator)
        .bfloat16()
        .to(device)
        for heads in (2, 1, 1, 2)
    )
    own, _ = Zigzag(ranks, own_tokens, device).positions(group.rank())

    def results(layer: Attention, rows: Tensor | slice) -> list[Tensor]:
        given = [x[rows].detach().requires_grad_() for x in inputs]
        output = layer(*given)
        return [output.detach(), *torch.autograd.grad(output, given, grad[rows].flatten(2))]

    shared = results(Attention(group=group, exchange=exchange), own)
    pairs = zip(shared, results(Attention(), slice(None)), strict=True)
    return within([_worst_row(a, b[own]) for a, b in pairs], BOUND)


def check_experts(device: torch.device, tokens: int) -> Outcome:
    """Megatron's all-to-all dispatcher, and the short path that a fused layer takes through it,
    over as many ranks as tensor parallelism has."""
    from megatron.core import parallel_state
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.spec_utils import build_module

    from megatron_plugin.modules import all_to_all

    group = parallel_state.get_expert_model_parallel_group()
    ranks = group.size()
    config = TransformerConfig(
        num_layers=1,
        hidden_size=EXPERT_FEATURES,
        moe_ffn_hidden_size=EXPERT_FEATURES,
        kv_channels=16,
        num_attention_heads=ranks,
        activation_func=F.gelu,
        add_bias_linear=False,
        bf16=True,
        params_dtype=torch.bfloat16,
        num_moe_experts=LOCAL_EXPERTS * ranks,
        moe_router_topk=TOP_K,
        moe_grouped_gemm=True,
        moe_permute_fusion=True,
        moe_token_dispatcher_type="alltoall",
        tensor_model_parallel_size=ranks,
        sequence_parallel=True,
        expert_model_parallel_size=ranks,
        expert_tensor_parallel_size=1,
    )
    (spec,) = megatron_plugin.get_gpt_layer_spec(config).layer_specs or []
    layer = build_module(spec, config=config).mlp.to(device, torch.bfloat16)
    torch.manual_seed(dist.get_rank())
    x, grad = torch.randn(2, tokens // ranks, 1, EXPERT_FEATURES, device=device).bfloat16()
    x.requires_grad_()

    up, down = (
        gather_rows(torch.stack([*linear.parameters()]).detach(), group).float()
        for linear in (layer.experts.linear_fc1, layer.experts.linear_fc2)
    )
    probs, _ = layer.router(x)
    by_expert = F.gelu(x[:, 0].float() @ up.mT) @ down.mT
    outputs = [(by_expert * probs.t()[..., None]).sum(0)[:, None], layer(x)[0]]
    if all_to_all.can_stand_in(layer):
        probs, chosen = layer.router(x)
        outputs.append(all_to_all.compute(layer, x, probs, chosen, addends=()).view(x.shape))
    wanted, *found = ((y.detach(), *torch.autograd.grad(y, x, grad.to(y.dtype))) for y in outputs)
    pairs = (pair for each in found for pair in zip(each, wanted, strict=True))
    return within([_worst_row(*pair) for pair in pairs], BOUND)


def _worst_row(found: Tensor, wanted: Tensor) -> float:
    """Over the row's own norm, as early tokens have far larger ones; but at least the mean's."""
    norms = wanted.float().flatten(1).norm(dim=1)
    errors = (found.float() - wanted).flatten(1).norm(dim=1)
    return (errors / norms.clamp(min=norms.mean())).max().item()
