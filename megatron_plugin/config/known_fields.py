"""Finds the settings that a newer Megatron, or a fork, has added to `TransformerConfig`.

Such a setting may change what a layer computes, in code that a fused block would skip.
`known_fields.txt` lists the fields of all tested releases.
"""

import dataclasses
from importlib import resources

from megatron.core.transformer import TransformerConfig

_KNOWN = {*resources.files(__package__).joinpath("known_fields.txt").read_text().split()}
NEW_FIELDS = {
    field.name: field.default_factory() if callable(field.default_factory) else field.default
    for field in dataclasses.fields(TransformerConfig)
    if field.name not in _KNOWN
}


def unknown_settings(config: TransformerConfig) -> list[str]:
    """The new fields that are not at their defaults."""
    return [name for name, default in NEW_FIELDS.items() if getattr(config, name) != default]
