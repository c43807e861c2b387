"""Finds what a job combines with FSDP that would be ignored, or fail after its set-up."""

from argparse import Namespace
from collections.abc import Iterator

from megatron.core.optimizer import ChainedOptimizer
from megatron.core.transformer import TransformerConfig
from torch import nn
from torch.distributed.tensor import DTensor

from megatron_plugin.config.validation import asks_for_fused_head
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.refusal import unsupported

_FINISH_GRAD_SYNC = (
    "core.distributed.torch_fully_sharded_data_parallel:"
    "TorchFullyShardedDataParallel.finish_grad_sync"
)


def flag_problems(args: Namespace) -> Iterator[str]:
    if args.use_megatron_fsdp:
        yield from map(unsupported, _unsupported_under_megatrons(args))
    if args.ckpt_format == "torch_dcp" and (args.save or args.load) and _cannot_load_dcp():
        yield (
            f"megatron-core {compat.VERSION} cannot load --ckpt-format torch_dcp, with or without "
            "te-backend; use torch_dist"
        )
    if args.use_torch_fsdp2 and (args.save or args.load) and _has_recurrent_layers(args):
        yield (
            "Megatron cannot save or load Mamba or gated delta net layers under FSDP2; use "
            "Megatron's FSDP"
        )
    if args.use_megatron_fsdp or args.use_torch_fsdp2:
        yield from model_problems(args, is_torchs=args.use_torch_fsdp2)


def model_problems(config: TransformerConfig | Namespace, is_torchs: bool) -> Iterator[str]:
    # Such a wrapper fails in the first step. Its checkpoints would also mix up SwiGLU's halves.
    if is_torchs and not compat.source_has(_FINISH_GRAD_SYNC, "force_all_reduce"):
        yield f"FSDP2 is broken in megatron-core {compat.VERSION}; install 0.19 or newer"
    if asks_for_fused_head(config):  # The fused head never calls the layer whose hooks gather.
        yield unsupported(
            "fp8_output_proj, fp8_output_head or loss_chunk_tokens under FSDP; turn them off"
        )
    if config.qk_clip and not is_torchs:
        yield unsupported("qk_clip under Megatron's FSDP; use the distributed optimizer, or FSDP2")
    if is_torchs and _has_experts_on_other_ranks(config):
        yield unsupported(
            "expert parallelism, or an expert_tensor_parallel_size other than the dense layers', "
            "under FSDP2, which would average the experts over the wrong ranks; use Megatron's FSDP"
        )


def shard_problems(config: TransformerConfig, model: nn.Module) -> Iterator[str]:
    """Of a model that FSDP2 has sharded. They would stop the job at its first checkpoint."""
    cannot = "Megatron cannot save or load under FSDP2"
    cure = "change one of the two, or use Megatron's FSDP"
    for name, weight in model.named_parameters():
        ranks = weight.device_mesh.size() if isinstance(weight, DTensor) else 1
        if len(weight) % ranks:
            yield f"{cannot}: {ranks} ranks do not divide the {len(weight)} rows of {name}; {cure}"
            return
        if config.gated_linear_unit and "linear_fc1" in name and ranks > 1 and ranks % 2:
            yield f"{cannot}: a gated MLP needs an even number of ranks, not {ranks}; {cure}"
            return


def _has_recurrent_layers(args: Namespace) -> bool:
    given = vars(args).get
    pattern = given("hybrid_layer_pattern") or given("hybrid_override_pattern") or ""
    variant = args.experimental_attention_variant
    return bool({*pattern} & {*"MG"}) or variant in ("gdn", "gated_delta_net")


def _has_experts_on_other_ranks(config: TransformerConfig | Namespace) -> bool:
    count = config.num_experts if isinstance(config, Namespace) else config.num_moe_experts
    is_alike = config.expert_tensor_parallel_size in (None, config.tensor_model_parallel_size)
    return bool(count) and (config.expert_model_parallel_size > 1 or not is_alike)


def _unsupported_under_megatrons(args: Namespace) -> Iterator[str]:
    if getattr(args, "megatron_fsdp_version", 1) != 1:
        yield "--megatron-fsdp-version 2; leave it out"
    # Megatron's own code fails in the first step of each, in FP16 once gradients are sharded.
    if args.optimizer_cpu_offload:
        yield "--optimizer-cpu-offload under Megatron's FSDP; turn one off"
    if args.fp16:
        yield "--fp16 under Megatron's FSDP; use --bf16"
    if args.fp8_param_gather and args.data_parallel_sharding_strategy == "no_shard":
        yield (
            "--fp8-param-gather under Megatron's FSDP without sharding; choose another "
            "--data-parallel-sharding-strategy"
        )


def _cannot_load_dcp() -> bool:
    load = "training.checkpointing:load_checkpoint"
    is_passed = compat.source_has(load, "optimizer.state_dict(is_loading=True)")
    return is_passed and not compat.accepts(ChainedOptimizer.state_dict, "is_loading")
