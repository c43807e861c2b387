"""Megatron's inference engines."""

from megatron_plugin.runtime.patching import Feature

FEATURES: tuple[Feature, ...] = ()
