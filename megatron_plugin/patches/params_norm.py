"""`--log-params-norm`, where the masters are not where Megatron looks for them."""

from torch import Tensor, nn

from megatron_plugin.runtime import compat
from megatron_plugin.runtime.patching import Feature, IfMissing, Original, Patch, wrap


def _calc_params_l2_norm(
    original: Original, model: nn.Module | list[nn.Module], *args: object, **kwargs: object
) -> object:
    """Each weight passes for its own master, since Megatron would otherwise copy all to FP32."""
    chunks = model if isinstance(model, list) else [model]
    weights = (weight for chunk in chunks for weight in chunk.parameters())
    saved = {
        weight: {name: vars(weight)[name] for name in ("main_param", "main_param_sharded")}
        for weight in weights
        if getattr(weight, "has_master_in_adam", False) and hasattr(weight, "main_param")
    }
    for weight in saved:
        vars(weight).update(main_param=weight.detach(), main_param_sharded=False)
    try:
        return original(model, *args, **kwargs)
    finally:
        for weight, attributes in saved.items():
            vars(weight).update(attributes)


def _get_param_data(
    original: Original, param: Tensor, *args: object, **kwargs: object
) -> tuple[Tensor | None, bool]:
    """The values to count, and whether each data-parallel rank has another part of them."""
    if compat.trainer_flag("use_torch_fsdp2"):
        return param.detach(), True
    return original(param, *args, **kwargs)


FEATURE = Feature(
    "log_params_norm",
    [
        Patch(
            "training.utils:calc_params_l2_norm",
            wrap(_calc_params_l2_norm),
            "it counts nothing if Adam has the masters",
            everywhere=True,
        ),
        Patch(
            "training.utils.common_utils:_get_param_data",
            wrap(_get_param_data),
            "it counts only one rank's shards under FSDP2",
            if_missing=IfMissing.SKIP,
        ),
    ],
    is_configured=lambda flags: getattr(flags, "log_params_norm", False),
)
