"""How many plans cuDNN compiles, and what counts as its refusal."""

import functools
import os
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support.attention import exact, exact_by_sequence, packed
from support.numerics import ROUNDING, error, with_grads

from te_backend import Attention, Packing
from te_backend.attention import buckets, cudnn, cudnn_faults, cudnn_graphs, traced
from te_backend.attention.problem import Problem

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def no_shapes_yet(monkeypatch):
    monkeypatch.setattr(buckets, "_exact_shapes", set())


@pytest.mark.parametrize("masked", [False, True])
def test_a_thousand_shapes_share_a_few_plans(masked):
    def layout(length, batch):
        x = torch.empty(length, batch, 4, 64, dtype=BF16, device="meta")
        mask = x.new_empty(batch, 1, length, length, dtype=torch.bool) if masked else None
        inputs = (x, x, x, Problem(0.125, right=0, mask=mask))
        return cudnn._layout(*inputs, cudnn._staging(*inputs))

    dice = random.Random(0)
    shapes = [(length, dice.randint(1, 8)) for length in dice.sample(range(130, 2048), 1000)]
    layouts = [layout(*shape) for shape in shapes]
    assert len({*layouts}) <= buckets.EXACT_SHAPES + 4 * 4 + 3  # and three lengths are powers of 2
    assert not layouts[0].has_lengths  # A job of one length gets the fastest plan.
    assert [layout(*shape) for shape in reversed(shapes)] == layouts[::-1]


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["causal", "window", "cross", "mask", "bias", "narrow"])
def test_a_shared_plan_serves_each_shape(monkeypatch, case):
    monkeypatch.setattr(buckets, "EXACT_SHAPES", 0)
    settings = {"window": dict(window=(40, 0)), "cross": dict(causal=False)}.get(case, {})
    layer, width = Attention(**settings), 40 if case == "narrow" else 64
    for length, batch in ((129, 3), (255, 4), (200, 1), (19, 1), (1100, 5)):
        keys = length + 70 * (case == "cross")
        inputs = [
            torch.randn(size, batch, heads, width, device="cuda", dtype=BF16)
            for size, heads in ((length, 4), (keys, 2), (keys, 2))
        ]
        extras = {}
        if case == "mask":
            extras["mask"] = torch.rand(batch, 1, length, keys, device="cuda") < 0.5
        if case == "bias":
            inputs.append(torch.randn(1, 4, length, keys, device="cuda", dtype=BF16))

        def run(function, q, k, v, bias=None, extras=extras):
            return function(q, k, v, bias=bias, **extras)

        output, grads, grad = with_grads(functools.partial(run, layer), inputs)
        reference = functools.partial(run, functools.partial(exact, **settings))
        wanted, wanted_grads, _ = with_grads(reference, [x.double() for x in inputs], grad)
        assert layer.kernel == "cudnn"
        for pair in zip((output, *grads), (wanted, *wanted_grads), strict=True):
            assert error(*pair) < 2.5 * ROUNDING[BF16], (length, batch)
        with torch.no_grad():
            assert torch.equal(run(layer.eval(), *inputs), output)
        layer.train()


@pytest.mark.parametrize(
    ("chip", "version", "dims", "objects_to", "staging"),
    [
        ((9, 0), 91900, (256, 128), ["packed"], "PADDED"),
        ((9, 0), 91900, (192, 128), [], "PACKED"),
        ((9, 0), 92501, (256, 128), [], "PACKED"),
        ((10, 0), 92400, (128, 256), ["dense", "packed"], "PADDED"),
        ((10, 0), 91900, (128, 256), [], "PACKED"),
        ((12, 0), 92501, (64, 64), ["packed"], "PADDED"),
    ],
)
def test_shapes_that_cudnn_gets_wrong_avoid_it(
    monkeypatch, chip, version, dims, objects_to, staging
):
    def known_fault(q, v, packed):
        return cudnn_faults._fault.__wrapped__(0, q.shape[3], v.shape[3], packed)

    library = SimpleNamespace(backend_version=lambda: version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: chip)
    monkeypatch.setattr(cudnn_faults, "frontend", lambda: library)
    monkeypatch.setattr(cudnn, "known_fault", known_fault)
    monkeypatch.setattr(cudnn, "needs_tensor_cores", lambda *_: None)
    monkeypatch.setattr(cudnn, "graph_for", lambda *_: None)
    monkeypatch.setattr(buckets, "EXACT_SHAPES", 0)
    q, v = (torch.empty(200, 1, 2, dim, dtype=BF16) for dim in dims)
    spans = buckets.whole_sequences(q)
    problems = dict(dense=Problem(1.0), packed=Problem(1.0, spans=(spans, spans)))
    assert [name for name, x in problems.items() if cudnn.objection(q, q, v, x)] == objects_to
    assert cudnn._staging(q, q, v, problems["dense"]).name == staging


@pytest.mark.parametrize(("v_dim", "may_run"), [(128, True), (256, False)])
def test_compiled_attention_keeps_wider_values_from_cudnn(monkeypatch, v_dim, may_run):
    lists, real = [], traced.sdpa_kernel
    monkeypatch.setattr(traced, "sdpa_kernel", lambda x, **kw: lists.append(x) or real(x, **kw))
    q, v = (torch.randn(8, 1, 2, dim) for dim in (128, v_dim))
    assert traced.attend(q, q, v, Problem(1.0)).shape == v.shape
    assert (traced.TORCH_KERNELS["cudnn"] in lists[0]) == may_run


@pytest.mark.parametrize("is_packed", [False, True])
def test_wide_keys_with_narrower_values_get_their_gradients(device, monkeypatch, is_packed):
    monkeypatch.setattr(buckets, "EXACT_SHAPES", 0)
    inputs = [torch.randn(300, 1, 2, dim, device=device, dtype=BF16) for dim in (256, 256, 128)]
    bounds = torch.tensor([0, 300], device=device, dtype=torch.int32)
    layer = functools.partial(Attention(), packing=Packing(bounds, 300) if is_packed else None)
    output, grads, grad = with_grads(layer, inputs)
    wanted, wanted_grads, _ = with_grads(exact, [x.double() for x in inputs], grad)
    for pair in zip((output, *grads), (wanted, *wanted_grads), strict=True):
        assert error(*pair) < 2.5 * ROUNDING[BF16]


@pytest.mark.parametrize(
    ("message", "is_refusal"),
    [
        ("finalize failed with code: CUDNN_STATUS_NOT_SUPPORTED_SHAPE", True),
        ("finalize failed with code: CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE", False),
        ("set_attribute failed with code: CUDNN_STATUS_BAD_PARAM", False),
        ("Multiple libcudart libraries found: libcudart.so.12 and libcudart.so.13", False),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_only_not_supported_is_a_refusal(monkeypatch, message, is_refusal):
    def fail(*_):
        raise RuntimeError(message)

    monkeypatch.setattr(cudnn_graphs, "Graph", fail)
    x = torch.empty(8, 1, 1, 16, dtype=BF16)
    layout = cudnn._layout(x, x, x, Problem(1.0), buckets.Staging.AS_GIVEN)
    build = functools.partial(cudnn_graphs.graph_for.__wrapped__, layout, False)
    if is_refusal:
        assert message in build()
    else:
        with pytest.raises(RuntimeError, match=message):
            build()


@pytest.mark.parametrize(("rank", "lines"), [("0", 1), ("3", 0)])
def test_rank_0_says_once_that_kernels_are_being_compiled(monkeypatch, logged, rank, lines):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)
    monkeypatch.setattr(cudnn_graphs, "Graph", lambda *_: None)
    monkeypatch.setenv("RANK", rank)
    x = torch.empty(8, 1, 1, 16, dtype=BF16)
    layout = cudnn._layout(x, x, x, Problem(1.0), buckets.Staging.AS_GIVEN)
    for backward in (False, True):
        cudnn_graphs.graph_for.__wrapped__(layout, backward)
    assert logged == [cudnn_graphs.COMPILING] * lines


WINDOW = """
import torch, te_backend
x = torch.randn(200, 1, 2, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
layer = te_backend.Attention(window=(9, 0))
layer(x, x, x).sum().backward()
assert layer.kernel == "cudnn" and x.grad.isfinite().all()
"""


@pytest.mark.gpu
def test_another_cuda_runtime_on_the_loaders_path_does_no_harm(tmp_path):
    other = tmp_path / f"libcudart.so.{13 if torch.version.cuda.startswith('12') else 12}"
    subprocess.run(["cc", "-shared", "-x", "c", os.devnull, "-o", other], check=True)
    paths = f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
    env = os.environ | {"LD_LIBRARY_PATH": paths}
    env.pop("CUDNN_FRONTEND_CUDART_LIB_NAME", None)
    subprocess.run([sys.executable, "-c", WINDOW], env=env, check=True)


def views_of_qkv(length, batch, heads, groups, dims, device):
    """As Megatron splits its projection's output."""
    sizes = (heads // groups * dims[0], dims[0], dims[1])
    q, k, v = torch.randn(length, batch, groups, sum(sizes), device=device).to(BF16).split(sizes, 3)
    return q.reshape(length, batch, heads, dims[0]), k, v


def views_of_heads(length, batch, heads, groups, dims, device):
    """All query heads, then all key heads, then all value heads, so that tokens have gaps."""
    shapes = [(heads, dims[0]), (groups, dims[0]), (groups, dims[1])]
    sizes = [count * dim for count, dim in shapes]
    parts = torch.randn(length, batch, sum(sizes), device=device).to(BF16).split(sizes, 2)
    return [part.unflatten(2, shape) for part, shape in zip(parts, shapes, strict=True)]


@pytest.mark.parametrize("views", [views_of_qkv, views_of_heads])
def test_packed_inputs_lie_as_their_gradients_do(views):
    inputs = views(300, 1, 4, 4, (64, 64), "cpu")
    spans, _ = packed([200, 100], [200, 100], "cpu")[0]._snapshot().spans(300)
    problem = Problem(0.125, right=0, spans=(spans, spans))

    def token_strides(problem):
        layout = cudnn._layout(*inputs, problem, buckets.Staging.AS_GIVEN)
        return [form.strides[2] for form in layout.inputs]

    assert token_strides(problem) == [4 * 64] * 3
    assert token_strides(problem._replace(differentiated=False)) == [4 * 192] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("views", [views_of_qkv, views_of_heads])
@pytest.mark.parametrize("case", ["packed", "shared plan", "shared plan, batch", "window"])
@pytest.mark.parametrize(
    ("heads", "groups", "dims"),
    [(16, 4, (128, 128)), (8, 1, (64, 64)), (4, 4, (128, 128)), (4, 2, (192, 128))],
)
def test_cudnn_keeps_to_its_workspace_and_ignores_what_it_held(
    monkeypatch, views, case, heads, groups, dims
):
    new_empty, margins = torch.Tensor.new_empty, []

    def with_a_margin(like, *size, **settings):
        if settings.get("dtype") != torch.uint8:
            return new_empty(like, *size, **settings)
        [count] = size
        memory = new_empty(like, 16 * count + 2**20, **settings).fill_(0x7F)
        margins.append(memory[count:])
        return memory[:count]

    monkeypatch.setattr(torch.Tensor, "new_empty", with_a_margin)
    monkeypatch.setattr(buckets, "EXACT_SHAPES", 8 if case == "window" else 0)
    settings, extras = dict(window=(90, 0)) if case == "window" else {}, {}
    batch = 3 if case == "shared plan, batch" else 1
    inputs = views(1000, batch, heads, groups, dims, "cuda")
    reference = functools.partial(exact, **settings)
    if case == "packed":
        extras["packing"], rows = packed([601, 140, 259], [601, 140, 259], "cuda")
        reference = functools.partial(exact_by_sequence, queries=rows, keys=rows)
    layer = Attention(**settings)
    output, grads, grad = with_grads(functools.partial(layer, **extras), inputs)
    assert layer.kernel == "cudnn" and len(margins) == 2
    assert all((margin == 0x7F).all() for margin in margins)
    wanted, wanted_grads, _ = with_grads(reference, [x.double() for x in inputs], grad)
    for pair in zip((output, *grads), (wanted, *wanted_grads), strict=True):
        assert error(*pair) < 2.5 * ROUNDING[BF16]


USES = [  # Each hands back a gradient with other strides.
    lambda output: torch.cat([output, output.detach()], 2),
    lambda output: output * 1,
    lambda output: output.transpose(0, 1).contiguous(),
]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_one_shape_takes_gradients_of_any_strides(device, is_compiled):
    backend = "inductor" if device == "cuda" else "aot_eager"
    layer, inputs = Attention(), views_of_qkv(256, 2, 4, 2, (64, 64), device)
    for use in USES:

        def run(function, *inputs, use=use):
            return use(function(*inputs))

        ours = functools.partial(run, layer)
        ours = torch.compile(ours, fullgraph=True, backend=backend) if is_compiled else ours
        _, grads, grad = with_grads(ours, inputs)
        exactly = functools.partial(run, exact)
        _, wanted, _ = with_grads(exactly, [x.double() for x in inputs], grad)
        assert max(map(error, grads, wanted)) < 2.5 * ROUNDING[BF16]


def test_inputs_may_start_at_any_address(device):
    memory = torch.randn(3, 256 * 2 * 4 * 64 + 8, device=device).to(BF16)
    for start in (0, 1):
        inputs = [row[start : start - 8].view(256, 2, 4, 64) for row in memory]
        output, grads, grad = with_grads(Attention(), inputs)
        wanted, wanted_grads, _ = with_grads(exact, [x.double() for x in inputs], grad)
        assert max(map(error, (output, *grads), (wanted, *wanted_grads))) < 2.5 * ROUNDING[BF16]
