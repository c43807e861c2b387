"""Which schedule each layer gets, from Megatron's `tp_comm_*` switches and the overlap file."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from megatron_plugin.config import options, yaml_file
from megatron_plugin.config.yaml_file import Entry
from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.refusal import Refusal
from te_backend.parallel.tensor.schedule import Method, Schedule, Schedules

if TYPE_CHECKING:
    from megatron.core.model_parallel_config import ModelParallelConfig

SETTING = "tp_comm_overlap_cfg"
COLUMN_LAYERS, ROW_LAYERS = ("qkv", "fc1"), ("proj", "fc2")
METHODS = ("ring_exchange", "pipeline", "bulk", "external")

# The methods that fit each buffer, the default first, as a gather (False) and as a sum (True).
_SUMS = ("ring_exchange", "pipeline")
_COLUMN: dict[str, dict[bool, tuple[str, ...]]] = {
    "fprop": {False: ("ring_exchange",)},
    "dgrad": {False: ("bulk",), True: _SUMS},
    "wgrad": {True: ("bulk",)},
}
_ROW: dict[str, dict[bool, tuple[str, ...]]] = {
    "fprop": {True: _SUMS},
    "dgrad": {False: ("ring_exchange",)},
    "wgrad": {False: ("external",)},
}
BUFFERS = {
    f"{layer}_{gemm}": uses
    for layers, gemms in ((COLUMN_LAYERS, _COLUMN), (ROW_LAYERS, _ROW))
    for layer in layers
    for gemm, uses in gemms.items()
}
# These tune TE's communication kernels, and we have none. NeMo gives some of them odd values.
TE_ONLY_KEYS = (
    *("num_sm", "cga_size", "set_sm_margin", "atomic_gemm", "use_ce", "fp8_buf"),
    *("comm_priority", "gemm_priority", "pipeline_rs_overlap_first_gemm"),
)
KEYS = ("method", "num_splits", "aggregate", "is_reduce_scatter", *TE_ONLY_KEYS)
DEPRECATED_SWITCHES = {
    "tp_comm_split_ag": True,
    "tp_comm_split_rs": True,
    "tp_comm_atomic_ag": False,
    "tp_comm_atomic_rs": False,
}


class _Buffer(NamedTuple):
    """What the file says of one buffer. `sums` is None if it does not say what the buffer does."""

    where: str
    sums: bool | None
    fields: dict[str, Any]  # of a Schedule


_selected: dict[str, _Buffer] | None = None
_from_options: tuple[options.Options | None, dict[str, _Buffer]] = (None, {})


def select(source: str | Path | Mapping[str, object] | None) -> None:
    """Reads `--tp-comm-overlap-cfg` for the layers built from now on. None leaves it to Options."""
    global _selected
    _selected = None if source is None else _read(source)


def schedules_for(config: "ModelParallelConfig", layer: str | None) -> Schedules:
    """`layer` is Megatron's `tp_comm_buffer_name`. Experts reuse the names, so must not ask."""
    if not (config.tp_comm_overlap and config.sequence_parallel):
        return Schedules()
    if changed := [
        k for k, default in DEPRECATED_SWITCHES.items() if getattr(config, k) != default
    ]:
        notice(
            f"{', '.join(changed)}: deprecated and without effect; use tp_comm_overlap_ag or _rs"
        )
    gathers = config.tp_comm_overlap_ag
    if layer in ROW_LAYERS:
        return Schedules(
            _site(f"{layer}_fprop", True, config.tp_comm_overlap_rs),
            _site(f"{layer}_dgrad", False, gathers),
        )
    if layer not in COLUMN_LAYERS:
        return Schedules()

    enabled = not getattr(config, f"tp_comm_overlap_disable_{layer}")
    forward = _site(f"{layer}_fprop", False, gathers and enabled)
    if config.tp_comm_overlap_rs_dgrad and enabled:  # it replaces both bulk overlaps
        _site(f"{layer}_wgrad", True, on=False)
        return Schedules(forward, None, _site(f"{layer}_dgrad", True, on=True))
    return Schedules(
        forward,
        _site(f"{layer}_dgrad", False, config.tp_comm_bulk_dgrad),
        _site(f"{layer}_wgrad", True, config.tp_comm_bulk_wgrad),
    )


def _site(name: str, sums: bool, on: bool) -> Schedule | None:
    default = Schedule(cast(Method, BUFFERS[name][sums][0]))
    buffer = _buffers().get(name)
    if buffer is None:
        return default if on else None
    if not on:
        notice(f"{buffer.where}: {name} is unused, since Megatron's tp_comm_* switches turn it off")
        return None
    if buffer.sums not in (None, sums):
        layer = name.removesuffix("_dgrad")
        raise Refusal(
            f"{buffer.where}: {name} is set up as a bulk all-gather, but tp_comm_overlap_rs_dgrad "
            "makes it a reduce-scatter; use ring_exchange or pipeline, or turn that switch off"
            if sums
            else f"{buffer.where}: {name} is set up as a reduce-scatter; use the method bulk, or "
            f"turn tp_comm_overlap_rs_dgrad on and tp_comm_overlap_disable_{layer} off"
        )
    return default._replace(**buffer.fields)


def _buffers() -> dict[str, _Buffer]:
    global _from_options
    if _selected is not None:
        return _selected
    if (chosen := options.selected()) is not _from_options[0]:
        path = chosen.tp_comm_overlap_cfg
        _from_options = (chosen, _read(path) if path else {})
    return _from_options[1]


def _read(source: str | Path | Mapping[str, object]) -> dict[str, _Buffer]:
    if isinstance(source, str | Path):
        root = yaml_file.read(Path(source), SETTING)
    else:
        root = yaml_file.from_values(source, SETTING)
    entries = root.entries("buffer")
    used = {node for entry in entries if entry.name in BUFFERS for node in entry.nodes()}
    buffers: dict[str, _Buffer] = {}
    idle: list[str] = []
    for entry in entries:
        # Another name may hold anchors for the buffers, unless it looks like a misspelt one.
        misspelt = difflib.get_close_matches(entry.name, BUFFERS, cutoff=0.8)
        if not misspelt and not used.isdisjoint(entry.nodes()):
            notice(f"{entry.where}: {entry.name} is no buffer, and only lends its anchors")
            continue
        entry.check_name("buffer", BUFFERS)
        if not entry.is_empty:  # NeMo writes null for a buffer that it leaves alone
            buffers[entry.name] = _read_buffer(entry, idle)
    if idle:
        notice(f"{root.source}: these have no effect here: {', '.join(dict.fromkeys(idle))}")
    return buffers


def _read_buffer(buffer: Entry, idle: list[str]) -> _Buffer:
    """Adds what is valid but means nothing to `idle`."""
    keys = buffer.fields("key", KEYS, keep_empty=KEYS)
    idle += [key for key in keys if key in TE_ONLY_KEYS]

    uses = BUFFERS[buffer.name]
    fields: dict[str, Any] = {}
    if said := keys.get("is_reduce_scatter"):
        if (sums := said.flag()) not in uses:
            said.refuse(f"{buffer.name} is {'an all-gather' if sums else 'a reduce-scatter'}")
        uses = {sums: uses[sums]}
    if said := keys.get("method"):
        fields["method"] = said.choice(METHODS)
        fitting = [method for methods in uses.values() for method in methods]
        if fields["method"] not in fitting:
            condition = " with this is_reduce_scatter" if uses != BUFFERS[buffer.name] else ""
            said.refuse(f"{buffer.name}{condition} takes {' or '.join(fitting)}")
        uses = {sums: methods for sums, methods in uses.items() if fields["method"] in methods}
    elif "num_splits" in keys and buffer.name in ("proj_fprop", "fc2_fprop"):
        fields["method"] = "pipeline"  # TE's default there, which such a file counts on

    possible = [fields["method"]] if fields else [methods[0] for methods in uses.values()]
    if possible == ["external"]:  # TE's second gather of a gradient, which only MXFP8 needs
        idle.append(buffer.name)
    if "num_splits" in keys:
        fields["num_splits"] = keys["num_splits"].number(1 if "pipeline" in possible else 0)
    if "aggregate" in keys:
        fields["aggregate"] = keys["aggregate"].flag()
    for key, method in (("num_splits", "pipeline"), ("aggregate", "ring_exchange")):
        if key in fields and possible != [method] and fields.pop(key):
            idle.append(f"{key} of {buffer.name} (it needs the method {method})")
    return _Buffer(buffer.where, next(iter(uses)) if len(uses) == 1 else None, fields)
