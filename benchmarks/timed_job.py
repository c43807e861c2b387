"""One process of whole_jobs.py: Megatron's `pretrain` on one backend, with its iterations timed.

Usage: timed_job.py BACKEND ROW.json [Megatron flags]

It makes ROW.json once it has imported everything, and starts when its standard input closes. With
--expert-model-parallel-size it is the first of that many ranks; see mirrored_ranks.py.
"""

import importlib.util
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import backends
import clock
import step
import torch
import torch.distributed as dist
from mirrored_ranks import mirror_expert_ranks

WARM, TIMED = 3, 5  # iterations; one more follows, under the profiler
COMMON = f"""
    --bf16 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
    --cross-entropy-loss-fusion --cross-entropy-fusion-impl te --lr 1e-5 --init-method-std 0.02
    --mock-data --tokenizer-type NullTokenizer --no-create-attention-mask-in-dataloader
    --num-workers 0 --train-iters {WARM + TIMED + 1} --log-interval 1 --eval-iters 0
    --eval-interval 1000 --manual-gc --no-check-for-nan-in-loss-and-grad --rerun-mode disabled
"""


def energy_meter() -> Callable[[], float] | None:
    """Reads the card's joules so far. It needs `nvidia-ml-py`."""
    if not (clock.ON_GPU and importlib.util.find_spec("pynvml")):
        return None
    import pynvml

    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(torch.cuda._get_nvml_device_index(0))
    return lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(card) / 1e3


class TimedIterations:
    """Stands in for Megatron's `train_step`, and fills `row`."""

    def __init__(self, train_step: Callable) -> None:
        self._train_step, self._joules = train_step, energy_meter()
        self._seconds, self._readings = [], []
        self.row = {"losses": []}

    def __call__(self, *args: object, **kwargs: object) -> tuple:
        iteration = partial(self._train_step, *args, **kwargs)
        if len(self._seconds) == WARM + TIMED:
            return self._profile(iteration)
        clock.synchronize()
        start = time.perf_counter()
        result = iteration()
        clock.synchronize()
        self._seconds.append(time.perf_counter() - start)
        if self._joules:
            self._readings.append((time.perf_counter(), self._joules()))
        self.row["losses"].append(round(float(result[0]["lm loss"]), 4))
        if len(self._seconds) == WARM + TIMED:
            self._summarize()
        return result

    def _summarize(self) -> None:
        seconds = self._seconds[WARM:]
        self.row.update(
            ms=round(statistics.median(seconds) * 1e3, 1),
            spread=round(max(seconds) / min(seconds) - 1, 3),
            card=torch.cuda.get_device_name() if clock.ON_GPU else "CPU",
        )
        if clock.ON_GPU:
            self.row["peak_gib"] = round(torch.cuda.max_memory_allocated() / 2**30, 2)
        if self._readings:
            (began, before), (ended, after) = self._readings[WARM - 1], self._readings[-1]
            self.row["watts"] = round((after - before) / (ended - began))

    def _profile(self, iteration: Callable[[], tuple]) -> tuple:
        """It comes last, since every launch can be slower once the profiler has run."""
        if not clock.ON_GPU:
            return iteration()
        results = []
        self.row.update(step.split_by_kernel(lambda: results.append(iteration()), microbatches=1))
        return results[0]


class RandomText:
    """The forward step. Its tokens are drawn on the device, so that no loader is timed."""

    def __init__(self, args: object, loss_function: Callable) -> None:
        self._vocabulary, self._loss_function = args.vocab_size, loss_function
        shape = args.micro_batch_size, args.seq_length
        self._generator = torch.Generator(clock.DEVICE).manual_seed(0)
        self._positions = torch.arange(args.seq_length, device=clock.DEVICE).expand(shape)
        self._weights = torch.ones(shape, device=clock.DEVICE)
        self.model = None

    def __call__(
        self, _: object, model: torch.nn.Module, return_schedule_plan: bool = False
    ) -> tuple:
        self.model, (batch, length) = model, self._weights.shape
        tokens = torch.randint(
            self._vocabulary, (batch, length + 1), generator=self._generator, device=clock.DEVICE
        )
        inputs, labels = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
        run = model.build_schedule_plan if return_schedule_plan else model
        output = run(inputs, self._positions, None, labels=labels, loss_mask=self._weights)
        return output, partial(self._loss_function, self._weights, model=model)


def dispatchers(model: torch.nn.Module, backend: str) -> list[str]:
    """How tokens reached the experts, so that a fast path that has stepped aside shows."""
    found = set()
    for layer in model.modules():
        if (dispatcher := getattr(layer, "token_dispatcher", None)) is not None:
            name = type(dispatcher).__name__
            if backend == "te_backend":
                from megatron_plugin.modules import all_to_all, moe_dispatcher

                folds = moe_dispatcher.can_fold_second_permutation(layer)
                name += ", second permutation folded" * folds
                name += ", counts summed on the host" * all_to_all.can_stand_in(layer)
            found.add(name)
    return sorted(found)


def main() -> None:
    backend, path, *flags = sys.argv[1:]
    sys.argv[1:] = [*COMMON.split(), *flags]
    os.environ.update(RANK="0", WORLD_SIZE="1", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    backends.select(backend)
    from megatron.training import get_args, training

    from megatron_plugin.cli.pretrain import command

    Path(path).touch()
    sys.stdin.read()
    job = command.configure()
    if get_args().expert_model_parallel_size > 1:
        mirror_expert_ranks()
    forward = RandomText(get_args(), job.loss_function)
    training.train_step = iterations = TimedIterations(training.train_step)
    job.pretrain(forward_step_func=forward, store=dist.HashStore())
    row = {**iterations.row, "dispatchers": dispatchers(forward.model, backend)}
    Path(path).write_text(json.dumps(row))
    sys.stdout.flush()
    os._exit(0)  # NCCL waits for ever to shut down while a captured graph lives


if __name__ == "__main__":
    main()
