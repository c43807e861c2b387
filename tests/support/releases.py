"""Skips what the installed release of Megatron does not have."""

import dataclasses

import pytest

LACKS = "this Megatron lacks"
OLD_FIELDS = {"hybrid_context_parallel", "moe_use_legacy_grouped_gemm"}  # The newest has neither.


def has_module(name):
    from megatron_plugin.runtime import compat

    return compat.has_module(name)


def has_field(name):
    from megatron.core.transformer import MLATransformerConfig

    return name in {field.name for field in dataclasses.fields(MLATransformerConfig)}


def has(target):
    from megatron_plugin.runtime import compat

    return compat.find(target) is not None


def require_newer_checkpoint_format():
    reader = "core.dist_checkpointing.serialization:_legacy_common_state_exists"
    require(has(reader), "a reader for checkpoints without common.pt")


def is_newest():
    from megatron_plugin.runtime import compat

    return compat.VERSION.startswith(compat.TESTED_RELEASES[-1])


def require(is_there, what):
    """On the newest release nothing is skipped, so that a misspelt name fails."""
    if not (is_there or is_newest()):
        pytest.skip(f"{LACKS} {what}")
