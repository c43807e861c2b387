#!/usr/bin/env python3
"""Trains with changing lengths, offload and statistics, and tabulates the memory that is held.

Usage: soak.py [STEPS]

Each microbatch has one of 24 lengths, from 136 to 504 tokens. Figures are the largest, in MiB,
after any step of each fifth of the run. In the first fifth, caches and pools fill.
"""

import os
import random
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from watching import start_megatron

import megatron_plugin

LENGTHS, VOCABULARY, PARTS = range(136, 505, 16), 512, 5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def held() -> dict[str, int]:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    found = {"Host": pages * os.sysconf("SC_PAGE_SIZE")}
    if DEVICE == "cuda":
        found["Pinned"] = torch.cuda.host_memory_stats()["allocated_bytes.current"]
        found["Device, in use"] = torch.cuda.memory_allocated()
        found["Device, reserved"] = torch.cuda.memory_reserved()
    return found


def build():
    from megatron.core import distributed, optimizer
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        **dict(num_layers=2, hidden_size=256, num_attention_heads=4, normalization="RMSNorm"),
        **dict(gated_linear_unit=True, activation_func=F.silu, add_bias_linear=False),
        **dict(hidden_dropout=0, attention_dropout=0, apply_rope_fusion=True),
        **dict(bf16=True, params_dtype=torch.bfloat16, fp8="hybrid", fp8_recipe="delayed"),
        **dict(cpu_offloading=True, cpu_offloading_num_layers=1, min_offloaded_tensor_size=1024),
    )
    spec = megatron_plugin.get_gpt_layer_spec(config)
    model = GPTModel(config, spec, VOCABULARY, max(LENGTHS), position_embedding_type="rope")
    settings = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    ddp = distributed.DistributedDataParallel(config, settings, model.to(DEVICE, torch.bfloat16))
    adam = optimizer.OptimizerConfig(lr=1e-4, bf16=True, params_dtype=torch.bfloat16)
    return ddp, optimizer.get_megatron_optimizer(adam, [ddp], use_gloo_process_groups=False)


def forward(dice, model):
    tokens = torch.randint(VOCABULARY, (4, dice.choice(LENGTHS)), device=DEVICE)
    return model(tokens, None, None, labels=tokens), lambda losses: (losses.mean(), {})


def main(steps: int, folder: str) -> None:
    start_megatron()
    megatron_plugin.enable(megatron_plugin.Options(statistics=[{}], statistics_folder=folder))
    from megatron.core.pipeline_parallel import get_forward_backward_func

    (ddp, adam), dice, peaks = build(), random.Random(0), {}
    for step in range(steps):
        ddp.zero_grad_buffer()
        adam.zero_grad()
        get_forward_backward_func()(
            **dict(forward_step_func=forward, data_iterator=dice, model=[ddp]),
            **dict(num_microbatches=1, seq_length=max(LENGTHS), micro_batch_size=4),
        )
        adam.step()
        for name, size in held().items():
            row, part = peaks.setdefault(name, [0] * PARTS), step * PARTS // steps
            row[part] = max(row[part], size)
    ends = [f"To step {steps * (part + 1) // PARTS:,}" for part in range(PARTS)]
    print("| Memory |", " | ".join(ends), "|\n" + "|---" * (PARTS + 1) + "|")
    for name, row in peaks.items():
        print(f"| {name} |", " | ".join(f"{size / 2**20:,.1f}" for size in row), "|")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]) if sys.argv[1:] else 2000, folder)
