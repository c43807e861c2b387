"""The rows of the hook table for Megatron's trainer."""

import dataclasses
import inspect
from typing import Any

import torch

from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.patching import Hook, Original, around


@dataclasses.dataclass
class _Flags:
    needs_masks: bool = False
    skips_training: bool = False


_flags = _Flags()


def _validate_flags(original: Original, args: Any, *others: Any, **kwargs: Any) -> Any:
    given = vars(args).get  # the releases differ in their flags
    _flags.skips_training = bool(given("skip_train"))
    is_packed = given("dataloader_inter_document_masking")  # which parts documents without a mask
    _flags.needs_masks = args.reset_attention_mask and not is_packed
    if _flags.needs_masks and not args.create_attention_mask_in_dataloader:
        raise ValueError(
            "--reset-attention-mask needs the mask that --no-create-attention-mask-in-dataloader "
            "turns off; leave one of the two out"
        )
    is_sharded = args.use_megatron_fsdp or args.use_torch_fsdp2
    if given("init_model_with_meta_device") and not is_sharded:
        # Only FSDP draws the weights later. Megatron would train on whatever the memory held.
        args.init_model_with_meta_device = False
        notice("--init-model-with-meta-device has no effect without FSDP")
    return original(args, *others, **kwargs)


def _require_mask(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    if _flags.needs_masks:
        given = inspect.signature(original).bind(model, *args, **kwargs).arguments
        marks = ("attention_mask", "packed_seq_params", "inference_context")
        if all(given.get(name) is None for name in marks):
            raise ValueError(
                "--reset-attention-mask is set, but this pipeline stage was given no mask, so its "
                "layers would attend across documents. Megatron's scripts give one only to the "
                "first and last stages; use `te-backend pretrain`, or "
                "--dataloader-inter-document-masking"
            )
    return original(model, *args, **kwargs)


def _move_to_gpu(original: Original, *args: Any, **kwargs: Any) -> Any:
    """A model that is neither trained nor evaluated, as in a converter, stays where it is."""
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    given, config = call.arguments, call.arguments["transformer_config"]
    is_placed = given["device"] is not None or config.init_model_with_meta_device
    is_sharded = given["use_megatron_fsdp"] or given["use_torch_fsdp2"]
    runs = given["wrap_with_ddp"] or _flags.skips_training
    if config.use_cpu_initialization and runs and not (is_placed or is_sharded):
        for chunk in given["model_list"]:
            chunk.cuda(torch.cuda.current_device())
    return original(*args, **kwargs)


HOOKS: tuple[Hook, ...] = (
    Hook(
        "training.arguments:validate_args",
        around(_validate_flags),
        "some flags would silently go without the mask, or the weights, that they need",
        everywhere=True,
    ),
    *(
        Hook(
            f"core.models.{model}.forward",
            around(_require_mask),
            "a stage without the documents' mask would silently take the causal one",
        )
        for model in ("gpt.gpt_model:GPTModel", "hybrid.hybrid_model:HybridModel")
    ),
    Hook(
        "training.models.dist_utils:prepare_existing_model_chunks_for_distributed_training",
        around(_move_to_gpu),
        "it would leave a model that was initialized on the CPU there",
        everywhere=True,
    ),
)
