"""What Megatron's own settings cannot express, and the YAML file that holds it."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from megatron_plugin.config import debug_rules, te_debug_rules, yaml_file
from megatron_plugin.runtime.refusal import going_on, refuse, together


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Opt-ins that change numerics or trade time for memory, communication, and debugging.

    Attributes:
        fp8_output_head: Runs the output layer in the model's FP8 recipe.
        loss_chunk_tokens: Computes the output layer and the loss for this many tokens at a time,
            and again in backward, so that all logits are never held. 0 turns it off.
        fp8_fc1_output: Keeps the MLP's first output for backward in block-scaled FP8.
        fast_forward: Lets the forward FP8 GEMMs accumulate fast, at some cost in accuracy.
        fast_backward: The same for the backward ones.
        overlap_auto: Times each overlap site against NCCL at start-up, and keeps the faster.
        overlap_timeout_seconds: How long a rank waits for a peer's data before it raises.
        async_amax_reduction: All-reduces amax beside other work, with identical results.
        tp_comm_overlap_cfg: The overlap file, where Megatron's flag of that name gives none.
        offload_auto: Offloads as many activations as the measured link to the host can hide.
        offload_pinned_gib: The most pinned memory that a rank's offload may take. 0 stands for
            its GPU's share of half the machine's memory.
        statistics: Rules for what to measure, as mappings with the keys of docs/debugging.md.
        dumps: Rules for which tensors to write to files.
        interventions: Rules for which GEMMs to run in another precision.
        statistics_folder: Where the log and the dumps go.
    """

    fp8_output_head: bool = False
    loss_chunk_tokens: int = 0
    fp8_fc1_output: bool = False
    fast_forward: bool = False
    fast_backward: bool = False
    overlap_auto: bool = False
    overlap_timeout_seconds: int = 600
    async_amax_reduction: bool = False
    tp_comm_overlap_cfg: str | Path | None = None
    offload_auto: bool = False
    offload_pinned_gib: int = 0
    statistics: Sequence[Any] = ()
    dumps: Sequence[Any] = ()
    interventions: Sequence[Any] = ()
    statistics_folder: str | Path | None = None

    def __post_init__(self) -> None:
        with together():
            for name, value in vars(self).items():
                if name in debug_rules.READERS:
                    with going_on():
                        object.__setattr__(self, name, debug_rules.from_values(name, value))
                elif not (kind := KINDS[name]).accepts(value):
                    refuse([f"the option {name} is {value!r}; set it to {kind.expected}"])


class Kind(NamedTuple):
    """The values that an option takes: from a file, which is read loosely, and from Python."""

    read: Callable[[yaml_file.Entry], object]
    accepts: Callable[[object], bool]
    expected: str


def _whole_number(least: int) -> Kind:
    return Kind(
        read=lambda entry: entry.number(least),
        accepts=lambda value: type(value) is int and value >= least,
        expected=f"a whole number, {least} or more",
    )


FLAG = Kind(yaml_file.Entry.flag, lambda value: type(value) is bool, "true or false")
PATH = Kind(
    yaml_file.Entry.path, lambda value: isinstance(value, str | Path | None), "a file's path"
)

DEFAULTS = {field.name: field.default for field in dataclasses.fields(Options)}
# This covers every option but the lists of rules, whose table is `debug_rules.READERS`.
KINDS = {
    **{name: FLAG for name, default in DEFAULTS.items() if type(default) is bool},
    "loss_chunk_tokens": _whole_number(least=0),
    "overlap_timeout_seconds": _whole_number(least=1),
    "offload_pinned_gib": _whole_number(least=0),
    "tp_comm_overlap_cfg": PATH,
    "statistics_folder": PATH,
}

_selected: Options | None = None


def select(options: Options | None) -> None:
    global _selected
    if options is not None and not isinstance(options, Options):
        raise TypeError(f"pass enable() a megatron_plugin.Options, not {options!r}")
    if options is None and _selected is None:
        path = os.environ.get("TE_BACKEND_CONFIG")
        options = read(Path(path)) if path else Options()
    _selected = options or _selected


def selected() -> Options:
    return _selected or Options()


def has_debug_rules(chosen: Options) -> bool:
    return bool(chosen.statistics or chosen.dumps or chosen.interventions)


def read(path: Path) -> Options:
    values: dict[str, Any] = {name: [] for name in debug_rules.READERS}
    with together():
        for entry in yaml_file.read(path, "TE_BACKEND_CONFIG").entries("option"):
            with going_on():
                _read_entry(entry, values)
    return Options(**values)


def _read_entry(entry: yaml_file.Entry, values: dict[str, Any]) -> None:
    if te_debug_rules.is_section(entry, has_an_options_name=entry.name in DEFAULTS):
        for name, rule in te_debug_rules.rules_of(entry):
            values[name].append(rule)
        return
    entry.check_name("option", DEFAULTS)
    if entry.name in debug_rules.READERS:
        values[entry.name] += debug_rules.rules_of(entry)
    else:
        values[entry.name] = KINDS[entry.name].read(entry)
