"""`--log-params-norm`, where the masters are not where Megatron looks for them."""

from torch import Tensor

from megatron_plugin.runtime import compat
from megatron_plugin.runtime.patching import Feature, IfMissing, Original, Patch, wrap


def _get_param_data(
    original: Original, param: Tensor, *args: object, **kwargs: object
) -> tuple[Tensor | None, bool]:
    """The values to count, and whether each data-parallel rank has another part of them."""
    if compat.find("training.global_vars:get_args")().use_torch_fsdp2:
        return param.detach(), True
    if getattr(param, "has_master_in_adam", False):
        return param.detach(), False
    return original(param, *args, **kwargs)


FEATURE = Feature(
    "log_params_norm",
    [
        Patch(
            "training.utils.common_utils:_get_param_data",
            wrap(_get_param_data),
            "it counts nothing if Adam has the masters, and only one rank's shards under FSDP2",
            if_missing=IfMissing.SKIP,
        )
    ],
    is_configured=lambda flags: getattr(flags, "log_params_norm", False),
)
