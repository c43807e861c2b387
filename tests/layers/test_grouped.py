"""GroupedLinear and GroupedMLP, against FP64 and against one plain layer for each group."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.groups import COUNTS, grouped_rows, spans
from support.numerics import FP8_BACKWARD, FP8_FORWARD, RECIPES, error

from te_backend import GroupedLinear, GroupedMLP, Linear, TensorwiseScaling, begin_step
from te_backend.fp8 import weight_cast
from te_backend.layers.owner import end_step

PRECISIONS = {"bf16": None, **RECIPES}
FUNCTIONS = {
    "swiglu": lambda x: F.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1],
    "geglu": lambda x: F.gelu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1],
    "gelu": F.gelu,
    "squared_relu": lambda x: F.relu(x) ** 2,
}


def make(kind, device, recipe, *sizes, **settings):
    layer = kind(*sizes, recipe=recipe, device=device, **{"dtype": torch.bfloat16, **settings})
    for name, parameter in layer.named_parameters():
        if "bias" in name:
            torch.nn.init.normal_(parameter, std=0.3)
    return layer


def run(layer, grad, x, counts, *weights):
    """The output, and the gradients of inputs and parameters."""
    x, *weights = (t.detach().requires_grad_() for t in (x, *weights))
    output = layer(x, counts, *weights)
    return [output, *torch.autograd.grad(output, [x, *weights, *layer.parameters()], grad)]


@pytest.mark.parametrize("recipe", PRECISIONS.values(), ids=PRECISIONS)
@pytest.mark.parametrize(("counts", "spare"), COUNTS.values(), ids=COUNTS)
def test_each_group_gets_what_a_plain_layer_would(device, recipe, counts, spare):
    layer = make(GroupedLinear, device, recipe, len(counts), 136, 72)
    plain = [make(Linear, device, recipe, 136, 72) for _ in counts]
    for g, one in enumerate(plain):
        one.load_state_dict({name: getattr(layer, f"{name}{g}") for name in ("weight", "bias")})
    for step in range(3):  # delayed scaling meets values past its history
        x, grad = (grouped_rows(counts, spare, n, device) * 1.5**step for n in (136, 72))
        begin_step(torch.nn.ModuleList([layer, *plain]))
        output, grad_x, *grads = run(layer, grad, x, torch.tensor(counts, device=device))
        for g, rows in enumerate(spans(counts)):
            own = x[rows].requires_grad_()
            y = plain[g](own)
            wanted = [y, *torch.autograd.grad(y, [own, *plain[g].parameters()], grad[rows])]
            found = [output[rows], grad_x[rows], *grads[2 * g : 2 * g + 2]]
            assert max(map(error, found, wanted)) < 4e-3, (step, g)
        assert not output[sum(counts) :].any() and not grad_x[sum(counts) :].any()


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("activation", "precision"), [*zip(FUNCTIONS, PRECISIONS, strict=True)])
def test_the_mlp_against_fp64(device, activation, precision, bias):
    (counts, spare), recipe = ([1, 0, 33, 130], 4), PRECISIONS[precision]
    mlp = make(GroupedMLP, device, recipe, 4, 72, 128, bias, activation=activation)
    x, grad, weights = (grouped_rows(counts, spare, n, device) / 4 for n in (72, 72, 1))

    class Exact(torch.nn.Module):
        def forward(self, x, counts, weights):
            def linear(layer, g, x):
                return F.linear(x, getattr(layer, f"weight{g}"), getattr(layer, f"bias{g}", None))

            parts = [
                linear(
                    self.mlp.linear_fc2,
                    g,
                    FUNCTIONS[activation](linear(self.mlp.linear_fc1, g, x[rows])),
                )
                * weights[rows]
                for g, rows in enumerate(spans(counts))
            ]
            return F.pad(torch.cat(parts), (0, 0, 0, spare))

    exact = Exact()
    exact.mlp = copy.deepcopy(mlp).double()
    wanted = run(exact, grad.double(), x.double(), counts, weights.double())
    found = run(mlp, grad, x, counts, weights)
    bounds = (2 * FP8_FORWARD, 2 * FP8_BACKWARD) if recipe else (8e-3, 1.2e-2)
    assert error(found[0], wanted[0]) < bounds[0]
    assert max(map(error, found[1:], wanted[1:])) < bounds[1]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    "recipe",
    [*PRECISIONS.values(), TensorwiseScaling(fp8_wgrad=False)],
    ids=[*PRECISIONS, "bf16-wgrad"],
)
def test_a_hook_changes_no_bit_and_keeps_the_same_tensors(device, recipe, bias):
    counts, calls, outcomes = [40, 0, 150], [], []
    fused = make(GroupedMLP, device, recipe, 3, 64, 128, bias, accumulate_main_grad=True)
    hooked = copy.deepcopy(fused)
    hooked.linear_fc2.register_forward_hook(lambda *_: calls.append(1))
    x, grad, weights = (grouped_rows(counts, 2, n, device) for n in (64, 64, 1))
    for mlp in (fused, hooked):
        kept, results = {}, []

        def note(tensor, kept=kept):
            if tensor.stride() != (0, 0, 0):  # the stand-in for the weights has no memory
                kept[tensor.data_ptr()] = (tensor.dtype, tensor.numel())
            return tensor

        for parameter in mlp.parameters():
            parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
        for _ in range(2):
            begin_step(mlp)
            kept.clear()
            inputs = [t.detach().requires_grad_() for t in (x, weights)]
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                output = mlp(inputs[0], counts, inputs[1])
            output.backward(grad)
            results += [output, *(t.grad for t in inputs)]
        assert all(parameter.grad is None for parameter in mlp.parameters())
        outcomes.append(
            (results + [p.main_grad for p in mlp.parameters()], sorted(kept.values(), key=str))
        )
    assert calls and all(map(torch.equal, outcomes[0][0], outcomes[1][0]))
    assert outcomes[0][1] == outcomes[1][1]


def test_a_hook_may_change_the_activation_in_place(device):
    plain = make(GroupedMLP, device, None, 2, 16, 16)
    doubled = copy.deepcopy(plain)
    doubled.linear_fc2.register_forward_pre_hook(lambda _, args: (args[0].mul_(2), args[1]))
    x = torch.randn(9, 16, device=device).bfloat16()
    for once, twice in zip(run(plain, x, x, [4, 5]), run(doubled, x, x, [4, 5]), strict=True):
        assert torch.equal(2 * once, twice)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_add_into_main_grad_around_a_frozen_expert(device, dtype):
    layer = make(GroupedLinear, device, RECIPES["tensorwise"], 3, 24, 16, accumulate_main_grad=True)
    x, grad = (grouped_rows([5, 6, 0], 0, n, device) for n in (24, 16))
    wanted = run(layer, grad, x, [5, 6, 0])[2:]  # there is no main_grad yet
    learners = list(layer.parameters())[2:]
    layer.weight0.requires_grad = layer.bias0.requires_grad = False
    for parameter in learners:
        parameter.main_grad = torch.ones_like(parameter, dtype=dtype)
        parameter.grad_added_to_main_grad = False
    layer(x, [5, 6, 0]).backward(grad)
    assert layer.weight0.grad is None and not layer.weight2.grad.to_dense().any()
    for parameter, once in zip(learners, wanted[2:], strict=True):
        assert error(parameter.main_grad, once.double() + 1) < 5e-3


def test_frozen_experts_keep_no_input(device):
    layer = make(GroupedLinear, device, RECIPES["blockwise"], 2, 24, 16).requires_grad_(False)
    x = torch.randn(9, 24, device=device).bfloat16().requires_grad_()
    output = layer(x, [4, 5])
    assert output.grad_fn.saved_tensors[0] is None
    assert torch.autograd.grad(output.sum(), x)[0].any()


def test_weights_are_cast_once_a_step_and_never_stale(device, monkeypatch):
    casts, cast_stack = [], weight_cast.cast_stack
    monkeypatch.setattr(weight_cast, "cast_stack", lambda *a: casts.append(1) or cast_stack(*a))
    layer = make(GroupedLinear, device, RECIPES["tensorwise"], 2, 24, 16, False)
    x = torch.randn(9, 24, device=device).bfloat16()
    begin_step(layer)
    before = layer(x, [4, 5])
    assert torch.equal(layer(x, [4, 5]), before) and len(casts) == 1
    layer.weight1.data.mul_(2)
    assert torch.equal(layer(x, [4, 5])[4:], 2 * before[4:])
    assert len(casts) == 2
    with torch.no_grad():
        layer.weight0.mul_(2)
    assert torch.equal(layer(x, [4, 5]), 2 * before)
    with pytest.raises(RuntimeError, match="modified in place"):
        before.sum().backward()


def test_histories_are_saved_for_each_group(device):
    layer, resumed = (make(GroupedLinear, device, RECIPES["delayed"], 3, 24, 16) for _ in range(2))
    x, grad = (grouped_rows([5, 0, 6], 0, n, device) for n in (24, 16))
    for scale in (4, 2):
        begin_step(layer)
        run(layer, grad, x * scale, [5, 0, 6])
    state = layer.state_dict()
    assert state["group2.amax_history_v1"][0, :2].tolist() == [
        x[5:].abs().max() * s for s in (2, 4)
    ]
    assert not state["group1.amax_history_v1"].any()
    resumed.load_state_dict(state)
    begin_step(torch.nn.ModuleList([layer, resumed]))
    assert all(map(torch.equal, *(run(one, grad, x, [3, 3, 5]) for one in (layer, resumed))))
    make(GroupedLinear, device, None, 3, 24, 16).load_state_dict(state)


def test_autocast_and_strided_input(device):
    mlp = make(GroupedMLP, device, RECIPES["tensorwise"], 2, 24, 16, dtype=torch.float32)
    x = torch.randn(24, 9, device=device).t()
    with torch.autocast(device, torch.bfloat16):
        found = run(mlp, x.bfloat16(), x, [4, 5])
    wanted = run(mlp.bfloat16(), x.bfloat16(), x.bfloat16().contiguous(), [4, 5])
    assert all(torch.equal(a.bfloat16(), b) for a, b in zip(found, wanted, strict=True))


def test_bad_arguments(device):
    mlp, x = make(GroupedMLP, device, None, 2, 24, 16), torch.ones(9, 24).to(device, torch.bfloat16)
    for call, message in [
        (lambda: mlp(x, [9]), "1 counts for 2 groups"),
        (lambda: mlp(x[None], [4, 5]), r"pass \[rows, features\]"),
        (lambda: mlp(x[:, :8], [4, 5]), "last dimension must be 24"),
        (lambda: mlp(x, [4, 5], x[:8, 0]), "one for each of 9 rows"),
        (lambda: GroupedLinear(0, 8, 8), "1 to 1024 groups"),
        (lambda: GroupedMLP(2, 8, 8, activation="relu"), "choose one of swiglu"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", PRECISIONS.values(), ids=PRECISIONS)
@pytest.mark.parametrize("counts", [[4, -1], [4, 6], [2**40, 1]])
def test_bad_counts_on_the_gpu_give_nan_and_then_an_error(recipe, counts):
    mlp, x = make(GroupedMLP, "cuda", recipe, 2, 24, 16), torch.ones(9, 24).cuda().bfloat16()
    counts = torch.tensor(counts, device="cuda")
    run(mlp, x, x, [4, 5])  # loading a kernel waits for the GPU
    torch.cuda._sleep(500_000_000)  # or the layer might see the report while it is still launching
    output, grad_x, *_ = run(mlp, x, x, counts)
    assert output.isnan().all() and grad_x.isnan().all()
    with pytest.raises(ValueError, match=r"group \d is given -?\d+ rows"):
        begin_step(mlp)
    assert mlp(x, [4, 5]).isfinite().all()


def training_step(mlp, x, counts, weights):
    begin_step(mlp)
    return run(mlp, x, x, counts, weights)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", PRECISIONS.values(), ids=PRECISIONS)
def test_a_graph_follows_new_counts(recipe):
    eager = make(GroupedMLP, "cuda", recipe, 4, 72, 128, True)
    graphed, graph = copy.deepcopy(eager), torch.cuda.CUDAGraph()
    x, weights = torch.randn(400, 72).cuda().bfloat16(), torch.rand(400).cuda()
    counts = torch.tensor([100, 100, 200, 0], device="cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        for mlp in (eager, graphed):
            training_step(mlp, x, counts, weights)
        with torch.cuda.graph(graph, stream=stream):
            replayed = training_step(graphed, x, counts, weights)
        for new in ([1, 31, 33, 130], [0, 400, 0, 0], [0, 0, 0, 0], [129, 1, 1, 269]):
            counts.copy_(torch.tensor(new))
            x.normal_()
            graph.replay()
            assert all(map(torch.equal, replayed, training_step(eager, x, counts, weights))), new


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", PRECISIONS.values(), ids=PRECISIONS)
def test_launches_do_not_grow_with_the_groups(recipe):
    def launches(groups):
        mlp = make(GroupedMLP, "cuda", recipe, groups, 64, 128, True)
        x, counts = torch.randn(900, 64).cuda().bfloat16(), torch.full((groups,), 3).cuda()
        for _ in range(2):
            training_step(mlp, x, counts, x[:, 0])
            end_step([mlp])  # as an optimizer's step would
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            training_step(mlp, x, counts, x[:, 0])
            torch.cuda.synchronize()
        names = [
            e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA
        ]
        assert sum("grouped_gemm_kernel" in name for name in names) == 6
        return len(names)

    assert launches(2) == launches(300)


@pytest.mark.parametrize("hooked", [False, True])
def test_inference_mode(device, hooked):
    x = torch.randn(9, 32, device=device)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        layer = GroupedMLP(2, 32, 48, device=device)
        if hooked:
            layer.linear_fc1.register_forward_hook(lambda *_: None)
        found = layer(x, [4, 5])
    plain = GroupedMLP(2, 32, 48, device=device, dtype=torch.bfloat16)
    plain.load_state_dict(layer.state_dict())
    assert torch.equal(found, plain(x.bfloat16(), [4, 5]))


def test_a_frozen_weight_that_changes_before_backward_is_noticed(device):
    layer = GroupedLinear(2, 16, 16, device=device).requires_grad_(False)
    output = layer(torch.randn(9, 16, device=device, requires_grad=True), [4, 5])
    layer.weight1.mul_(2)
    with pytest.raises(RuntimeError, match="modified in place"):
        output.sum().backward()


def test_an_expert_without_tokens_is_looked_at_ever_more_rarely(device):
    layer = make(GroupedLinear, device, RECIPES["delayed"], 3, 16, 16)
    x = torch.randn(9, 16, device=device).bfloat16()
    reads = []
    with mock.patch.object(torch.Tensor, "cpu", lambda x: reads.append(x) or x.to("cpu")):
        for _ in range(33):
            begin_step(layer)
            layer(x, [4, 5, 0]).sum().backward()
    assert len(reads) == 6
