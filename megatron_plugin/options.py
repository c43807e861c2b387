"""What Megatron's own settings cannot express, and the YAML file that holds it."""

import dataclasses
import difflib
import os
from pathlib import Path
from typing import Any

import yaml

LARGEST_FILE = 1 << 20
FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Opt-ins that change numerics, or trade time for memory.

    Attributes:
        fp8_output_head: Runs the output layer in the model's FP8 recipe.
        loss_chunk_tokens: Computes the output layer and the loss for this many tokens at a time,
            and again in backward, so that all logits are never held. 0 turns it off.
        fp8_fc1_output: Keeps the MLP's first output for backward in block-scaled FP8.
        fast_backward: Lets the backward FP8 GEMMs accumulate fast, as the forward ones do.
    """

    fp8_output_head: bool = False
    loss_chunk_tokens: int = 0
    fp8_fc1_output: bool = False
    fast_backward: bool = False

    def __post_init__(self) -> None:
        for name, kind in KINDS.items():
            value = getattr(self, name)
            if type(value) is not kind or value < 0:
                raise ValueError(f"the option {name} is {value!r}; {EXPECTED[kind]}")


KINDS: dict[str, Any] = {field.name: type(field.default) for field in dataclasses.fields(Options)}
EXPECTED = {bool: "set it to true or false", int: "set it to a whole number, 0 or more"}

_selected: Options | None = None


def select(options: Options | None) -> None:
    global _selected
    if options is not None and not isinstance(options, Options):
        raise TypeError(f"pass enable() a megatron_plugin.Options, not {options!r}")
    if options is None and _selected is None:
        path = os.environ.get("TE_BACKEND_CONFIG")
        options = read(Path(path).expanduser()) if path else Options()
    _selected = options or _selected


def selected() -> Options:
    return _selected or Options()


def read(path: Path) -> Options:
    """Reads the nodes, not the values, so that errors have lines and no alias is ever expanded."""
    try:
        with path.open("rb") as file:
            text = file.read(LARGEST_FILE + 1)
        if len(text) > LARGEST_FILE:
            raise ValueError(f"{path} is larger than 1 MiB, so it is no options file")
        root = yaml.compose(text, yaml.SafeLoader)
    except OSError as error:
        raise ValueError(f"TE_BACKEND_CONFIG names {path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if root is None or root.tag.endswith(":null"):
        return Options()
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path}, line {root.start_mark.line + 1}: write 'option: value' lines")

    values: dict[str, Any] = {}
    for key, node in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        name = _word(key).replace("-", "_")
        if name not in KINDS:
            nearest = difflib.get_close_matches(name, KINDS, n=1, cutoff=0)[0]
            raise ValueError(f"{where}: there is no option {name!r}; did you mean {nearest!r}?")
        if name in values:
            raise ValueError(f"{where}: {name} is set twice; keep one")
        word = _word(node)
        if KINDS[name] is bool and word in FLAGS:
            values[name] = FLAGS[word]
        elif KINDS[name] is int and word.isdecimal():
            values[name] = int(word)
        else:
            raise ValueError(f"{where}: {name} is {word!r}; {EXPECTED[KINDS[name]]}")
    return Options(**values)


def _word(node: yaml.Node) -> str:
    return node.value.strip().lower() if isinstance(node, yaml.ScalarNode) else "a list or mapping"
