"""Where checkpoints of Megatron's local spec differ from those of TE's spec, and so from ours."""

from megatron.core.dist_checkpointing import load_common_state_dict
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedStateDict

from megatron_plugin.config.validation import BACKEND_IMPL
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.refusal import Refusal


def key_of(key: str) -> str:
    """The local spec names the norm before the experts as if the MLP were dense."""
    return key.replace(".pre_mlp_layernorm.", ".mlp.linear_fc1.layer_norm_")


def check_optimizer(request: ShardedStateDict, folder: str, has_our_layers: bool) -> None:
    """Flat buffers go by the order of parameters, so Megatron would load them to the wrong ones."""
    if not any(".gbuf_idx_" in getattr(value, "key", "") for value in nested_values(request)):
        return
    saved = getattr(load_common_state_dict(folder).get("args"), "transformer_impl", None)
    own = BACKEND_IMPL if has_our_layers else compat.trainer_flag("transformer_impl")
    if {saved, own} == {"local", BACKEND_IMPL}:
        spec = "the local spec's" if saved == "local" else "the TE spec's"
        raise Refusal(
            f"the optimizer state in {folder} is in {spec} order of parameters; save it "
            "with --dist-ckpt-optim-fully-reshardable, or load with --no-load-optim"
        )
