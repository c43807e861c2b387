"""The rows of the hook table that checkpoints need."""

from megatron_plugin.checkpoints import loading, resuming, saving
from megatron_plugin.runtime.patching import Hook, around

_DAMAGE = "a file that is missing or cut short is named, on every rank"

HOOKS: tuple[Hook, ...] = (
    Hook(
        "core.dist_checkpointing.state_dict_utils:save_preprocess",
        around(saving.save_preprocess),
        "the last step's amax is reduced before one rank saves it for its group",
        everywhere=True,
    ),
    Hook(
        "training.checkpointing:save_checkpoint",
        around(saving.save_checkpoint),
        "in the `torch` format, most ranks never ask for a state dict",
        everywhere=True,
    ),
    *(
        Hook(
            f"core.optimizer.{optimizer}.sharded_state_dict",
            around(saving.shard_optimizer),
            "a save before the first step would lack the moments that a load asks for",
        )
        for optimizer in (
            "distrib_optimizer:DistributedOptimizer",
            "optimizer:Float16OptimizerWithFloat16Params",
            "optimizer:FP32Optimizer",
        )
    ),
    Hook(
        "core.dist_checkpointing.serialization:load",
        around(loading.load),
        "what to ask of a checkpoint depends on what it holds",
        everywhere=True,
    ),
    *(
        Hook(
            f"core.dist_checkpointing.serialization:load_{part}",
            around(loading.load_part),
            _DAMAGE,
            everywhere=True,
        )
        for part in ("common_state_dict", "tensors_metadata", "sharded_metadata")
    ),
    *(
        Hook(f"training.checkpointing:{name}", around(check), _DAMAGE, everywhere=True)
        for name, check in (
            ("resolve_checkpoint_load_dir", resuming.resolve_folder),
            ("_resolve_load_iteration", resuming.resolve_iteration),
            ("_get_checkpoint_format", resuming.get_format),
            ("_load_non_persistent_base_checkpoint", resuming.load_non_persistent),
            ("load_checkpoint", resuming.load_checkpoint),
        )
    ),
    Hook(
        "core.dist_checkpointing.validation:_determine_missing_and_unexpected_keys",
        around(loading.mismatched_keys),
        "a strict load must not count histories, which are read apart or not needed",
    ),
    Hook(
        "core.transformer.module:MegatronModule.load_state_dict",
        around(loading.load_state_dict),
        "a damaged history is refused before the first layer is loaded",
    ),
)
