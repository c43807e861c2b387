"""Where checkpoints of Megatron's local spec differ from those of TE's spec, and so from ours."""

from typing import Any

from megatron.core.dist_checkpointing import load_common_state_dict
from megatron.core.dist_checkpointing.dict_utils import nested_values


def key_of(key: str) -> str:
    """The local spec names the norm before the experts as if the MLP were dense."""
    return key.replace(".pre_mlp_layernorm.", ".mlp.linear_fc1.layer_norm_")


def check_optimizer(request: Any, folder: str) -> None:
    """Flat buffers go by the order of parameters, so Megatron would load them to the wrong ones."""
    if not any(".gbuf_idx_" in getattr(value, "key", "") for value in nested_values(request)):
        return
    if getattr(load_common_state_dict(folder).get("args"), "transformer_impl", None) == "local":
        raise ValueError(
            f"the optimizer state in {folder} is in the local spec's order of parameters; save it "
            "with --dist-ckpt-optim-fully-reshardable, or load with --no-load-optim"
        )
