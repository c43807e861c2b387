"""Rules that hold for the whole tree: which way imports point, and what is public."""

import ast
import collections
import graphlib
import inspect
import itertools
import typing

import pytest
from support.jobs import ROOT
from support.models import make_config, make_model, start_megatron
from torch import nn

import megatron_plugin
import te_backend
from megatron_plugin.cli.check import command, kernels
from megatron_plugin.cli.report import reading, series
from te_backend.debug import names as statistics
from te_backend.fp8.recipes import RECIPES
from te_backend.offload.forward_pass import ForwardPass
from te_backend.offload.offload import Summary

# In each package, a part may import only those that come after it. "" is the package's own module.
LAYERS = {
    "te_backend": (
        "",
        "debug",
        "layers",
        "fp8",
        "parallel",
        "attention",
        "offload",
        "optimizer",
        "ops",
    ),
    "megatron_plugin": (
        *("__main__", "cli", "startup", "", "patches", "debug", "modules", "checkpoints"),
        *("config", "runtime"),
    ),
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in LAYERS
    for path in (ROOT / package).rglob("*.py")
}

# Users' code depends on every word here. A release may add to it, and must change nothing.
LAYER = (
    "recipe=None, amax_group=None, accumulate_main_grad=False, deterministic=False, device=None, "
    "dtype=None"
)
SPLIT = f"group=None, sequence_parallel=False, {LAYER}"
NORM = (
    "features, eps=1e-05, *, zero_centered=False, accumulate_main_grad=False, device=None, "
    "dtype=None"
)
RECIPE = "fp8_wgrad=True, fast_forward=False, fast_backward=False"
PROMISED = {
    "ActivationOffload": (
        "layers, offloaded, *, min_elements=262144, max_pinned_bytes=None, "
        "double_buffering=False, retain_pinned_buffers=False"
    ),
    "ActivationOffload.forward_pass": "",
    "ActivationOffload.summary": "",
    "Attention": (
        "*, causal=True, dropout=0.0, scale=None, deterministic=False, window=(-1, -1), "
        "bottom_right=False, group=None, exchange='p2p', subgroups=None, softcap=None, fp8=False"
    ),
    "Attention.forward": (
        "query, key, value, *, packing=None, padding=None, mask=None, bias=None, sinks=None"
    ),
    "BlockwiseScaling": f"*, format='e4m3', {RECIPE}",
    "ColumnParallelLinear": f"in_features, out_features, bias=True, *, {SPLIT}",
    "ColumnParallelLinear.forward": "x",
    "ColumnParallelLinear.reset_parameters": "",
    "DelayedScaling": (
        f"*, format='hybrid', {RECIPE}, history_length=1024, algorithm='max', margin=0"
    ),
    "ForwardPass.release": "layer",
    "ForwardPass.start_offload": "layer",
    "ForwardPass.start_reload": "layer",
    "GroupedLinear": f"num_groups, in_features, out_features, bias=True, *, {LAYER}",
    "GroupedLinear.forward": "x, counts",
    "GroupedLinear.reset_parameters": "",
    "GroupedMLP": (
        f"num_groups, features, hidden_features, bias=False, *, activation='swiglu', {LAYER}"
    ),
    "GroupedMLP.forward": "x, counts, weights=None",
    "LayerNorm": NORM,
    "LayerNorm.forward": "x",
    "LayerNorm.reset_parameters": "",
    "Linear": f"in_features, out_features, bias=True, *, {LAYER}",
    "Linear.forward": "x",
    "Linear.reset_parameters": "",
    "NormLinear": (
        "in_features, out_features, bias=True, *, normalization='LayerNorm', eps=1e-05, "
        f"zero_centered=False, {SPLIT}"
    ),
    "NormLinear.forward": "x",
    "NormLinear.reset_parameters": "",
    "Packing": "cu_seqlens, max_seqlen=None, cu_seqlens_padded=None",
    "RMSNorm": NORM,
    "RMSNorm.forward": "x",
    "RMSNorm.reset_parameters": "",
    "RowParallelLinear": f"in_features, out_features, bias=True, *, {SPLIT}",
    "RowParallelLinear.forward": "x",
    "RowParallelLinear.reset_parameters": "",
    "Summary": "passes, bytes_moved, bytes_skipped, seconds_stalled, pinned_bytes",
    "TensorwiseScaling": f"*, format='hybrid', {RECIPE}",
    "begin_step": "model",
    "Options": (
        "*, fp8_output_head=False, loss_chunk_tokens=0, fp8_fc1_output=False, fast_forward=False, "
        "fast_backward=False, overlap_auto=False, overlap_timeout_seconds=600, "
        "async_amax_reduction=False, tp_comm_overlap_cfg=None, offload_auto=False, "
        "offload_pinned_gib=0, statistics=(), dumps=(), interventions=(), statistics_folder=None"
    ),
    "enable": "options=None",
    "get_gpt_layer_spec": "config, vp_stage=None",
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(module):
    """The project's modules that it imports, be that at its top or inside a function."""
    for name in imports_of(MODULES[module]):
        if found := next((one for one in (name, name.rpartition(".")[0]) if one in MODULES), None):
            yield found


def rank_of(module):
    package, part, *_ = *module.split("."), ""
    return package == "te_backend", LAYERS[package].index(part)


def test_imports_point_one_way():
    wrong = [(a, b) for a in MODULES for b in own_imports(a) if rank_of(a) > rank_of(b)]
    assert not wrong


def test_no_modules_or_folders_import_each_other():
    needs = collections.defaultdict(set)
    for module in MODULES:
        for other in own_imports(module):
            # An import counts between the two modules, and between the folders that part them.
            mine, its = module.split("."), other.split(".")
            shared = len([*itertools.takewhile(bool, map(str.__eq__, mine, its))])
            needs[module].add(other)
            if min(len(mine), len(its)) > shared:
                needs["/".join(mine[: shared + 1])].add("/".join(its[: shared + 1]))
    order = list(graphlib.TopologicalSorter(needs).static_order())  # It raises on a cycle.
    assert order.index("te_backend.layers.core") < order.index("te_backend.layers.dense.linear")


def test_only_the_plugin_imports_megatron():
    of_backend = [path for module, path in MODULES.items() if module.startswith("te_backend")]
    assert not [name for path in of_backend for name in imports_of(path) if "megatron" in name]


def test_modules_that_start_without_torch_have_the_backends_names():
    assert series.TENSORS == statistics.TENSORS
    assert {"": "", **reading.PREFIXES} == statistics._PREFIXES
    assert command.RECIPES == tuple(kernels.RECIPES) == ("bf16", *RECIPES)


def public():
    """Every class, function and method that a user can reach, by name."""
    found = {
        name: getattr(package, name)
        for package in (te_backend, megatron_plugin)
        for name in package.__all__
        if name != "hybrid_stack_spec"  # a value, and asking for it patches Megatron
    }
    found["Summary"] = Summary
    # A ForwardPass is handed to the user, who never makes one.
    for name, kind in [*found.items(), ("ForwardPass", ForwardPass)]:
        if inspect.isclass(kind) and kind is not Summary:
            inherited = {*dir(nn.Module)} - {"forward"} if issubclass(kind, nn.Module) else ()
            for method, value in inspect.getmembers(kind, inspect.isroutine):
                if not method.startswith("_") and method not in inherited:
                    found[f"{name}.{method}"] = value
    return found


PUBLIC = public()
every_public_name = pytest.mark.parametrize("name", PUBLIC)


def arguments_of(name):
    """Without annotations or `self`, and with `**settings` spelt out as `Linear` has them."""
    for argument in inspect.signature(PUBLIC[name]).parameters.values():
        if argument.kind is argument.VAR_KEYWORD:
            [keywords] = typing.get_args(argument.annotation)
            of_linear = {one.name: one for one in arguments_of("Linear")}
            yield from (of_linear[keyword] for keyword in typing.get_type_hints(keywords))
        elif argument.name != "self":
            yield argument.replace(annotation=argument.empty)


def test_the_public_surface_is_as_promised():
    signatures = {name: str(inspect.Signature(list(arguments_of(name))))[1:-1] for name in PUBLIC}
    assert signatures == PROMISED
    assert "hybrid_stack_spec" in megatron_plugin.__all__


@every_public_name
def test_it_has_a_docstring_of_its_own(name):
    # Dataclasses and named tuples make one up from their signature.
    assert PUBLIC[name].__doc__ and not PUBLIC[name].__doc__.startswith(f"{name}(")


def test_offload_pinned_gib_limits_the_pool(megatron):
    start_megatron(offload_pinned_gib=3)
    model = make_model(cpu_offloading=True, cpu_offloading_num_layers=1)
    assert model.decoder.activation_offload._prepare().pool._limit == 3 * 2**30


def test_vp_stage_picks_its_own_layers(megatron):
    config = make_config(
        num_layers=4,
        pipeline_model_parallel_size=2,
        virtual_pipeline_model_parallel_size=2,
        num_moe_experts=2,
        moe_layer_freq=[0, 0, 1, 0],
        add_bias_linear=False,
    )
    [first], [third] = (
        megatron_plugin.get_gpt_layer_spec(config, vp_stage=stage).layer_specs for stage in (0, 1)
    )
    assert ["MoELayer" in repr(layer.submodules.mlp) for layer in (first, third)] == [False, True]
