"""Amax histories in Megatron's checkpoints, and the checks that come before a load."""

from megatron_plugin.checkpoints import loading, resuming, saving
from megatron_plugin.runtime.patching import (
    Feature,
    IfMissing,
    Patch,
    replace_with,
    wrap,
)

_DAMAGE = "a file that is missing or cut short is named, on every rank"

FEATURE = Feature(
    "checkpoints",
    [
        Patch(
            "core.dist_checkpointing.state_dict_utils:save_preprocess",
            wrap(saving.save_preprocess),
            "the last step's amax is reduced before one rank saves it for its group",
            everywhere=True,
        ),
        Patch(
            "training.checkpointing:save_checkpoint",
            wrap(saving.save_checkpoint),
            "in the `torch` format, most ranks never ask for a state dict",
            everywhere=True,
        ),
        *(
            Patch(
                f"core.optimizer.{optimizer}.sharded_state_dict",
                wrap(saving.shard_optimizer),
                "a save before the first step would lack the moments that a load asks for",
            )
            for optimizer in (
                "distrib_optimizer:DistributedOptimizer",
                "optimizer:Float16OptimizerWithFloat16Params",
                "optimizer:FP32Optimizer",
            )
        ),
        Patch(
            "core.dist_checkpointing.serialization:load",
            wrap(
                loading.load,
                reads=[
                    "sharded_state_dict",
                    "checkpoint_dir",
                    "sharded_strategy",
                    "validate_access_integrity",
                ],
            ),
            "what to ask of a checkpoint depends on what it holds",
            everywhere=True,
        ),
        *(
            Patch(
                f"core.dist_checkpointing.serialization:load_{part}",
                wrap(loading.load_part),
                _DAMAGE,
                everywhere=True,
            )
            for part in ("common_state_dict", "tensors_metadata", "sharded_metadata")
        ),
        *(
            Patch(f"training.checkpointing:{name}", check, _DAMAGE, everywhere=True)
            for name, check in {
                "load_checkpoint": wrap(resuming.load_checkpoint, reads=["optimizer"]),
                "_load_base_checkpoint": wrap(resuming.load_base),
                "_load_non_persistent_base_checkpoint": wrap(
                    resuming.load_non_persistent,
                    reads=["non_persistent_global_dir", "non_persistent_iteration"],
                ),
                "_get_checkpoint_format": wrap(resuming.get_format),
                "get_distributed_optimizer_checkpoint_name": wrap(resuming.name_optimizer_file),
            }.items()
        ),
        # Where these two are missing, the first two above make their checks.
        *(
            Patch(
                f"training.checkpointing:{name}",
                wrap(check),
                "a lost record of the latest step would start the job afresh",
                everywhere=True,
                if_missing=IfMissing.SKIP,
            )
            for name, check in (
                ("resolve_checkpoint_load_dir", resuming.resolve_folder),
                ("_resolve_load_iteration", resuming.resolve_iteration),
            )
        ),
        Patch(
            "core.dist_checkpointing.validation:_determine_missing_and_unexpected_keys",
            wrap(loading.mismatched_keys),
            "a strict load must not count histories, which are read apart or not needed",
        ),
        Patch(
            "core.transformer.module:MegatronModule.load_state_dict",
            wrap(loading.load_state_dict),
            "a damaged history is refused before the first layer is loaded",
        ),
        Patch(
            "core.dist_checkpointing.strategies.filesystem_async:_process_memory",
            replace_with(lambda: 0),
            "for a debug line it wants psutil, without which a save waits for ever",
            if_missing=IfMissing.SKIP,
        ),
    ],
    is_configured=lambda flags: getattr(flags, "save", None) or getattr(flags, "load", None),
)
