"""What the frameworks on top of Megatron need."""

from megatron_plugin.runtime.patching import Feature

FEATURES: tuple[Feature, ...] = ()


def install() -> None:
    pass
