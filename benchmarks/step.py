#!/usr/bin/env python3
"""Time one Megatron training microbatch (forward, backward, FP32 main_grad) on one GPU.

Usage: step.py BACKEND WORKLOAD[,WORKLOAD...] RECIPE[,RECIPE...] [--split] [--set FIELD=JSON ...]

BACKEND   te, local or te_backend. Run each in its own process.
RECIPE    bf16, delayed, tensorwise or blockwise. Append +fuser for TE's operation
          fuser, and +graph to replay the whole step as one CUDA graph. With
          +lora, only Megatron-Bridge's adapters on the four dense layers learn.
--split   Report GPU time by kind of kernel in place of wall time: once the
          profiler has run, every later launch in the process can be slower.

Prints one JSON line for each pair. The optimizer is left out: a real global
batch spreads its cost over many microbatches.
"""

import argparse
import gc
import json
import os
import re
import statistics
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import product

import torch
import torch.nn.functional as F

from megatron_plugin.cli.check.apex_wgrad import provide_apex_wgrad

MICROBATCHES = 4
LLAMA = dict(
    normalization="RMSNorm", gated_linear_unit=True, activation_func=F.silu, add_bias_linear=False
)
# name: (sequence, microbatch, vocabulary or None for decoder layers alone, model fields)
WORKLOADS = {
    "llama8b-layers": (8192, 1, None, dict(
        LLAMA, num_layers=4, hidden_size=4096, ffn_hidden_size=14336,
        num_attention_heads=32, num_query_groups=8)),
    "llama1b": (4096, 2, 128256, dict(
        LLAMA, num_layers=16, hidden_size=2048, ffn_hidden_size=8192,
        num_attention_heads=32, num_query_groups=8)),
    "gpt124m": (1024, 8, 50304, dict(
        num_layers=12, hidden_size=768, ffn_hidden_size=3072, num_attention_heads=12)),
    "moe-layers": (4096, 2, None, dict(
        LLAMA, num_layers=2, hidden_size=2048, ffn_hidden_size=6144, kv_channels=128,
        num_attention_heads=32, num_query_groups=4, qk_layernorm=True, num_moe_experts=32,
        moe_ffn_hidden_size=768, moe_router_topk=8, moe_grouped_gemm=True,
        moe_router_dtype="fp32", moe_token_dispatcher_type="alltoall")),
}  # fmt: skip
KERNEL_KINDS = {
    "attention": re.compile(
        "attention::|sdpa|flash|fmha|cudnn.*(fprop|bprop|bwd|dot_do_o|convert_dq)", re.I
    ),
    "gemm": re.compile("nvjet|gemm|cutlass|xmma", re.I),
}


def build(backend: str, workload: str, recipe: str, overrides: dict):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    sequence, _, vocabulary, fields = WORKLOADS[workload]
    recipe, *options = recipe.split("+")
    fuser = "fuser" in options
    rope = "gated_linear_unit" in fields
    fields = dict(
        fields, bf16=True, params_dtype=torch.bfloat16, hidden_dropout=0.0, attention_dropout=0.0,
        bias_activation_fusion=True, bias_dropout_fusion=True, cross_entropy_loss_fusion=True,
    )  # fmt: skip
    if backend == "local":
        fields.update(transformer_impl="local")
    else:
        moe = "num_moe_experts" in fields
        fields.update(
            gradient_accumulation_fusion=True, apply_rope_fusion=rope,
            cross_entropy_fusion_impl="te", moe_permute_fusion=moe, moe_router_fusion=moe,
            use_transformer_engine_op_fuser=fuser,
        )  # fmt: skip
    if recipe != "bf16":
        fields.update(fp8="e4m3" if recipe == "blockwise" else "hybrid", fp8_recipe=recipe,
                      fp8_amax_history_len=1024, fp8_amax_compute_algo="max")  # fmt: skip
    config = TransformerConfig(**{**fields, **overrides})

    if backend == "te_backend":
        import megatron_plugin

        spec = megatron_plugin.get_gpt_layer_spec(config)
    elif fuser:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            config.num_moe_experts,
            config.moe_grouped_gemm,
            config.qk_layernorm,
            use_te_op_fuser=True,
        )
    else:
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, backend == "te")
    whole = vocabulary is not None
    model = GPTModel(
        config, spec, vocabulary or 128, sequence, pre_process=whole, post_process=whole,
        share_embeddings_and_output_weights=whole,
        position_embedding_type="rope" if rope else "learned_absolute",
    ).cuda().bfloat16()  # fmt: skip
    if "lora" in options:
        from megatron.bridge.peft.lora import LoRA

        model = LoRA()(model).cuda()
    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    return model, DistributedDataParallel(config, ddp_config, model)


def split_by_kernel(step, microbatches: int = MICROBATCHES) -> dict:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    kinds, kernels, launches = Counter(), Counter(), 0
    for event in profile.key_averages():
        if event.device_type != torch.autograd.DeviceType.CUDA:
            continue
        kind = next((k for k, words in KERNEL_KINDS.items() if words.search(event.key)), "other")
        milliseconds = event.device_time_total / 1e3 / microbatches
        kinds[kind] += milliseconds
        kernels[event.key[:110]] += milliseconds
        launches += event.count
    return {
        "gpu_ms": {kind: round(ms, 2) for kind, ms in kinds.items()},
        "launches": launches // microbatches,
        "top": [(name, round(ms, 2)) for name, ms in kernels.most_common(24)],
    }


def captured(step):
    from megatron.core.tensor_parallel.random import get_all_rng_states

    graph = torch.cuda.CUDAGraph()
    for state in get_all_rng_states().values():
        graph.register_generator_state(state)
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    return graph.replay


def time_microbatch(step) -> dict:
    seconds = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        seconds.append((time.perf_counter() - start) / MICROBATCHES)
    return {
        "ms": round(statistics.median(seconds) * 1e3, 2),
        "spread": round(max(seconds) / min(seconds) - 1, 3),
    }


def as_in_a_job(backend: str, model):
    """Megatron's schedule tells our layers how many microbatches a step has, and when it ends."""
    if backend != "te_backend":
        return nullcontext()
    from megatron_plugin.patches.fp8_state import scheduled_step

    return scheduled_step([model], MICROBATCHES)


def measure(backend: str, workload: str, recipe: str, split: bool, overrides: dict) -> dict:
    from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

    torch.manual_seed(0)
    graph = "+graph" in recipe
    model_parallel_cuda_manual_seed(0, use_cudagraphable_rng=graph, force_reset_rng=True)
    sequence, batch, vocabulary, fields = WORKLOADS[workload]
    model, ddp = build(backend, workload, recipe, overrides)
    tokens = torch.randint(vocabulary or 128, (MICROBATCHES, batch, sequence + 1), device="cuda")
    positions = torch.arange(sequence, device="cuda").expand(batch, -1)
    hidden = torch.randn(MICROBATCHES + 1, sequence, batch, fields["hidden_size"], device="cuda")
    hidden = hidden.bfloat16()
    saved, outputs = [], []

    def passes() -> None:
        model.set_is_first_microbatch()
        for index, row in enumerate(tokens):
            before = torch.cuda.memory_allocated()
            if vocabulary:
                output = ddp(row[:, :-1], positions, None, labels=row[:, 1:].contiguous()).mean()
                gradient = None
            else:
                model.set_input_tensor(hidden[index].detach().requires_grad_())
                output, gradient = ddp(None, None, None), hidden[-1]
            saved.append(torch.cuda.memory_allocated() - before)
            output.backward(gradient)
        outputs[:] = [output.detach()]

    def step() -> None:
        ddp.zero_grad_buffer()
        with as_in_a_job(backend, model):
            passes()

    for _ in range(2):
        step()
    torch.cuda.reset_peak_memory_stats()
    step()
    memory = {
        "saved_gib": round(saved[-1] / 2**30, 3),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2),
    }
    run = captured(step) if graph else step
    cost = split_by_kernel(run) if split else time_microbatch(run)
    # Backends that compute the same function agree on these to about 2%.
    grads = [p.main_grad for p in model.parameters() if p.requires_grad]
    checks = {
        "output_rms": round(outputs[0].float().square().mean().sqrt().item(), 4),
        "grad_norm": round(sum(grad.norm() ** 2 for grad in grads).item() ** 0.5, 3),
    }
    return {**memory, **checks, **cost}


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def one_rank(backend: str) -> Iterator[None]:
    """Selects the backend, which must come before Megatron is imported, and starts its groups."""
    if backend == "te":
        os.environ.pop("TE_BACKEND", None)  # or both sides would be ours
        provide_apex_wgrad()
    elif backend == "te_backend":
        import megatron_plugin

        megatron_plugin.enable()
    from megatron.core import parallel_state

    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    torch.cuda.set_device(0)
    torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    torch.distributed.init_process_group(
        "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    yield
    torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("backend", choices=["te", "local", "te_backend"])
    parser.add_argument("workloads")
    parser.add_argument("recipes")
    parser.add_argument("--split", action="store_true")
    parser.add_argument("--set", action="append", default=[])
    args = parser.parse_args()
    overrides = {name: json.loads(value) for name, value in (s.split("=", 1) for s in args.set)}
    failed = False
    with one_rank(args.backend):
        for workload, recipe in product(args.workloads.split(","), args.recipes.split(",")):
            row = {"backend": args.backend, "workload": workload, "recipe": recipe, **overrides}
            try:
                row.update(measure(args.backend, workload, recipe, args.split, overrides))
            except Exception as error:
                traceback.print_exc()
                row["error"], failed = repr(error)[:300], True
            print(json.dumps(row), flush=True)
            release_memory()
    sys.exit(failed)


if __name__ == "__main__":
    main()
