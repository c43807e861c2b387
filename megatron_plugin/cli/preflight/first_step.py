"""Finds what would stop a job in its first step, though nothing in its set-up objects."""

from argparse import Namespace
from collections.abc import Iterator

import torch
from megatron.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import nn

from megatron_plugin.cli.preflight.findings import REMOTE, Stage
from megatron_plugin.config import options
from megatron_plugin.config.validation import needs_document_masks
from megatron_plugin.modules import graphed_experts
from megatron_plugin.modules.attention import TEDotProductAttention
from megatron_plugin.patches.dry_run import HADAMARD
from megatron_plugin.runtime import compat
from te_backend.parallel.collectives import group_size


def problems(args: Namespace, chunks: list[nn.Module]) -> Iterator[str]:
    if _lacks_validation_data(args):
        yield (
            "Megatron would evaluate, but has no validation data; give --split a second share, or "
            "--valid-data-path, or set --eval-iters 0"
        )
    if args.skip_train:  # Such a script may choose its own batches.
        return
    model = compat.innermost(chunks[0])
    config = model.config
    modules = [module for chunk in chunks for module in chunk.modules()]
    if args.multiple_validation_sets != args.full_validation:
        yield "Megatron needs --full-validation and --multiple-validation-sets together, or neither"
    for name in ("log_interval", *["tensorboard_log_interval"] * bool(args.tensorboard_dir)):
        if getattr(args, name) == 0:
            yield f"Megatron divides by --{name.replace('_', '-')}; make it 1 or more"
    if not args.perform_rl_step:  # That changes its graphs between generating and training.
        yield from filter(None, map(graphed_experts.in_training, chunks))
    if any(isinstance(module, MoELayer) for module in modules):
        yield from _experts(config)
    if not needs_document_masks(args):  # Attention with a mask gathers its keys.
        for module in modules:
            if isinstance(module, TEDotProductAttention):
                yield from _head_exchange(module)
    if config.overlap_moe_expert_parallel_comm and not hasattr(model, "build_schedule_plan"):
        yield "Megatron cannot run this model under --overlap-moe-expert-parallel-comm; turn it off"
    if config.experimental_attention_variant == "dsa":
        yield from _hadamard_transform(config)
    if config.variable_seq_lengths:  # The data then decides the lengths and the microbatches.
        return
    if config.pipeline_model_parallel_size > 1 and len(chunks) > 1:
        yield from _interleaving(config)
    ranks = config.tensor_model_parallel_size * config.context_parallel_size
    if config.sequence_parallel and not args.sft and args.seq_length % ranks:
        yield (
            f"sequence parallelism cannot split {args.seq_length} positions over {ranks} ranks; "
            f"make --seq-length a multiple of {ranks}"
        )


def rule_problems(stages: list[Stage]) -> Iterator[str]:
    """A debug rule may name a layer of any stage, so this needs them all."""
    chosen, names = options.selected(), [name for stage in stages for name in stage.layers]
    for rule in (*chosen.statistics, *chosen.dumps, *chosen.interventions):
        try:
            rule.layers.check(names)
        except ValueError as error:
            yield str(error)


def _lacks_validation_data(args: Namespace) -> bool:
    if args.mock_data or args.perform_rl_step or not (args.eval_iters or args.full_validation):
        return False
    if args.train_data_path:
        return not args.valid_data_path
    return bool(args.split) and not parse_and_normalize_split(args.split)[1]


def _experts(config: TransformerConfig) -> Iterator[str]:
    if config.tensor_model_parallel_size > 1 and not config.sequence_parallel:
        yield "Megatron trains experts under tensor parallelism only with --sequence-parallel"
    experts, chosen = config.num_moe_experts or 0, config.moe_router_topk
    groups = config.moe_router_group_topk
    if chosen > experts:
        yield f"--moe-router-topk is {chosen}, but there are only {experts} experts; lower it"
    elif groups and chosen // groups > (each := experts // (config.moe_router_num_groups or 1)):
        yield (
            f"--moe-router-topk is {chosen}, but the router's chosen groups hold only "
            f"{groups * each} experts; lower it, or raise --moe-router-group-topk"
        )


def _hadamard_transform(config: TransformerConfig) -> Iterator[str]:
    if not getattr(config, "dsa_indexer_rotate_activation", True):
        return
    if config.params_dtype != torch.bfloat16:
        is_optional = hasattr(config, "dsa_indexer_rotate_activation")
        or_else = "; or pass --no-dsa-indexer-rotate-activation" * is_optional
        yield f"DSA's Hadamard transform needs --bf16{or_else}"
    if not compat.find(HADAMARD):
        yield f"DSA needs the package fast-hadamard-transform. {REMOTE}"


def _interleaving(config: TransformerConfig) -> Iterator[str]:
    stages, count = config.pipeline_model_parallel_size, get_num_microbatches()
    run = config.microbatch_group_size_per_vp_stage or 0
    if run < stages:
        yield f"make --microbatch-group-size-per-virtual-pipeline-stage {stages} or more"
    elif count < run or 0 < count % run < stages:
        yield (
            f"virtual pipeline stages take microbatches in groups of {run}, but a step has "
            f"{count}; change --global-batch-size to give a multiple of {run}"
        )


def _head_exchange(layer: TEDotProductAttention) -> Iterator[str]:
    if layer.exchange == "a2a":
        ranks = group_size(layer.group)
    elif layer.exchange == "a2a+p2p" and layer.subgroups and layer.window == (-1, -1):
        ranks = group_size(layer.subgroups[0])
    else:
        return
    heads = layer.config.num_attention_heads // layer.config.tensor_model_parallel_size
    if heads % ranks:
        yield (
            f"--cp-comm-type {layer.exchange} cannot divide a tensor-parallel rank's {heads} heads "
            f"among {ranks} ranks; choose p2p"
        )
