"""The entry script that the megatron-core wheel lacks: Megatron's flags, into its `pretrain`."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.training import get_args, get_timers, pretrain
from megatron.training.argument_utils import (
    gpt_data_config_from_args,
    pretrain_cfg_container_from_args,
)
from megatron.training.arguments import parse_and_validate_args
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.global_vars import set_run_config
from megatron.training.losses import build_loss_func
from torch import Tensor

from megatron_plugin import batches


def configure() -> Any:
    """Megatron's run config, from the command line."""
    # Without these, Megatron takes one process in an sbatch script for all of the job's tasks.
    if os.environ.setdefault("WORLD_SIZE", "1") == "1":
        os.environ.setdefault("RANK", "0")
    args = parse_and_validate_args()
    if args.sft:
        raise ValueError("this command does not read --sft data; run a script with TE_BACKEND=1")
    if (args.spec or [""])[-1] == "hybrid_stack_spec" and args.hybrid_layer_pattern is None:
        raise ValueError("hybrid_stack_spec needs --hybrid-layer-pattern, such as '*-*-'")
    if args.transformer_impl == "transformer_engine":
        args.create_attention_mask_in_dataloader = False  # causal attention never reads it
    if not torch.cuda.is_available():
        args.pin_memory = False
    data = gpt_data_config_from_args(args)
    _check_data(args, data.dataset)
    job = pretrain_cfg_container_from_args(args, data_cfg=data)
    if args.dataloader_inter_document_masking and args.micro_batch_size > 1:
        job.model.transformer.variable_seq_lengths = True  # stages pass a microbatch as one row
    set_run_config(job)
    return job


def run(job: Any) -> None:
    def datasets(sample_counts: list[int], vp_stage: int | None = None) -> Any:
        return build_gpt_datasets(sample_counts, vp_stage, built_on_rank=batches.reads_data)

    datasets.is_distributed = True  # type: ignore[attr-defined]
    # Started without a launcher, the job is one rank, which needs no socket to meet itself.
    alone = "MASTER_ADDR" not in os.environ and get_args().world_size == 1
    pretrain(
        job,
        datasets,
        ModelType.encoder_or_decoder,
        partial(_forward_step, build_loss_func(job)),
        store=dist.HashStore() if alone else None,
    )
    parallel_state.destroy_model_parallel()  # NCCL would wait for ever for the CUDA graphs to go
    dist.destroy_process_group()


def _check_data(args: Any, dataset: Any) -> None:
    blends = [blend for blend in (dataset.blend, *(dataset.blend_per_split or ())) if blend]
    if not blends and not args.mock_data:
        raise ValueError("there is no data; pass --data-path PREFIX, or --mock-data")
    for prefix in (prefix for prefixes, _ in blends for prefix in prefixes if "://" not in prefix):
        for path in (Path(f"{prefix}.idx"), Path(f"{prefix}.bin")):
            if not path.is_file() or path.stat().st_size == 0:
                raise ValueError(
                    f"the data file {path} is {'empty' if path.is_file() else 'missing'}; "
                    "--data-path takes the prefix of a Megatron dataset's .bin and .idx files"
                )


def _forward_step(
    loss_function: Callable[..., Any], data: Iterator[dict[str, Tensor]] | None, model: Any
) -> tuple[Tensor, Callable[..., Any]]:
    timer = get_timers()("batch-generator", log_level=2)
    timer.start()
    batch, packed = batches.next_batch(data, model)
    timer.stop()
    output = model(
        *(batch["tokens"], batch["position_ids"], batch["attention_mask"]),
        labels=batch["labels"],
        loss_mask=batch["loss_mask"],
        packed_seq_params=packed,
    )
    return output, partial(loss_function, batch["loss_mask"], model=model)
