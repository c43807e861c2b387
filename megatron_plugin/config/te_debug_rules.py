"""Reads the sections of Transformer Engine's debug file, as rules of our own."""

import re
from collections.abc import Iterable, Iterator

import yaml

from megatron_plugin.config import debug_rules
from megatron_plugin.config.debug_rules import Fields, choices, listed
from megatron_plugin.config.yaml_file import Entry
from megatron_plugin.runtime.refusal import Refusal
from te_backend.debug.names import TENSORS
from te_backend.debug.rules import OPERANDS, Intervention, Layers, Pattern, Steps, Watch
from te_backend.debug.treatments import OFF

SECTION = ("enabled", "layers", "transformer_engine")
SELECTORS = ("exact_layer_names", "layer_name_regex_pattern", "layer_numbers", "layer_types")
GEMM_KEYS, TENSOR_KEYS = ("gemms", "gemms_struct"), ("tensors", "tensors_struct")
LOG_KEYS = (*TENSOR_KEYS, "stats", "freq", "start_step", "end_step", "start_end_list")
FEATURES = {  # each with its keys
    "LogTensorStats": LOG_KEYS,
    "LogFp8TensorStats": LOG_KEYS,
    "DisableQuantizationGEMM": GEMM_KEYS,
    "DisableQuantizationLayer": (),
    "DisableFP8GEMM": GEMM_KEYS,
    "DisableFP8Layer": (),
    "FakeQuant": (*GEMM_KEYS, *TENSOR_KEYS, "quant_format"),
    "PerTensorScaling": (*GEMM_KEYS, *TENSOR_KEYS),
}
FORMATS = {"FP8E4M3": "e4m3", "FP8E5M2": "e5m2"}
MOST_LAYERS = 10_000


def is_section(entry: Entry, has_an_options_name: bool) -> bool:
    """A section may have any name. Under an option's, `enabled` alone is more likely a mistake."""
    marks = {"transformer_engine"} if has_an_options_name else {"transformer_engine", "enabled"}
    is_mapping = isinstance(entry.node, yaml.MappingNode)
    return is_mapping and any(child.name in marks for child in entry.entries("key"))


def rules_of(section: Entry) -> Iterator[tuple[str, Watch | Intervention]]:
    """Each rule, after the name of the option that it joins."""
    fields = section.fields("key", SECTION, keep_empty=SECTION)
    if not _required(section, fields, "enabled").flag():
        return
    layers = _layers(_required(section, fields, "layers"))
    keys = {name.lower(): own for name, own in FEATURES.items()}
    features = _required(section, fields, "transformer_engine").entries("feature")
    # In TE, a tensor that is modified stays so, wherever FP8 is turned off.
    for feature in sorted(features, key=lambda one: not one.name.startswith("disable")):
        feature.check_name("feature", FEATURES)
        own = keys[feature.name]
        settings = feature.fields("key", ("enabled", *own), keep_empty=["enabled"])
        if "enabled" in settings and not settings["enabled"].flag():
            continue
        for for_gemm in _expanded(feature, settings, "gemm", own):
            for one in _expanded(feature, for_gemm, "tensor", own):
                if own is LOG_KEYS:
                    yield "statistics", _watch(feature, layers, one)
                else:
                    yield "interventions", _intervention(feature, layers, one)


def _required(parent: Entry, fields: Fields, name: str) -> Entry:
    if name not in fields:
        raise Refusal(f"{parent.where}: {parent.name} needs `{name}`")
    return fields[name]


def _expanded(feature: Entry, fields: Fields, noun: str, keys: tuple[str, ...]) -> list[Fields]:
    """Each item of a `NOUNs_struct` names its own noun, and overrides the keys around it."""
    struct = f"{noun}s_struct"
    if struct not in fields:
        if struct in keys:
            _required(feature, fields, f"{noun}s")
        return [fields]
    inner = [key for key in keys if key not in (*GEMM_KEYS, struct, f"{noun}s")]
    items = [(item, item.fields("key", (noun, *inner))) for item in listed(fields[struct])]
    return [{**fields, **own, f"{noun}s": _required(item, own, noun)} for item, own in items]


def _layers(entry: Entry) -> Layers:
    """As in TE, exact names outrank a pattern, and that outranks numbers and types."""
    fields, conditions = entry.fields("key", SELECTORS), []
    if names := fields.get("exact_layer_names"):
        words = [item.text() for item in listed(names)]
        conditions.append(tuple(Pattern(word, f"^{re.escape(_our_name(word))}$") for word in words))
    elif pattern := fields.get("layer_name_regex_pattern"):
        try:
            conditions.append((Pattern(pattern.text(), re.compile(pattern.text()).pattern),))
        except (re.error, OverflowError, RecursionError) as error:
            pattern.refuse(f"it is no regular expression: {error}")
    elif not fields:
        raise Refusal(f"{entry.where}: layers needs one of {', '.join(SELECTORS)}")
    else:
        if types := fields.get("layer_types"):
            conditions.append(debug_rules.types_of(types))
        numbers = fields.get("layer_numbers")
        if numbers and all(item.text().lower() != "all" for item in listed(numbers)):
            conditions.append(_numbered(debug_rules.ranges_of(numbers)))
    return Layers(entry.where, tuple(conditions))


def _our_name(name: str) -> str:
    """The names that TE's inspection library gives begin with `model.`, and count from 1."""
    own = re.sub(r"^model\.(module\.)*", "", name)
    return own if own == name else re.sub(r"(?<=layers\.)\d+", lambda n: str(int(n[0]) - 1), own)


def _numbered(runs: Iterable[tuple[int, int]]) -> tuple[Pattern, ...]:
    """Runs that overlap spell each number out only once."""
    patterns, spelt = [], -1
    for first, last in sorted(runs):
        rest = range(max(first, spelt) + 1, min(last, MOST_LAYERS) + 1)
        numbers, spelt = "|".join(map(str, (first, *rest))), max(spelt, last)
        patterns.append(Pattern(f"decoder.layers.{first}", rf"\.layers\.({numbers})\."))
    return tuple(patterns)


def _watch(feature: Entry, layers: Layers, fields: Fields) -> Watch:
    if "end_step" in fields and fields["end_step"].text() == "-1":  # never
        fields = {name: entry for name, entry in fields.items() if name != "end_step"}
    every, start, end = (
        fields[name].number(least) if name in fields else None
        for name, least in (("freq", 1), ("start_step", 0), ("end_step", 0))
    )
    runs = fields.get("start_end_list")
    for run in runs.items() if runs else ():
        if len(run.items()) == 1 and "-" not in run.items()[0].text():
            run.refuse("give each run's first and last step, as in [[10, 20]]")
    ranges = debug_rules.ranges_of(runs) if runs and runs.items() else ((start or 0, end),)
    tensors, names = choices(fields["tensors"], TENSORS, ()), _required(feature, fields, "stats")
    return debug_rules.watch(layers, tensors, Steps(every or 1, ranges, first=0), names)


def _intervention(feature: Entry, layers: Layers, fields: Fields) -> Intervention:
    treatment = "tensorwise" if feature.name == "pertensorscaling" else OFF
    if feature.name == "fakequant":
        treatment = FORMATS[_required(feature, fields, "quant_format").choice(FORMATS)]
    gemms = choices(fields.get("gemms"), OPERANDS, OPERANDS)
    return debug_rules.intervention(layers, treatment, gemms, fields.get("tensors"))
