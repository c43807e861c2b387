"""`batch_invariant_mode`: Megatron's switch turns ours, where it would patch TE."""

import torch
from megatron.core.transformer.custom_layers import batch_invariant_kernels

from megatron_plugin.runtime.patching import (
    Feature,
    IfMissing,
    Original,
    Patch,
    do_nothing,
    replace_with,
    wrap,
)
from te_backend.ops import batch_invariance


def _turn_on(original: Original, *args: object, **kwargs: object) -> None:
    batch_invariance.set_enabled(True)
    if not torch.cuda.is_available():  # Megatron has just given torch's operators Triton kernels.
        vars(batch_invariant_kernels)["_batch_invariant_LIB"]._destroy()
        vars(batch_invariant_kernels)["_batch_invariant_LIB"] = None


def _turn_off() -> None:
    batch_invariance.set_enabled(False)


_KERNELS = "core.transformer.custom_layers.batch_invariant_kernels"
_VERSION = "it asks for TE's version"

FEATURE = Feature(
    "batch_invariant_mode",
    [
        Patch(f"{_KERNELS}:_te_patch_for_batch_invariant", wrap(_turn_on), "it patches TE"),
        Patch(f"{_KERNELS}:_te_unpatch_for_batch_invariant", replace_with(_turn_off), "likewise"),
        Patch(
            f"{_KERNELS}:assert_te_supports_batch_invariant_attention",
            replace_with(do_nothing),
            _VERSION,
            everywhere=True,
            if_missing=IfMissing.SKIP,
        ),
        Patch(
            f"{_KERNELS}:te_supports_batch_invariant_attention",
            replace_with(lambda: True),
            _VERSION,
            everywhere=True,
            if_missing=IfMissing.SKIP,
        ),
    ],
    is_configured=lambda config: config.batch_invariant_mode,
)
