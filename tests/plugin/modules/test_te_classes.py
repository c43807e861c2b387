"""Megatron's names for TE's classes, used as specs and frameworks use them."""

import ast
import copy
import inspect
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.models import (
    DEVICE,
    FP8,
    FP32,
    LLAMA,
    Trainer,
    assert_same_training,
    fused_blocks_run,
    make_model,
    seeded_config,
    start_megatron,
)
from support.numerics import error
from support.ranks import run_ranks
from support.releases import has_field, require

from te_backend.layers import core
from te_backend.ops import gemm

pytestmark = [pytest.mark.usefixtures("megatron"), pytest.mark.every_release]

LINEARS = ("TELinear", "TEColumnParallelLinear", "TERowParallelLinear")
FUSED = "TELayerNormColumnParallelLinear"
GROUPED = ("TEGroupedLinear", "TEColumnParallelGroupedLinear", "TERowParallelGroupedLinear")
KEYWORDS = {
    "TELinear": dict(parallel_mode="duplicated", skip_weight_param_allocation=False),
    "TERowParallelLinear": dict(input_is_parallel=True),
    "TEGroupedLinear": dict(parallel_mode="column"),
    **dict.fromkeys(("TEColumnParallelLinear", FUSED), dict(gather_output=False)),  # noqa: RUF024
}


def te(name=None):
    from megatron.core.extensions import transformer_engine

    return getattr(transformer_engine, name) if name else transformer_engine


def build(name, config=None, **given):
    sizes = (2, 16, 24) if name in GROUPED else (16, 24)
    keywords = dict(bias=True, skip_bias_add=False, is_expert=name in GROUPED)
    keywords |= KEYWORDS.get(name, {}) | given
    config = config or seeded_config(**FP32)
    layer = te(name)(*sizes, config=config, init_method=torch.nn.init.normal_, **keywords)
    for parameter_name, parameter in layer.named_parameters():
        if "bias" in parameter_name:
            torch.nn.init.constant_(parameter, 0.5)
    return layer.to(DEVICE)


def tokens(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


@pytest.mark.parametrize("name", [*LINEARS, FUSED, *GROUPED, "TEDotProductAttention"])
def test_a_class_has_the_name_bases_and_parameters_of_megatrons(name):
    nodes = ast.walk(ast.parse(inspect.getsource(te())))
    [theirs] = [node for node in nodes if isinstance(node, ast.ClassDef) and node.name == name]
    ours = te(name)
    assert ours.__name__ == name
    assert all(issubclass(ours, te(base.id)) for base in theirs.bases if hasattr(base, "id"))
    for method in theirs.body:
        if getattr(method, "name", None) in ("__init__", "forward"):
            own = list(inspect.signature(getattr(ours, method.name)).parameters)
            positional = [argument.arg for argument in method.args.args]
            assert own[: len(positional)] == positional
            assert {argument.arg for argument in method.args.kwonlyargs} <= {*own}


def named_spec(config):
    """As a framework writes one, with nothing from the plugin."""
    from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
    from megatron.core.transformer import attention, mlp, transformer_layer
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.spec_utils import ModuleSpec

    fused, row = te(FUSED), te("TERowParallelLinear")
    parts = attention.SelfAttentionSubmodules(fused, te("TEDotProductAttention"), row)
    parts.linear_proj, parts.q_layernorm, parts.k_layernorm = row, te("TENorm"), te("TENorm")
    layers = transformer_layer.TransformerLayerSubmodules(
        self_attention=ModuleSpec(
            attention.SelfAttention, dict(attn_mask_type=AttnMaskType.causal), parts
        ),
        self_attn_bda=get_bias_dropout_add,
        mlp=ModuleSpec(mlp.MLP, submodules=mlp.MLPSubmodules(linear_fc1=fused, linear_fc2=row)),
        mlp_bda=get_bias_dropout_add,
    )
    return ModuleSpec(transformer_layer.TransformerLayer, submodules=layers)


def test_a_spec_that_names_them_runs_the_same_fused_blocks_as_ours():
    fields = dict(LLAMA, **FP8["delayed"], qk_layernorm=True)
    named, ours = Trainer(make_model(named_spec, **fields), 1), Trainer(make_model(**fields), 1)
    with fused_blocks_run() as blocks:
        assert_same_training(named, ours, steps=2)
    assert blocks == ["project_qkv", "mlp"] * 8


def test_subclasses_in_a_spec_are_called():
    class Doubled(te("TERowParallelLinear")):
        def forward(self, x):
            output, bias = super().forward(x)
            return 2 * output, bias

    def spec(config):
        layer = named_spec(config)
        layer.submodules.mlp.submodules.linear_fc2 = Doubled
        return layer

    fields = dict(LLAMA, **FP32, qk_layernorm=True)
    doubled, plain = make_model(spec, **fields), make_model(**fields)
    for layer in plain.decoder.layers:
        layer.mlp.linear_fc2.weight.data *= 2
    assert error(Trainer(doubled).gradients(), Trainer(plain).gradients()) < 1e-6


@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
def test_a_norm_can_be_subclassed_as_a_factory_or_as_a_module(kind):
    class Factory(te("TENorm")):
        def __new__(cls, config, hidden_size, eps):
            norm = super().__new__(cls, config, 2 * hidden_size, eps)
            norm.weight.data.fill_(3)
            return norm

    class Module(te("TENorm")):
        def __init__(self, width, config):
            super().__init__(config, 2 * width, eps=0.1)
            self.weight.data.fill_(3)

    config, x = seeded_config(**FP32, normalization=kind), tokens(5, 16)
    plain = te("TENorm")(config=config, hidden_size=16, eps=0.1).to(DEVICE)
    expected = (F.layer_norm if kind == "LayerNorm" else F.rms_norm)(x, [16], eps=0.1)
    assert isinstance(plain, te("TENorm")) and type(plain).__name__ == kind
    assert error(copy.deepcopy(plain)(x), expected) < 1e-6
    for norm in (Factory(config, 8, 0.1), Module(8, config)):
        assert error(norm.to(DEVICE)(x), 3 * expected) < 1e-6


@pytest.mark.parametrize("name", GROUPED)
def test_a_grouped_layer_multiplies_each_groups_rows(name):
    layer, x = build(name, skip_bias_add=True), tokens(7, 16)
    output, biases = layer(x, [3, 4])
    assert error(output, torch.cat([x[:3] @ layer.weight0.T, x[3:] @ layer.weight1.T])) < 1e-6
    assert biases == [layer.bias0, layer.bias1] and layer.num_gemms == 2
    assert torch.equal(layer(x[:, None], m_splits=[3, 4])[0], output[:, None])


@pytest.mark.parametrize("name", [*LINEARS, FUSED])
def test_return_bias_can_be_changed(name):
    layer, x = build(name), tokens(5, 2, 16)
    whole, nothing = layer(x)
    layer.te_return_bias = True
    output, bias = layer(x)
    assert nothing is None and layer.return_bias and not layer.apply_bias
    assert error(output + bias, whole) < 1e-6


@pytest.mark.parametrize(
    "setting",
    [dict(use_bias=False), dict(apply_bias=False), dict(tp_size=2), dict(fp8=True)],
    ids=lambda setting: next(iter(setting)),
)
@pytest.mark.parametrize("name", ["TEColumnParallelLinear", FUSED, GROUPED[1]])
def test_an_attribute_that_cannot_be_honoured_is_refused(name, setting):
    layer, [(attribute, value)] = build(name), setting.items()
    setattr(layer, attribute, getattr(layer, attribute))
    with pytest.raises(ValueError, match=f"setting {attribute}={value} on a {name}"):
        setattr(layer, attribute, value)


@pytest.mark.parametrize(
    ("name", "attribute", "value"),
    [
        ("TERowParallelLinear", "gemm_bias_unfused_add", True),
        ("TEColumnParallelLinear", "gemm_bias_unfused_add", False),
        (GROUPED[1], "single_grouped_weight", False),
        (GROUPED[2], "single_grouped_bias", False),
    ],
)
def test_where_the_bias_is_added_and_how_experts_are_held_cannot_change(name, attribute, value):
    setattr(layer := build(name), attribute, value)
    with pytest.raises(ValueError, match=f"setting {attribute}={not value} on a {name}"):
        setattr(layer, attribute, not value)


@pytest.mark.parametrize("keyword", ["gather_output", "skip_weight_param_allocation"])
def test_a_keyword_that_tes_class_refuses_is_refused(keyword):
    with pytest.raises(ValueError, match=f"{keyword} in a TEColumnParallelLinear"):
        build("TEColumnParallelLinear", **{keyword: True})


def test_a_class_that_we_lack_is_refused_by_name():
    with pytest.raises(ValueError, match="Transformer Engine's TEDelayedScaling"):
        te("TEDelayedScaling")(config=None)


def test_the_norms_attributes_are_honoured():
    layer, x = build(FUSED), tokens(5, 2, 16)
    layer.eps, layer.zero_centered_gamma = 0.5, True
    expected = F.linear(2 * F.layer_norm(x, [16], eps=0.5) + 0.5, layer.weight, layer.bias)
    assert error(layer(x)[0], expected) < 1e-6


def test_is_first_microbatch_makes_the_layer_cast_its_weight_anew():
    import te_backend

    layer = build("TELinear", seeded_config(**FP8["tensorwise"]), bias=False)
    te_backend.begin_step(layer)
    before = layer(x := tokens(16, 16).bfloat16())[0]
    assert not layer.is_first_microbatch
    layer.weight.data.untyped_storage().copy_((2 * layer.weight.detach()).untyped_storage())
    layer.is_first_microbatch = True
    assert torch.equal(layer(x)[0], 2 * before)


def test_attentions_attributes_are_honoured():
    from megatron.core.transformer.enums import AttnMaskType

    core = te("TEDotProductAttention")(seeded_config(**FP32), 1, AttnMaskType.causal, "self")
    core.softmax_scale, core.window_size = 0.7, (2, 0)
    q, k, v = tokens(3, 6, 2, 4, 16)
    near = torch.ones(6, 6, dtype=torch.bool, device=DEVICE).tril().triu(-2)
    heads = [x.permute(1, 2, 0, 3) for x in (q, k, v)]
    expected = F.scaled_dot_product_attention(*heads, near, scale=0.7).permute(2, 0, 1, 3)
    assert error(core(q, k, v, None, AttnMaskType.causal), expected.flatten(2)) < 1e-5
    refused = dict(qkv_format="bshd", bottom_right_diagonal=False, return_max_logit=True)
    for name, value in dict(refused, load_balancing_strategy="none").items():
        with pytest.raises(ValueError, match=f"{name}={value!r}"):
            setattr(core, name, value)


def test_a_causal_layer_shows_tes_window_and_keeps_it_from_other_mask_types():
    from megatron.core.transformer.enums import AttnMaskType

    causal, full = (
        te("TEDotProductAttention")(seeded_config(**FP32), 1, kind, "self")
        for kind in (AttnMaskType.causal, AttnMaskType.no_mask)
    )
    assert (causal.window_size, full.window_size) == ((-1, 0), (-1, -1))
    inputs = (*tokens(3, 6, 2, 4, 16), None, AttnMaskType.no_mask)
    for no_window in (causal.window_size, None):
        causal.window_size = [2, 0]
        assert causal.window_size == (2, 0)
        causal.window_size = no_window
        assert torch.equal(causal(*inputs), full(*inputs))
    for wrong in (4, (-2, 0), (1, 2, 3)):
        with pytest.raises(ValueError, match="window_size is"):
            causal.window_size = wrong


def test_the_stock_spec_for_tes_grouped_dense_mlp_builds_a_fused_mlp():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

    keywords = dict(use_te_op_fuser=True, use_grouped_gemm_for_dense_mlp=True)
    require(has_field("use_grouped_gemm_for_dense_mlp"), "a grouped dense MLP")
    model = make_model(lambda _: get_gpt_layer_with_transformer_engine_spec(**keywords), **LLAMA)
    with fused_blocks_run() as names:
        found = Trainer(model).train(1)
    assert "mlp" in names
    assert torch.equal(found, Trainer(make_model(**LLAMA)).train(1))


def test_split_along_dim():
    x = tokens(4, 3, 6).requires_grad_()
    parts = te("SplitAlongDim")(x, 2, [1, 5])
    assert all(map(torch.equal, parts, (x[..., :1], x[..., 1:]))) and parts[0].requires_grad
    assert all(map(torch.equal, te("SplitAlongDim")(x, 1, 1, True), x.unbind(1)))


def test_te_checkpoint_gives_keyword_tensors_their_gradients():
    seeded_config()
    x, y = tokens(2, 5).requires_grad_().unbind()
    x, y = x.detach().requires_grad_(), y.detach().requires_grad_()

    def function(first, power, *, second):
        return first**power * second

    te("te_checkpoint")(function, False, None, None, x, 2, second=y).sum().backward()
    assert torch.allclose(x.grad, 2 * x * y) and torch.allclose(y.grad, x**2)


def adapted(tp, gathered):
    """A layer with an adapter on the norm's output, as LoRA has it."""
    from megatron.core import parallel_state, tensor_parallel

    start_megatron(tp=tp)
    rank = parallel_state.get_tensor_model_parallel_rank()
    layer = build(FUSED, seeded_config(**FP32, sequence_parallel=tp > 1), skip_bias_add=gathered)
    layer.return_layernorm_output, layer.return_layernorm_output_gathered = True, gathered
    x = tokens(8, 2, 16).chunk(tp)[rank].requires_grad_()
    if gathered:
        output, bias, normalized = layer(x)
        output = output + bias
    else:
        (output, normalized), _ = layer(x)
        normalized = tensor_parallel.gather_from_sequence_parallel_region(normalized)
    output = output + normalized @ tokens(24, 16).chunk(tp)[rank].T
    output.square().sum().backward()
    return output.detach(), x.grad, layer.weight.detach()


def on_two_ranks():
    results = [adapted(2, gathered) for gathered in (False, True)]
    config = seeded_config(**FP32, sequence_parallel=True)
    layers = {name: build(name, config) for name in (*LINEARS, FUSED, *GROUPED[1:])}
    facts = {
        name: (layer.in_features, layer.out_features, layer.tp_size, layer.parallel_mode)
        for name, layer in layers.items()
    }
    row, x = layers["TERowParallelLinear"], tokens(8, 2, 8)
    scattered, _ = row(x)
    row.sequence_parallel = False
    whole, _ = row(x)
    row.parallel_mode = None
    assert error(row(x)[0], F.linear(x, row.weight, row.bias)) < 1e-6
    assert error(whole.chunk(2)[torch.distributed.get_rank()], scattered) < 1e-6
    with pytest.raises(ValueError, match="parallel_mode='column'"):
        row.parallel_mode = "column"
    return results, facts


def test_tensor_parallel_attributes_and_the_norms_output():
    (first, facts), (second, _) = run_ranks(2, on_two_ranks)
    assert facts == {
        "TELinear": (16, 24, 1, None),
        "TEColumnParallelLinear": (16, 12, 2, "column"),
        "TERowParallelLinear": (8, 24, 2, "row"),
        FUSED: (16, 12, 2, "column"),
        "TEColumnParallelGroupedLinear": (16, 12, 1, None),
        "TERowParallelGroupedLinear": (8, 24, 1, None),
    }
    for mine, its in zip(first, second, strict=True):
        x, weight = tokens(8, 2, 16).cpu().requires_grad_(), torch.cat([mine[2], its[2]])
        expected = (F.layer_norm(x, [16]) + 0.5) @ (weight + tokens(24, 16).cpu()).T + 0.5
        expected.square().sum().backward()
        assert error(torch.cat([mine[0], its[0]], -1), expected) < 1e-5
        assert error(torch.cat([mine[1], its[1]]), x.grad) < 1e-4


def gemms_that_may_be_tuned():
    start_megatron(2)
    found = {}
    for name in ("TELinear", "TEColumnParallelLinear"):
        layer = build(
            name, seeded_config(**FP32, tensor_model_parallel_size=2, deterministic_mode=False)
        )
        spy = mock.Mock(wraps=gemm.gemm)
        with mock.patch.object(gemm, "gemm", spy), mock.patch.object(core, "gemm", spy):
            layer(tokens(4, 16).requires_grad_())[0].sum().backward()
        found[name] = [not call.kwargs["deterministic"] for call in spy.call_args_list]
    return found


def test_no_ranks_timings_choose_a_replicated_layers_algorithm():
    found = run_ranks(2, gemms_that_may_be_tuned)[0]
    assert found == {"TELinear": [False] * 3, "TEColumnParallelLinear": [True] * 3}


@pytest.mark.parametrize("join", [torch.stack, torch.cat])
def test_experts_that_te_saved_as_one_parameter_load(join):
    layer = build("TEGroupedLinear")
    weights, biases = torch.randn(2, 24, 16), torch.randn(2, 24)
    state = {key: x for key, x in layer.state_dict().items() if "_extra_state" in key}
    layer.load_state_dict(dict(state, weight=join([*weights]), bias=join([*biases])))
    for name, saved in (("weight", weights), ("bias", biases)):
        found = torch.stack([layer.get_parameter(f"{name}{expert}") for expert in range(2)])
        assert torch.equal(found.cpu(), saved.to(found.dtype))
    with pytest.raises(ValueError, match="no stack of 2 experts"):
        layer.load_state_dict(dict(state, weight=torch.zeros(3, 24, 16)))
