"""A job for a trainer that leaves the datasets and the loss, and perhaps the model, to a script."""

import dataclasses
import inspect
import json
from argparse import Namespace
from functools import partial
from pathlib import Path

import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.datasets.megatron_dataset import MegatronDataset
from megatron.core.enums import ModelType
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import import_module
from megatron.training import argument_utils, arguments, get_args, global_vars, pretrain
from megatron.training.checkpointing import load_args_from_checkpoint
from megatron.training.utils import get_blend_and_blend_per_split
from torch import Tensor

from megatron_plugin.cli.pretrain import batches
from megatron_plugin.cli.pretrain.job import Job, Loss, add_flags, is_hybrid
from megatron_plugin.config.validation import uses_backend
from megatron_plugin.modules import specs
from megatron_plugin.patches.targets import HYBRID
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.refusal import refuse

# Only Megatron's own scripts act on these.
SCRIPT_FLAGS = ("fim_data", "logits_load_dir", "sft")
# These take a trainer that builds the model itself.
MODEL_FLAGS = ("heterogeneous_layers_config_path", "yaml_cfg")
# The fields of the dataset's config that are named otherwise than their flags.
DATASET_FLAGS = {
    "random_seed": "seed",
    "sequence_length": "seq_length",
    "path_to_cache": "data_cache_path",
    "create_attention_mask": "create_attention_mask_in_dataloader",
    "fast_cache_load": "dataloader_fast_cache_load",
    "defer_npy_index_mmap": "dataloader_defer_npy_index_mmap",
    "inter_document_masking": "dataloader_inter_document_masking",
}
SPIKE = 10  # A loss that is so many times the largest so far is a spike, as in Megatron's scripts.


def parse_flags() -> Namespace:
    if hasattr(arguments, "parse_and_validate_args"):
        return arguments.parse_and_validate_args(extra_args_provider=add_flags)
    # This `pretrain` parses the flags itself, so these are a copy that is only checked.
    args = arguments.parse_args(add_flags)
    if args.use_checkpoint_args:
        load_args_from_checkpoint(args, load_arg="pretrained_checkpoint")
        load_args_from_checkpoint(args)
    args.rank = 1  # Rank 0 would print them all twice.
    arguments.validate_args(args)
    return args


def job_from(args: Namespace) -> Job:
    builds_models = hasattr(argument_utils, "gpt_config_from_args")
    refuse(
        f"on megatron-core {compat.VERSION} this command does not take --{name.replace('_', '-')}; "
        "run a Megatron-LM checkout's script with TE_BACKEND=1"
        for name in SCRIPT_FLAGS + (() if builds_models else MODEL_FLAGS)
        if getattr(args, name, None)
    )
    start = partial(
        pretrain,
        train_valid_test_dataset_provider=_datasets,
        model_type=ModelType.encoder_or_decoder,
    )
    if not hasattr(arguments, "parse_and_validate_args"):
        start = partial(start, extra_args_provider=add_flags)
    model = None
    if builds_models:
        kind = "hybrid" if is_hybrid(args) else "gpt"
        model = getattr(argument_utils, f"{kind}_config_from_args")(args)
        batches.allow_packed_rows(args, model.transformer)
        if kind == "gpt":  # Some releases forget this flag.
            model.rope_scaling_factor = args.rope_scaling_factor
    else:
        arguments.core_transformer_config_from_args(args)  # Its problems join the others.
        start = partial(start, model_provider=_model)
    if compat.accepts(pretrain, "cfg_container"):
        config = argument_utils.pretrain_cfg_container_from_args(args, model)
        start = partial(start, config)
        if hasattr(global_vars, "set_run_config"):  # Parsing has then not built the tokenizer.
            global_vars.set_run_config(config)
            global_vars.initialize_runtime_services(args, training=True)
            argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    return Job(start, _loss)


def _model(
    config: TransformerConfig | None = None, vp_stage: int | None = None, **stage: object
) -> LanguageModule:
    args = get_args()
    config = config or arguments.core_transformer_config_from_args(args)
    spec = import_module(args.spec) if args.spec else None
    shared = dict(
        stage,
        vp_stage=vp_stage,
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        fp16_lm_cross_entropy=args.fp16_lm_cross_entropy,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_percent=args.rotary_percent,
        rotary_base=args.rotary_base,
        seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
    )
    if is_hybrid(args):
        spec, pattern = spec or specs.hybrid_stack_spec(), args.hybrid_layer_pattern
        return compat.find(HYBRID)(config, spec, hybrid_layer_pattern=pattern, **shared)
    common = dict(use_transformer_engine=uses_backend(args), vp_stage=vp_stage)
    layers = dict(common, normalization=config.normalization, qk_l2_norm=config.qk_l2_norm)
    if inspect.isfunction(spec):
        spec = spec(config, vp_stage=vp_stage)
    mtp_spec = None
    if config.mtp_num_layers:
        *_, last = gpt_layer_specs.get_gpt_decoder_layer_specs(config, **layers)
        mtp_spec = gpt_layer_specs.get_gpt_mtp_block_spec(config, last, **common)
    return GPTModel(
        config,
        spec or gpt_layer_specs.get_gpt_decoder_block_spec(config, **layers),
        mtp_block_spec=mtp_spec,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        **shared,
    )


def _datasets(sample_counts: list[int], vp_stage: int | None = None) -> list[MegatronDataset]:
    args = get_args()
    batches.drop_causal_mask(args)  # `pretrain` may have parsed the flags anew.
    fields = (field.name for field in dataclasses.fields(GPTDatasetConfig) if field.init)
    flags = {field: DATASET_FLAGS.get(field, field) for field in fields}
    values = {field: getattr(args, flag) for field, flag in flags.items() if flag in args}
    values["blend"], values["blend_per_split"] = get_blend_and_blend_per_split(args)
    values["sequence_parallel_size"] = args.tensor_model_parallel_size * args.sequence_parallel
    if path := args.per_dataset_sequences_path:
        values["sequences_per_dataset"] = json.loads(Path(path).read_bytes())
    return BlendedMegatronDatasetBuilder(
        MockGPTDataset if args.mock_data else GPTDataset,
        sample_counts,
        partial(batches.reads_data, vp_stage),
        GPTDatasetConfig(tokenizer=global_vars.get_tokenizer(), **values),
    ).build()


_datasets.is_distributed = True  # type: ignore[attr-defined]


def _loss(loss_mask: Tensor, token_losses: Tensor, model: torch.nn.Module) -> Loss:
    total = (token_losses.float().flatten() * loss_mask.float().flatten()).sum()
    count = loss_mask.sum().int()
    args, machine = get_args(), get_rerun_state_machine()
    if args.check_for_nan_in_loss_and_grad:
        for name, is_bad in (("NaN", torch.isnan), ("Inf", torch.isinf)):
            machine.validate_result(total, is_bad, f"found {name} in this rank's loss", fatal=True)
    if args.check_for_spiky_loss:
        is_spike = partial(machine.is_unexpectedly_large, threshold=SPIKE, context="loss")
        machine.validate_result(total, is_spike, "found a spike in this rank's loss", fatal=False)
    return total, count, {"lm loss": torch.stack([total.detach(), count])}
