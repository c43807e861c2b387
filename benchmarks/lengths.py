#!/usr/bin/env python3
"""Trains on 1,000 lengths that never recur, as fine-tuning does, and compares with a known length.

Usage: lengths.py [CASE ...]

Prints a JSON line for each case, which runs in a process of its own. The model is small, so that
the host's work for a new shape shows. Memory is the growth, in MiB, after each quarter of the run.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from watching import start_megatron

import megatron_plugin

STEPS, LENGTHS, KNOWN, VOCABULARY = 1000, range(130, 2048), 1024, 256
EXPERTS = dict(num_moe_experts=4, moe_grouped_gemm=True, moe_permute_fusion=True)
CASES = {  # fields of the config, and the largest batch
    "causal": ({}, 1),
    "window-sinks": (dict(window_size=(64, 0), softmax_type="learnable"), 1),
    "batches": ({}, 8),
    "packed": ({}, 1),
    "padding": ({}, 8),
    "full-mask": ({}, 8),
    "deterministic-experts": (dict(EXPERTS, deterministic_mode=True), 1),
}


def build(case: str):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.enums import AttnMaskType

    config = TransformerConfig(
        **dict(num_layers=2, hidden_size=256, num_attention_heads=4, normalization="RMSNorm"),
        **dict(gated_linear_unit=True, activation_func=F.silu, add_bias_linear=False),
        **dict(hidden_dropout=0, attention_dropout=0, apply_rope_fusion=True),
        **dict(bf16=True, params_dtype=torch.bfloat16, fp8="hybrid", fp8_recipe="delayed"),
        **dict(cross_entropy_loss_fusion=True, cross_entropy_fusion_impl="te", **CASES[case][0]),
    )
    spec = megatron_plugin.get_gpt_layer_spec(config)
    for layer in spec.layer_specs if case == "padding" else ():
        layer.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.padding_causal
    model = GPTModel(config, spec, VOCABULARY, LENGTHS.stop, position_embedding_type="rope")
    return model.to("cuda", torch.bfloat16)


def inputs(case: str, length: int, rows: int, dice: random.Random) -> dict:
    from megatron.core.packed_seq_params import PackedSeqParams

    tokens = torch.randint(VOCABULARY, (rows, length), device="cuda")
    given = dict(input_ids=tokens, position_ids=None, attention_mask=None, labels=tokens)
    at = torch.arange(length, device="cuda")
    cuts = torch.randint(1, length, (rows, 1, 1, 1), device="cuda")
    if case == "padding":
        given["attention_mask"] = at >= cuts
    if case == "full-mask":  # two documents in each row
        given["attention_mask"] = (at > at[:, None]) | ((at < cuts) & (at[:, None] >= cuts))
    if case == "packed":
        ends = [0, *sorted(dice.sample(range(1, length), dice.randint(1, 6))), length]
        sums = torch.tensor(ends, dtype=torch.int32, device="cuda")
        longest = int(sums.diff().max())
        given["packed_seq_params"] = PackedSeqParams(
            "thd", sums, sums, None, None, longest, longest
        )
    return given


def milliseconds(model, given: dict) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    model.set_is_first_microbatch()
    model.zero_grad()
    model(**given).mean().backward()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def memory() -> tuple[int, int]:
    """Of the host, and of the card, inside torch's allocator or not."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    free, total = torch.cuda.mem_get_info()
    return pages * os.sysconf("SC_PAGE_SIZE"), total - free


def measure(case: str) -> dict:
    model, dice, largest = build(case), random.Random(0), CASES[case][1]
    known = inputs(case, KNOWN, (largest + 1) // 2, dice)
    known_times = [milliseconds(model, known) for _ in range(60)][10:]
    before, times, grown = memory(), [], []
    for length in dice.sample(LENGTHS, STEPS):
        times.append(milliseconds(model, inputs(case, length, dice.randint(1, largest), dice)))
        if len(times) % (STEPS // 4) == 0:
            grown.append([(now - then) >> 20 for now, then in zip(memory(), before, strict=True)])
    host, card = zip(*grown, strict=True)
    return dict(
        case=case,
        known_ms=round(statistics.median(known_times), 2),
        median_ms=round(statistics.median(times), 2),
        mean_ms=round(statistics.mean(times), 2),
        host_mib=host,
        card_mib=card,
        card=torch.cuda.get_device_name(),
    )


def main() -> None:
    if len(sys.argv) == 2:
        start_megatron()
        print(json.dumps(measure(sys.argv[1])), flush=True)
    else:
        for case in sys.argv[1:] or CASES:
            subprocess.run([sys.executable, __file__, case], check=True)


if __name__ == "__main__":
    main()
