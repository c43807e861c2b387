#!/usr/bin/env python3
"""Times step.py's llama1b in tensorwise FP8: without statistics, unwatched, and watched.

Usage: watching.py [ROWS.jsonl]

A watched step takes the default statistics of every layer's activation, weight and gradient, and
writes them. The three kinds take turns in one process, through Megatron's schedule.
"""

import json
import statistics
import sys
import tempfile
import time

import step
import torch

import megatron_plugin

WORKLOAD, ROUNDS, WARM_UP = "llama1b", 5, 1


def stepper(options: megatron_plugin.Options):
    megatron_plugin.enable(options)
    from megatron.core.pipeline_parallel import get_forward_backward_func

    sequence, batch, vocabulary, _ = step.WORKLOADS[WORKLOAD]
    torch.manual_seed(0)
    _, ddp = step.build("te_backend", WORKLOAD, "tensorwise", {})
    tokens = torch.randint(vocabulary, (step.MICROBATCHES, batch, sequence + 1), device="cuda")
    positions = torch.arange(sequence, device="cuda").expand(batch, -1)

    def forward(data, model):
        row = next(data)
        losses = model(row[:, :-1], positions, None, labels=row[:, 1:].contiguous())
        return losses, lambda losses: (losses.mean(), {})

    def run() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        ddp.zero_grad_buffer()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(tokens),
            model=[ddp],
            num_microbatches=len(tokens),
            seq_length=sequence,
            micro_batch_size=batch,
        )
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / len(tokens) * 1e3

    return run


def start_megatron() -> None:
    megatron_plugin.enable()
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

    dist, backend = torch.distributed, "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    model_parallel_cuda_manual_seed(0)


def main() -> None:
    start_megatron()
    with tempfile.TemporaryDirectory() as folder:
        plain = stepper(megatron_plugin.Options())
        other = stepper(
            megatron_plugin.Options(statistics=[{"every": 2}], statistics_folder=folder)
        )
        # A watched step ends in a pause, and the next step is faster. So a plain step that does
        # not count comes first, and two that do stand on either side of the unwatched one.
        order = (plain, plain, other, plain, other)
        rounds = [[run() for run in order] for _ in range(WARM_UP + ROUNDS)][WARM_UP:]
    _, first, unwatched, second, watched = map(statistics.median, zip(*rounds, strict=True))
    row = dict(plain_ms=[first, second], unwatched_ms=unwatched, watched_ms=watched)
    print(f"without statistics: {first:.2f} and {second:.2f} ms a microbatch")
    for name, ms in (("unwatched", unwatched), ("watched", watched)):
        print(f"{name}: {ms:.2f} ms, {2 * ms / (first + second):.4f}x")
    if sys.argv[1:]:
        with open(sys.argv[1], "w") as file:
            print(json.dumps(row), file=file)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
