"""The rows of the hook table that checkpoints need."""

from megatron_plugin.checkpoints import loading, saving
from megatron_plugin.patching import Hook, around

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
