"""The entry script that the megatron-core wheel lacks: Megatron's flags, into its `pretrain`."""

import importlib.util
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.module import MegatronModule
from megatron.training import get_timers
from megatron.training.utils import get_blend_and_blend_per_split
from torch import Tensor

from megatron_plugin.cli.pretrain import batches, conversations
from megatron_plugin.cli.pretrain.job import Job, Loss, LossFunction, is_hybrid
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.refusal import refuse, together

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel

# Only a newer trainer has the datasets and the loss that Megatron's scripts once defined.
if HAS_PROVIDERS := compat.has_module("training.datasets.providers"):
    from megatron_plugin.cli.pretrain.trainer import job_from, parse_flags
else:
    from megatron_plugin.cli.pretrain.older_trainers import job_from, parse_flags


def configure() -> Job:
    """From the command line."""
    # Without these, Megatron takes one process in an sbatch script for all of the job's tasks.
    if os.environ.setdefault("WORLD_SIZE", "1") == "1":
        os.environ.setdefault("RANK", "0")
    with together():
        args = parse_flags()
        refuse([*_flag_problems(args), *position_problems(args)])
        refuse(data_problems(args))
        batches.drop_causal_mask(args)
        return job_from(args)


def run(job: Job, on_microbatch: Callable[[], None]) -> None:
    """Once `on_microbatch` has been called, the job's set-up is over."""
    # Started without a launcher, the job is one rank, which needs no socket to meet itself.
    alone = "MASTER_ADDR" not in os.environ and os.environ["WORLD_SIZE"] == "1"
    job.pretrain(
        forward_step_func=partial(_forward_step, job.loss_function, on_microbatch),
        store=dist.HashStore() if alone else None,
    )
    parallel_state.destroy_model_parallel()  # NCCL would wait for ever for the CUDA graphs to go
    dist.destroy_process_group()


def _flag_problems(args: Namespace) -> Iterator[str]:
    """These would fail later, and far from their cause."""
    for flag, is_set in {
        "--varlen-sbhd-validation": getattr(args, "varlen_sbhd_validation", False),
        "sequence packing on this release": batches.is_scheduled(args) and not HAS_PROVIDERS,
        "--dataloader-type external": args.dataloader_type == "external",
        "--lazy-mpu-init": args.lazy_mpu_init,
    }.items():
        if is_set:
            yield f"this command does not take {flag}; run a script with TE_BACKEND=1"
    for flag, is_set in {
        "--log-straggler": args.log_straggler,
        "--record-memory-history": args.record_memory_history,
        "--profile without --use-pytorch-profiler": args.profile and not args.use_pytorch_profiler,
    }.items():
        if is_set and not torch.cuda.is_available():
            yield f"{flag} needs a GPU; leave it out"
    if args.log_straggler and not importlib.util.find_spec("pynvml"):
        yield "--log-straggler needs NVML's bindings; pip install nvidia-ml-py"
    if args.full_validation and not args.multiple_validation_sets:
        yield "Megatron's --full-validation works only with --multiple-validation-sets"
    if (args.spec or [""])[-1] == "hybrid_stack_spec" and not is_hybrid(args):
        yield "hybrid_stack_spec needs --hybrid-layer-pattern, such as '*-*-'"


def position_problems(args: Namespace) -> Iterator[str]:
    """Given a kind that it does not know, a model silently goes without positions."""
    kind = args.position_embedding_type
    if kind == "relative" or (kind == "mrope" and is_hybrid(args)):
        model = "hybrid" if is_hybrid(args) else "GPT"
        yield f"a {model} model has no --position-embedding-type {kind}; choose rope"
    width = "qk_pos_emb_head_dim" if args.multi_latent_attention else "kv_channels"
    rotates = args.multi_latent_attention or kind in ("rope", "yarn", "mrope")
    if rotates and args.rotary_percent >= 1 and getattr(args, width) % 2:
        yield f"RoPE turns pairs of features; make --{width.replace('_', '-')} even"
    if kind != "mrope" or args.multi_latent_attention:
        return
    if args.rotary_interleaved:
        yield "Megatron's mrope does not work with --rotary-interleaved; leave that out"
    pairs = (int(args.kv_channels * min(args.rotary_percent, 1)) + 1) // 2
    if sum(args.mrope_section) != pairs:
        yield f"--mrope-section must add up to {pairs}, half of the rotary dimension"


def data_problems(args: Namespace) -> Iterator[str]:
    whole, per_split = get_blend_and_blend_per_split(args)
    blends = [blend for blend in (whole, *(per_split or ())) if blend]
    if not blends and not args.mock_data:
        yield "there is no data; pass --data-path PREFIX, or --mock-data"
    paths = [prefix for prefixes, _ in blends for prefix in prefixes if "://" not in prefix]
    if getattr(args, "use_varlen_dataset", False):  # Its paths may name a data set on a hub.
        return
    if args.sft:
        yield from conversations.problems(args, paths)
        return
    for prefix in paths:
        for path in (Path(f"{prefix}.idx"), Path(f"{prefix}.bin")):
            if not path.is_file() or path.stat().st_size == 0:
                yield (
                    f"the data file {path} is {'empty' if path.is_file() else 'missing'}; "
                    "--data-path takes the prefix of a Megatron dataset's .bin and .idx files"
                )
                break


def _forward_step(
    loss_function: LossFunction,
    on_microbatch: Callable[[], None],
    data: Iterator[dict[str, Tensor]] | None,
    model: MegatronModule,
    return_schedule_plan: bool = False,
) -> tuple[Tensor, Callable[[Tensor], Loss]]:
    on_microbatch()
    timer = get_timers()("batch-generator", log_level=2)
    timer.start()
    batch, packed = batches.next_batch(data, model)
    timer.stop()
    run: Callable[..., Tensor] = model
    if return_schedule_plan:
        run = cast("GPTModel", model).build_schedule_plan
    output = run(
        *(batch["tokens"], batch["position_ids"], batch["attention_mask"]),
        labels=batch["labels"],
        loss_mask=batch["loss_mask"],
        packed_seq_params=packed,
        **{name: batch[name] for name in ["padding_mask"] if name in batch},
    )
    return output, partial(loss_function, batch["loss_mask"], model=model)
