"""Interventions through Megatron, and the way from a report to a cure."""

import pytest
import torch
from support.jobs import python
from support.models import (
    FP8,
    GPT,
    LLAMA,
    Trainer,
    assert_same_training,
    batch,
    make_model,
    start_megatron,
    token_losses,
)
from support.numerics import error
from support.ranks import run_ranks
from support.statistics import logged

import megatron_plugin
from megatron_plugin.config import options

MOE = dict(LLAMA, num_moe_experts=4, moe_permute_fusion=True)
MODELS = pytest.mark.parametrize("model", [GPT, MOE], ids=["gpt", "moe"])
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def altered_model(*rules, sizes=None, **fields):
    start_megatron(**sizes or {}, interventions=rules)
    model = make_model(**fields)
    start_megatron(**sizes or {})
    return model


def assert_same_as(rules, before, after, sizes=None, steps=3, **fields):
    altered = altered_model(*rules, sizes=sizes, **fields, **before)
    assert_same_training(Trainer(altered), Trainer(make_model(**fields, **after)), steps)


CHANGES = {  # a rule, and the settings that it turns into others
    "off": (dict(recipe="off"), FP8["delayed"], {}),
    "on": (dict(recipe="tensorwise"), {}, FP8["tensorwise"]),
    "blockwise": (dict(recipe="blockwise"), dict(FP8["delayed"], fp8="e4m3"), FP8["blockwise"]),
    "tensorwise": (dict(recipe="tensorwise"), FP8["delayed"], FP8["tensorwise"]),
    "wgrad": (
        dict(recipe="off", gemms="wgrad"),
        FP8["delayed"],
        dict(FP8["delayed"], fp8_wgrad=False),
    ),
}


@MODELS
@pytest.mark.parametrize("change", CHANGES)
def test_an_intervention_everywhere_equals_megatrons_setting(megatron, model, change):
    rule, before, after = CHANGES[change]
    assert_same_as([rule], before, after, **model)


def test_one_layer_can_leave_fp8(megatron):
    first = dict(first_last_layers_bf16=True, num_layers_at_end_in_bf16=0, **FP8["delayed"])
    rules = [
        dict(recipe="blockwise", layers="*.0.mlp.*"),
        dict(recipe="off", layers="*.layers.0.*"),
    ]
    assert_same_as(rules, FP8["delayed"], first, **LLAMA)


def with_overlap():
    fields = dict(LLAMA, sequence_parallel=True, tp_comm_overlap=True)
    for rule, before, after in CHANGES.values():
        assert_same_as([rule], before, after, dict(tp=2), steps=2, **fields)


def test_interventions_under_sequence_parallelism_and_overlap():
    run_ranks(2, with_overlap)


def rounded(x, dtype):
    scale = (torch.finfo(dtype).max / x.abs().max().double()).float()
    return ((x.float() * scale).to(dtype).float() / scale).to(x.dtype).double()


@MODELS
def test_fake_quantization_rounds_the_chosen_tensors_alone(megatron, model):
    rules = [
        dict(types="fc2", fake_quantize="e5m2", gemms="fprop", tensors=["activation", "output"]),
        dict(types="fc2", fake_quantize="e4m3", gemms=["dgrad", "wgrad"], tensors="gradient"),
        dict(types="fc2", fake_quantize="e5m2", gemms="dgrad", tensors="weight"),
    ]
    fields = dict(model, **FP8["delayed"], add_bias_linear=False)
    mlp = altered_model(*rules, **fields).decoder.layers[0].mlp
    layer, counts = (
        (mlp.experts.linear_fc2, [130, 0, 9, 5]) if model is MOE else (mlp.linear_fc2, [144])
    )
    weights = list(layer.parameters())
    x, grad = (
        torch.randn(144, n).to(weights[0]) * torch.arange(1, 145).to(weights[0])[:, None]
        for n in (128, 64)
    )
    output, _ = layer(x.requires_grad_(), *[counts][: model is MOE])
    grad_x, *grad_weights = torch.autograd.grad(output, [x, *weights], grad)
    by_group = (t.detach().split(counts) for t in (x, grad, output, grad_x))
    for weight, grad_weight, x, grad, output, grad_x in zip(
        weights, grad_weights, *by_group, strict=True
    ):
        if len(x):
            product = (rounded(x, E5M2) @ weight.double().t()).to(x.dtype)
            assert error(output, rounded(product, E5M2)) < 0.01 < error(output, product)
            assert error(grad_x, rounded(grad, E4M3) @ rounded(weight, E5M2)) < 3e-3
            assert error(grad_weight, rounded(grad, E4M3).t() @ x.double()) < 3e-3


def test_operands_that_cannot_share_a_gemm_are_refused(megatron):
    with pytest.raises(ValueError, match=r"interventions\[0\]: .* fprop cannot multiply"):
        altered_model(dict(recipe="blockwise", tensors="weight"), **FP8["delayed"])


def test_an_intervention_holds_under_torch_compile(megatron):
    altered, plain = (
        model.decoder.layers[0].mlp.linear_fc2
        for model in (altered_model(dict(recipe="off"), **FP8["tensorwise"]), make_model())
    )
    x = torch.randn(8, 2, 128).to(plain.weight)
    assert torch.equal(
        torch.compile(altered, backend="aot_eager", fullgraph=True)(x)[0], plain(x)[0]
    )


def graphed_and_eager():
    from megatron.core.full_cuda_graph import get_shared_capture_stream

    fields = dict(MOE, **FP8["delayed"], use_cpu_initialization=False)
    rules = [dict(types="fc1", recipe="blockwise"), dict(types="fc2", fake_quantize="e4m3")]
    start_megatron(graphs=True, interventions=rules)
    eager = Trainer(make_model(**fields)).train(4)
    torch.cuda.synchronize()
    torch.cuda.set_stream(get_shared_capture_stream())
    assert torch.equal(eager, Trainer(make_model(**fields, cuda_graph_impl="local")).train(4))
    start_megatron(graphs=True, statistics=[{}])
    with pytest.raises(ValueError, match="set cuda_graph_impl to 'none'"):
        make_model(**fields, cuda_graph_impl="local")


@pytest.mark.gpu
def test_graphs_take_interventions_and_refuse_statistics():
    run_ranks(1, graphed_and_eager)


def with_an_outlier(**fields):
    """One channel ahead of one GEMM is 300,000 times too large, and its weights ignore it."""
    model = make_model(**LLAMA, **fields, num_layers=4, hidden_size=512, init_method_std=0.05)
    layer = model.decoder.layers[2].mlp.linear_fc1
    layer.layer_norm_weight.data[5] = 3e5
    layer.weight.data[:, 5] = 0
    layer.weight.requires_grad_(False)
    return model


def test_the_report_finds_an_outlier_and_its_snippet_lowers_the_error(megatron, tmp_path):
    path, culprit = tmp_path / "options.yaml", "decoder.layers.2.mlp.linear_fc1"
    watch = "statistics:\n  - stats: [relative_error%, blockwise_relative_error%, underflows%]\n"
    exact = token_losses(with_an_outlier(), batch(9))

    def run(folder, cure=""):
        path.write_text(f"statistics_folder: {folder}\n{watch}{cure}")
        megatron_plugin.enable(options.read(path))
        model = with_an_outlier(**FP8["delayed"])
        distance = error(token_losses(model, batch(9)), exact)
        Trainer(model).train(2)
        return distance, logged(tmp_path / folder, 2)[culprit, "activation", "relative_error%"]

    before = run("before")
    printed = python("-m", "megatron_plugin", "report", tmp_path / "before")
    assert printed[printed.index("decoder.layers.") :].startswith(culprit)
    snippet = printed[printed.index("interventions:") :].split("\n\n")[0]
    assert snippet.count("layers:") == 1
    after = run("after", snippet)
    assert after[0] < before[0] and after[1] < before[1] / 2, (before, after)
