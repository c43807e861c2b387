"""One process of features.py: Megatron's `pretrain` on one backend, for one job after another.

Usage: feature_jobs.py BACKEND SOCKET

It receives each job's flags through the socket with that descriptor; +NAME turns on a field that
has no flag, and +dynamic_groups gives each microbatch a context-parallel group of its own. Once
warm it sends None, and waits for its turn. Then it sends the job's row, which may also come first
and hold an error.
"""

import gc
import inspect
import itertools
import os
import re
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from functools import cache, partial
from multiprocessing.connection import Connection
from unittest import mock

import backends
import clock
import step
import torch
import torch.distributed as dist
from mirrored_ranks import MirroredGroup, mirror_expert_ranks
from mirrored_world import SharedText, resize_world
from timed_job import RandomText

from te_backend.ops import gemm, gemm_plan

WARM, TIMED = 4, 5  # iterations; a larger --train-iters times more
QUEUES = "8"  # FSDP refuses 1.
COMMON = f"""
    --cross-entropy-loss-fusion --cross-entropy-fusion-impl te --lr 1e-5 --init-method-std 0.02
    --mock-data --tokenizer-type NullTokenizer --no-create-attention-mask-in-dataloader
    --num-workers 0 --train-iters {WARM + TIMED + 1} --log-interval 100 --eval-iters 0
    --eval-interval 1000 --no-check-for-nan-in-loss-and-grad --rerun-mode disabled
    --disable-gloo-process-groups
"""
# cuBLASLt names the operands' types q for E4M3 and r for E5M2. The others spell them out.
FP8_KERNEL = re.compile(r"nvjet_(sm\d+_)?[qr]{2}|e4m3|e5m2|fp8", re.I)


class Finished(Exception):
    """Spares the job what Megatron does after its last iteration."""


class Turn:
    """Stands in for Megatron's `train_step`, and fills `row`."""

    def __init__(self, train_step: Callable, driver: Connection, profiles: bool) -> None:
        self._train_step, self._driver, self._profiles = train_step, driver, profiles
        self._seconds = []
        self.row = {"losses": []}
        self._arguments = []

    def release(self) -> None:
        """Under FSDP, hooks tie the model into cycles that the collector cannot see."""
        chunks = [x for one in self._arguments if isinstance(one, list) for x in one]
        modules = [x for one in chunks if isinstance(one, torch.nn.Module) for x in one.modules()]
        for owner in [*(p for module in modules for p in module.parameters(False)), *modules]:
            if not hasattr(owner, "bucket_groups"):  # A DDP is asked for those while it lives.
                vars(owner).clear()

    def __call__(self, *args: object, **kwargs: object) -> tuple:
        from megatron.training import get_args

        iteration = partial(self._train_step, *args, **kwargs)
        self._arguments = [*args, *kwargs.values()]
        if len(self._seconds) == get_args().train_iters - 1:
            self.row["ms"] = round(statistics.median(self._seconds[WARM:]) * 1e3, 1)
            self.row["mean_ms"] = round(statistics.mean(self._seconds[WARM:]) * 1e3, 1)
            self.row["fastest_ms"] = round(min(self._seconds[WARM:]) * 1e3, 1)
            if self._profiles and clock.ON_GPU:
                self.row |= step.split_by_kernel(iteration, microbatches=1)
                gemms = [x for x in self.row["top"] if step.KERNEL_KINDS["gemm"].search(x[0])]
                self.row["fp8_ms"] = round(sum(t for x, t in gemms if FP8_KERNEL.search(x)), 2)
            raise Finished
        clock.synchronize()
        if len(self._seconds) == WARM:
            self._driver.send(None)
            self._driver.recv()
        start = time.perf_counter()
        result = iteration()
        clock.synchronize()
        self._seconds.append(time.perf_counter() - start)
        self.row["losses"].append(round(float(result[0]["lm loss"]), 4))
        return result


def train(flags: list[str], driver: Connection, profiles: bool) -> dict:
    from megatron.core import parallel_state
    from megatron.training import get_args, training

    from megatron_plugin.cli.pretrain import batches, command

    sys.argv[1:] = [*COMMON.split(), *(flag for flag in flags if not flag.startswith("+"))]
    stock = training.train_step, parallel_state.initialize_model_parallel
    training.train_step = turn = Turn(training.train_step, driver, profiles)
    ranks = int(dict(itertools.pairwise(flags)).get("--context-parallel-size", 1))
    try:
        resize_world(ranks)
        # Megatron asks several ranks for one hardware queue, which only orders their transfers.
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1" if ranks > 1 else QUEUES
        job = command.configure()
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = QUEUES
        config = job.pretrain.args[0].model.transformer
        vars(config).update({flag[1:]: True for flag in flags if flag.startswith("+")})
        if any(flag.startswith("+") for flag in flags):
            config.__post_init__()
        if get_args().expert_model_parallel_size > 1:
            parallel_state.destroy_model_parallel()
            mirror_expert_ranks()
        forward = RandomText(get_args(), job.loss_function)
        if ranks > 1:
            forward = SharedText(get_args(), job.loss_function, "+dynamic_groups" in flags)
        # Each job has shapes of its own, but only packed lengths change within a job.
        torch._dynamo.config.automatic_dynamic_shapes = batches.is_scheduled(get_args())
        if batches.is_scheduled(get_args()):
            forward = partial(command._forward_step, job.loss_function, lambda: None)
        job.pretrain(forward_step_func=forward, store=dist.HashStore())
    except Finished:
        return {**turn.row, "card": torch.cuda.get_device_name() if clock.ON_GPU else "CPU"}
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}".partition("\n")[0][:300]}
    finally:
        turn.release()
        training.train_step, parallel_state.initialize_model_parallel = stock
    return {"error": "the job ended early"}


def forget_the_job(environment: dict[str, str]) -> None:
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import cuda_graphs
    from megatron.core.transformer.custom_layers import batch_invariant_kernels
    from megatron.core.transformer.moe import moe_logging
    from megatron.training import training

    cuda_graphs.delete_cuda_graphs()
    if batch_invariant_kernels.is_batch_invariant_mode_enabled():
        batch_invariant_kernels.disable_batch_invariant_mode()
    moe_logging.destroy_moe_metrics_tracker()
    has_mirrors = isinstance(parallel_state.get_expert_model_parallel_group(False), MirroredGroup)
    # Other groups are kept, since NCCL takes long to set them up.
    with mock.patch.object(training, "destroy_model_parallel") as destroy:
        destroy.side_effect = parallel_state.destroy_model_parallel if has_mirrors else None
        training.destroy_global_state()
    if parallel_state.model_parallel_is_initialized():
        parallel_state._set_global_memory_buffer()
    vars(random).update(_CUDA_RNG_STATE_TRACKER=None, _CUDA_RNG_STATE_TRACKER_INITIALIZED=False)
    if te := sys.modules.get("transformer_engine.pytorch.quantization"):
        te.FP8GlobalStateManager.reset()
        sys.modules["transformer_engine.pytorch.distributed"].set_all_rng_states({})
    gemm._plan.cache_clear()  # The next job tunes its GEMMs as a new process would.
    gemm_plan.restart_tuning()
    for name in os.environ.keys() - environment.keys():  # Megatron chooses TE's kernels by these.
        del os.environ[name]
    gc.collect()
    if clock.ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.default_stream())
        torch.cuda.empty_cache()


def main(backend: str, descriptor: str) -> None:
    os.environ.update(RANK="0", WORLD_SIZE="1", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = QUEUES
    gc.disable()
    backends.select(backend)
    import megatron_plugin.cli.pretrain.command  # noqa: F401

    inspect.getsource = cache(inspect.getsource)  # Megatron's parser reads all its configs' source.
    gc.freeze()
    torch._dynamo.config.recompile_limit = 64  # Each job brings other shapes.
    driver, environment = Connection(int(descriptor)), dict(os.environ)
    while job := driver.recv():
        row = train(job["flags"], driver, job["profiles"])
        forget_the_job(environment)
        driver.send(row)
    sys.stdout.flush()
    os._exit(0)  # NCCL waits for ever to shut down while a captured graph lives


if __name__ == "__main__":
    main(*sys.argv[1:])
