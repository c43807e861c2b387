"""A job for a trainer that builds the model, the datasets and the loss from its run config."""

from argparse import Namespace
from functools import partial

from megatron.core.datasets.megatron_dataset import MegatronDataset
from megatron.core.enums import ModelType
from megatron.training import argument_utils, pretrain
from megatron.training.arguments import parse_and_validate_args
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.global_vars import set_run_config
from megatron.training.losses import build_loss_func

from megatron_plugin.cli.pretrain import batches
from megatron_plugin.cli.pretrain.job import Job, add_flags


def parse_flags() -> Namespace:
    return parse_and_validate_args(extra_args_provider=add_flags)


def job_from(args: Namespace) -> Job:
    data = argument_utils.gpt_data_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, data_cfg=data)
    batches.allow_packed_rows(args, vars(config.model)["transformer"])
    set_run_config(config)
    return Job(
        partial(pretrain, config, _datasets, ModelType.encoder_or_decoder), build_loss_func(config)
    )


def _datasets(sample_counts: list[int], vp_stage: int | None = None) -> list[MegatronDataset]:
    return build_gpt_datasets(sample_counts, vp_stage, built_on_rank=batches.reads_data)


_datasets.is_distributed = True  # type: ignore[attr-defined]
