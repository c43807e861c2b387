import copy

import pytest
import torch
import torch.nn.functional as F
from support.numerics import (
    DTYPES,
    FP8_BACKWARD,
    FP8_FORWARD,
    RECIPES,
    ROUNDING,
    error,
    with_grads,
)
from torch import nn

import te_backend
from te_backend import Linear, NormLinear, TensorwiseScaling, begin_step
from te_backend.ops import extension, gemm

every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def randomized(layer):
    for parameter in layer.parameters():
        if parameter.dim() == 1:
            nn.init.normal_(parameter, std=0.5)
    return layer


def errors(layer, x, exact):
    """Of the output, the input's gradient and each parameter's, against `exact` in FP64."""
    x = x.detach().requires_grad_()
    output = layer(x)
    grad = torch.randn_like(output)
    grads = torch.autograd.grad(output, [x, *layer.parameters()], grad)
    inputs = [t.double() for t in (x, *layer.parameters())]
    expected, expected_grads, _ = with_grads(exact, inputs, grad)
    return [
        error(*pair) for pair in zip((output, *grads), (expected, *expected_grads), strict=True)
    ]


@pytest.mark.parametrize("dtype", DTYPES)
def test_without_fp8(device, dtype):
    layer = randomized(Linear(72, 40, device=device, dtype=dtype))
    x = torch.randn(5, 7, 72, device=device, dtype=dtype)
    assert max(errors(layer, x, F.linear)) < ROUNDING[dtype]


@every_recipe
@pytest.mark.parametrize("tokens", [1, 7, 4092])
def test_any_shape_and_stride(device, recipe, tokens):
    where = dict(device=device, dtype=torch.bfloat16)
    layer = Linear(712, 767, recipe=recipe, **where)
    x = torch.randn(712, 2 * tokens, **where).t()[::2]
    output, grad_input, grad_weight, grad_bias = errors(layer, x, F.linear)
    assert 0.02 < output < FP8_FORWARD  # an error this large shows that FP8 ran
    assert 0.02 < grad_input < FP8_BACKWARD and 0.02 < grad_weight < FP8_BACKWARD
    assert grad_bias < ROUNDING[torch.bfloat16]


@every_recipe
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
def test_norm_linear(device, recipe, dtype, normalization):
    where = dict(device=device, dtype=dtype)
    layer = NormLinear(
        200, 136, normalization=normalization, zero_centered=True, recipe=recipe, **where
    )

    def exact(x, gamma, *others):
        *beta, weight, bias = others
        normalize = F.layer_norm if beta else F.rms_norm
        return F.linear(normalize(x, (200,), 1 + gamma, *beta, eps=1e-5), weight, bias)

    found = errors(randomized(layer), torch.randn(50, 3, 200, **where), exact)
    assert found[0] < FP8_FORWARD and max(found) < FP8_BACKWARD


@pytest.mark.parametrize(
    ("kind", "reference"), [(te_backend.LayerNorm, nn.LayerNorm), (te_backend.RMSNorm, nn.RMSNorm)]
)
def test_norms_equal_torch(device, kind, reference):
    theirs = reference(40, eps=1e-5, device=device)
    x = torch.randn(3, 5, 40, device=device)
    assert error(kind(40, zero_centered=True, device=device)(x), theirs(x)) < 1e-6
    ours = kind(40, device=device)
    ours.load_state_dict(randomized(theirs).state_dict())
    exact = F.layer_norm if reference is nn.LayerNorm else F.rms_norm
    assert max(errors(ours, x, lambda x, *p: exact(x, (40,), *p, eps=1e-5))) < 3e-6


@pytest.mark.parametrize("kind", [Linear, NormLinear])
@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_no_tokens_and_no_batch_dimension(device, kind, recipe):
    layer = kind(32, 16, recipe=RECIPES.get(recipe), device=device)
    layer(torch.empty(0, 32, device=device, requires_grad=True)).sum().backward()
    assert all(not parameter.grad.any() for parameter in layer.parameters())
    assert layer(torch.randn(32, device=device)).relu_().shape == (16,)


def test_format_and_fp8_wgrad_choose_the_backward_precision(device):
    def backward_errors(**fields):
        layer = Linear(128, 128, False, recipe=TensorwiseScaling(**fields), device=device)
        return errors(layer, torch.randn(256, 128, device=device), F.linear)[1:]

    assert min(backward_errors(format="hybrid")) > 0.05
    assert max(backward_errors(format="e4m3")) < FP8_FORWARD
    grad_input, grad_weight = backward_errors(fp8_wgrad=False)
    assert grad_input > 0.05 and grad_weight < 1e-5


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_gradients_add_up_in_main_grad(device, recipe):
    where = dict(device=device, dtype=torch.bfloat16)
    plain = NormLinear(64, 48, recipe=RECIPES.get(recipe), **where)
    fused = NormLinear(64, 48, recipe=RECIPES.get(recipe), accumulate_main_grad=True, **where)
    fused.load_state_dict(plain.state_dict())
    for parameter in fused.parameters():
        parameter.main_grad = torch.ones_like(parameter, dtype=torch.float32)
    x, grad = torch.randn(32, 64, **where), torch.randn(32, 48, **where)
    for layer in (plain, fused, fused, fused):
        layer(x).backward(grad)
    for ours, theirs in zip(fused.parameters(), plain.parameters(), strict=True):
        assert ours.grad is None
        assert error(ours.main_grad, 1 + 3 * theirs.grad.float()) < ROUNDING[torch.bfloat16]


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_a_frozen_layer_passes_gradients_and_keeps_nothing(device, recipe):
    settings = dict(recipe=RECIPES.get(recipe), accumulate_main_grad=True, device=device)
    model = nn.Sequential(*(Linear(32, 32, **settings) for _ in range(3)))
    x, kept = torch.randn(48, 32, device=device), []
    model(x).sum().backward()
    expected = model[0].weight.grad

    model.zero_grad()
    model[1].requires_grad_(False)
    model[0].weight.main_grad = torch.zeros_like(expected)
    hidden = model[0](x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        hidden = model[1](hidden)
    model[2](hidden).sum().backward()
    assert error(model[0].weight.main_grad, expected) < 1e-6
    assert model[1].weight.grad is None
    assert all(tensor is model[1].weight for tensor in kept)


@every_recipe
def test_autocast_sets_the_dtype(device, recipe):
    model = nn.Sequential(NormLinear(32, 48, recipe=recipe), Linear(48, 16, recipe=recipe)).to(
        device
    )
    x, halved = torch.randn(8, 32, device=device), copy.deepcopy(model).bfloat16()
    begin_step(model)
    with torch.autocast(device, torch.bfloat16):
        output = model(x)
    output.sum().backward()
    assert torch.equal(output, halved(x.bfloat16()))
    assert model[0].weight.grad.dtype == torch.float32


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_compiles_as_one_graph(device, recipe):
    settings = dict(recipe=RECIPES.get(recipe), deterministic=True)
    eager = nn.Sequential(
        te_backend.RMSNorm(32),
        Linear(32, 48, **settings),
        nn.ReLU(),
        NormLinear(48, 32, **settings),
    ).to(device)
    traced = copy.deepcopy(eager)
    traced[1].weight.requires_grad = eager[1].weight.requires_grad = recipe != "blockwise"
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(traced, fullgraph=True, dynamic=True, backend=backend)
    for step, tokens in enumerate([24, 24, 40, 40]):
        x, grad = torch.randn(2, tokens, 32, device=device) * (step + 1)
        results = []
        for model, run in ((eager, eager), (traced, compiled)):
            model.zero_grad()
            begin_step(model)
            with torch._dynamo.config.patch(error_on_recompile=True):
                output, (grad_input,), _ = with_grads(run, [x.clone()], grad)
                run(x.clone().requires_grad_()).backward(grad)
            grads = [p.grad for p in model.parameters() if p.requires_grad]
            results.append([output, grad_input, *grads])
        assert all(map(torch.equal, *results))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_the_reference_path_serves_a_gpu_without_fp8_units(recipe, monkeypatch):
    where = dict(device="cuda", dtype=torch.bfloat16)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    caches = (extension.why_reference, gemm._plan, extension.kernels)
    try:
        for cache in caches:
            cache.cache_clear()
        layer = Linear(72, 40, recipe=RECIPES.get(recipe), **where)
        found = errors(layer, torch.randn(64, 72, **where), F.linear)
        assert "has no FP8 units" in extension.why_reference(0)
        assert extension.kernels.cache_info().misses == 0
    finally:
        for cache in caches:
            cache.cache_clear()
    assert max(found) < (FP8_BACKWARD if recipe else ROUNDING[torch.bfloat16])


def test_bad_input_names_its_cause_and_cure(device):
    layer = Linear(32, 16, recipe=TensorwiseScaling(), device=device)
    with pytest.raises(ValueError, match="last dimension must be 32"):
        layer(torch.zeros(4, 31, device=device))
    with pytest.raises(TypeError, match=r"bfloat16 where torch\.float32 is needed; convert it"):
        layer(torch.zeros(4, 32, device=device).bfloat16())
    with pytest.raises(TypeError, match="int64; convert it"):
        layer(torch.zeros(4, 32, device=device).long())
    with pytest.raises(ValueError, match="move the layer and its input to one device"):
        layer(torch.zeros(4, 32, device="meta"))
    with pytest.raises(TypeError, match=r"pass DelayedScaling\(\)"):
        Linear(4, 4, recipe="mxfp8")
    with pytest.raises(ValueError, match="'hybrid' or 'e4m3'"):
        TensorwiseScaling(format="e5m2")
    with pytest.raises(ValueError, match="1 or more"):
        te_backend.DelayedScaling(history_length=0)
    with pytest.raises(ValueError, match="'LayerNorm' or 'RMSNorm'"):
        NormLinear(4, 4, normalization="batch")


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_a_captured_step_equals_eager(recipe):
    settings = dict(recipe=RECIPES.get(recipe), deterministic=True)
    eager = nn.Sequential(NormLinear(64, 96, **settings), Linear(96, 64, **settings))
    eager = eager.to("cuda", torch.bfloat16)
    graphed, x = copy.deepcopy(eager), torch.randn(48, 64, device="cuda").bfloat16()

    def step(model):
        begin_step(model)
        grads = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
        for parameter, grad in zip(model.parameters(), grads, strict=True):
            parameter.data.sub_(grad)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step(eager), step(graphed)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            step(graphed)
        for _ in range(3):
            x.normal_()
            step(eager), graph.replay()
        assert all(map(torch.equal, eager.parameters(), graphed.parameters()))
