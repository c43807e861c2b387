import functools
import itertools
from unittest import mock

import pytest
import torch
from support.attention import exact, exact_by_sequence, packed, poison, sums
from support.numerics import DTYPES, ROUNDING, error, with_grads

from te_backend import Attention, Packing
from te_backend.attention import buckets, cudnn, cudnn_graphs, tiled
from te_backend.attention.problem import Problem

BF16 = torch.bfloat16
ON_GPU = [
    pytest.param(name, marks=pytest.mark.gpu) for name in ("cudnn", "buckets", "flash", "tiled")
]


@pytest.fixture(params=["cpu", *ON_GPU])
def kernel(request, monkeypatch):
    monkeypatch.setattr(tiled, "SCORES_AT_ONCE", 2**14)  # several tiles, even here
    monkeypatch.setattr(buckets, "_exact_shapes", set())
    monkeypatch.setattr(buckets, "EXACT_SHAPES", 0 if request.param == "buckets" else 8)
    return "cudnn" if request.param == "buckets" else request.param


def where(kernel):
    return dict(device="cpu" if kernel == "cpu" else "cuda", dtype=BF16)


def layer_on(kernel, **settings):
    layer = Attention(**settings)
    layer._kernels, layer.choices, report = (kernel,), [], layer._report
    layer._report = lambda choice: (layer.choices.append(choice), report(choice))
    return layer


def qkv(length=77, keys=None, groups=2, width=64, value_width=None, batch=2, **where):
    """Views of wider tensors, as a projection leaves them."""
    sizes = [width, value_width or width]
    both = torch.randn(length if keys is None else keys, batch, groups, sum(sizes), **where)
    return [torch.randn(length, batch, 6, width, **where)[:, :, :4], *both.split(sizes, 3)]


def assert_close(function, reference, inputs, spoil=None):
    """`spoil` changes what the layer gets, and the output's gradient, where it must not matter."""
    q, _, v, *_ = inputs
    grad = torch.randn(*q.shape[:2], q.shape[2] * v.shape[3]).to(q)
    *given, given_grad = spoil([*inputs, grad]) if spoil else [*inputs, grad]
    output, grads, _ = with_grads(function, given, given_grad)
    expected, expected_grads, _ = with_grads(reference, [x.double() for x in inputs], grad)
    for index, (found, wanted) in enumerate(
        zip((output, *grads), (expected, *expected_grads), strict=True)
    ):
        # A fused kernel also rounds the probabilities and the scores' gradient. A sink's gradient
        # is one sum of terms of both signs.
        assert error(found, wanted) < (2 if found.dim() > 1 else 5) * ROUNDING[output.dtype], index
    assert not output[(expected == 0).all(2)].any()


def assert_ran(layer, kernel, declined=()):
    assert layer.kernel == ("tiled" if kernel in ("cpu", *declined) else kernel), layer.choices[-1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("deterministic", [False, True])
def test_matches_fp64(device, dtype, causal, deterministic):
    for groups, width, scale in ((4, 64, None), (2, 128, 0.05), (1, 20, None)):
        layer = Attention(causal=causal, scale=scale, deterministic=deterministic)
        reference = functools.partial(exact, causal=causal, scale=scale)
        assert_close(layer, reference, qkv(groups=groups, width=width, device=device, dtype=dtype))


BANDS = {  # queries, keys, settings
    "window": (300, 300, dict(window=(40, 0))),
    "own key and one": (130, 130, dict(window=(1, 0))),
    "both sides": (300, 300, dict(causal=False, window=(17, 130))),
    "left only": (200, 200, dict(causal=False, window=(9, -1))),
    "cross": (50, 190, dict(causal=False)),
    "bottom right": (70, 333, dict(bottom_right=True)),
    "bottom right, window": (70, 333, dict(bottom_right=True, window=(100, 0))),
    "blind queries": (200, 60, dict(bottom_right=True)),
    "top left": (70, 200, {}),
}
DECLINED = {"blind queries": ["cudnn"], "top left": ["flash"]}


@pytest.mark.parametrize("band", BANDS)
def test_windows_and_alignments(kernel, band):
    queries, keys, settings = BANDS[band]
    layer, inputs = layer_on(kernel, **settings), qkv(queries, keys, **where(kernel))
    assert_close(layer, functools.partial(exact, **settings), inputs)
    is_packed = kernel == "cudnn" and not buckets.EXACT_SHAPES  # and so takes blind queries
    assert_ran(layer, kernel, () if is_packed else DECLINED.get(band, ()))


@pytest.mark.parametrize("band", BANDS)
def test_a_soft_cap_with_windows_and_alignments(kernel, band):
    queries, keys, settings = BANDS[band]
    layer = layer_on(kernel, softcap=1.5, **settings)
    inputs = qkv(queries, keys, **where(kernel))
    assert_close(layer, functools.partial(exact, softcap=1.5, **settings), inputs)
    assert_ran(layer, kernel, ["flash"] if buckets.EXACT_SHAPES else ["cudnn"])


@pytest.mark.parametrize("layout", ["plain", "window", "mask", "packed", "capped"])
def test_the_largest_logit_is_among_those_that_queries_see(kernel, layout):
    q, k, v = qkv(150, batch=1 if layout == "packed" else 2, **where(kernel))
    window, cap = (20 if layout == "window" else -1, 0), 3.0 if layout == "capped" else None
    layer, rows = layer_on(kernel, window=window, softcap=cap), torch.arange(150, device=q.device)
    seen = (rows[:, None] >= rows) & (rows[:, None] - rows <= (20 if layout == "window" else 150))
    mask = packing = None
    if layout == "mask":
        mask = (torch.rand(150, 150, device=q.device) < 0.5).fill_diagonal_(False)
        seen &= ~mask
    if layout == "packed":
        packing, _ = packed([40, 70], [64, 86], q.device)
        owner = torch.where(rows < 40, 0, torch.where((rows >= 64) & (rows < 134), 1, -1))
        seen &= (owner[:, None] == owner) & (owner >= 0)
        q[owner < 0] = 100
    highest = torch.zeros(4, device=q.device)
    problem = layer._problem(q, True, False, mask, None)._replace(max_logits=highest)
    layer._attend(q, k, v, problem, None, packing, None, None)
    scores = torch.einsum("sbhd,tbhd->hbst", q.double(), k.double().repeat_interleave(2, 2)) / 8
    scores = cap * (scores / cap).tanh() if cap else scores
    assert error(highest, scores.masked_fill(~seen, 0).amax((1, 2, 3))) < (1e-3 if cap else 1e-5)
    if layout in ("plain", "window", "packed"):
        assert_ran(layer, kernel)


@pytest.mark.parametrize(("width", "value_width"), [(192, 128), (256, 256), (72, 40), (320, 64)])
def test_every_width_has_a_kernel(kernel, width, value_width):
    layer, inputs = (
        layer_on(kernel),
        qkv(200, width=width, value_width=value_width, **where(kernel)),
    )
    assert_close(layer, exact, inputs)
    assert_ran(layer, kernel, ("cudnn", "flash") if width > 256 else ())


PACKS = {
    "gaps": ([9, 1, 0, 8], [12, 4, 4, 12], 0),
    "long": ([300, 0, 129, 1, 64, 5, 5, 7, 200], [300, 0, 140, 200, 64, 5, 8, 7, 200], 20),
}


@pytest.mark.parametrize("pack", PACKS)
@pytest.mark.parametrize(
    "settings", [{}, dict(causal=False), dict(window=(5, 0))], ids=["causal", "full", "window"]
)
def test_packed_sequences_with_nan_between_them(kernel, pack, settings):
    lengths, slots, spare = PACKS[pack]
    packing, sequences = packed(lengths, slots, where(kernel)["device"])
    layer, widths = (
        layer_on(kernel, **settings),
        {} if settings else dict(width=192, value_width=128),
    )
    assert_close(
        lambda q, k, v, sinks: layer(q, k, v, packing=packing, sinks=sinks),
        lambda q, k, v, s: exact_by_sequence(q, k, v, sequences, sequences, sinks=s, **settings),
        [
            *qkv(sum(slots) + spare, batch=1, **widths, **where(kernel)),
            torch.randn(4, **where(kernel)),
        ],
        lambda inputs: [poison(x, sequences) if x.dim() > 1 else x for x in inputs],
    )
    assert_ran(layer, kernel)


@pytest.mark.parametrize("settings", [dict(causal=False), dict(bottom_right=True)])
def test_packed_keys_of_their_own(kernel, settings):
    device = where(kernel)["device"]
    (of_queries, queries), (of_keys, keys) = (
        packed(lengths, slots, device)
        for lengths, slots in (
            ([20, 7, 0, 150], [24, 8, 0, 150]),
            ([140, 0, 5, 30], [140, 3, 5, 32]),
        )
    )
    layer = layer_on(kernel, **settings)
    assert_close(
        lambda *inputs: layer(*inputs, packing=(of_queries, of_keys)),
        lambda *inputs: exact_by_sequence(*inputs, queries, keys, **settings),
        qkv(182, 180, batch=1, **where(kernel)),
    )
    assert_ran(layer, kernel)


@pytest.mark.parametrize("causal", [False, True])
def test_padding_on_the_right_on_the_left_in_holes_and_everywhere(kernel, causal):
    padding = torch.zeros(4, 150, dtype=torch.bool)
    padding[0, 100:] = padding[1, :30] = padding[2, ::3] = padding[3] = True
    real = [(row, (~padding[row]).nonzero()[:, 0].tolist()) for row in range(4)]
    layer, inputs = layer_on(kernel, causal=causal), qkv(150, batch=4, **where(kernel))
    padding = padding.to(inputs[0].device)
    assert_close(
        lambda *inputs: layer(*inputs, padding=padding),
        lambda *inputs: exact_by_sequence(*inputs, real, real, causal=causal),
        inputs,
        lambda inputs: [poison(x, real) for x in inputs],
    )
    assert_ran(layer, kernel)
    if not causal:
        everything = [(row, list(range(40))) for row in range(4)]
        assert_close(
            lambda *inputs: layer(*inputs, padding=(None, padding)),
            lambda *inputs: exact_by_sequence(*inputs, everything, real, causal=False),
            qkv(40, 150, batch=4, **where(kernel)),
        )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", [(2, 1, 200, 200), (200, 200), (2, 4, 1, 200)], ids=str)
def test_arbitrary_masks_with_wholly_hidden_rows_and_tiles(kernel, causal, shape):
    inputs, layer = qkv(200, **where(kernel)), layer_on(kernel, causal=causal)
    mask = torch.rand(shape, device=inputs[0].device) < 0.5
    mask[..., :130] = mask[..., 1::50, :] = True
    assert_close(
        functools.partial(layer, mask=mask),
        functools.partial(exact, causal=causal, mask=mask),
        inputs,
    )
    assert_ran(layer, kernel, ["flash"])


@pytest.mark.parametrize(
    "shape", [(1, 4, 96, 160), (2, 4, 96, 160), (4, 1, 160), (96, 160)], ids=str
)
@pytest.mark.parametrize("learnt", [False, True])
def test_bias(kernel, shape, learnt):
    inputs, layer = qkv(96, 160, **where(kernel)), layer_on(kernel, causal=False)
    bias = torch.randn(shape, **where(kernel))
    assert_close(
        lambda q, k, v, bias=bias: layer(q, k, v, bias=bias),
        lambda q, k, v, bias=bias: exact(q, k, v, causal=False, bias=bias.double()),
        [*inputs, bias][: 3 + learnt],
    )
    shared_by_heads_or_not_by_rows = learnt and shape[0] in (2, 96)
    assert_ran(layer, kernel, ["flash", "cudnn"][: 1 + shared_by_heads_or_not_by_rows])


def test_bias_beside_padding(kernel):
    inputs, layer = qkv(64, **where(kernel)), layer_on(kernel, causal=False)
    bias = torch.randn(1, 4, 64, 64, **where(kernel))
    padding = torch.arange(64, device=bias.device) >= torch.tensor([[50], [9]], device=bias.device)
    mask, real = padding[:, None, None] | padding[:, None, :, None], [(0, range(50)), (1, range(9))]
    assert_close(
        functools.partial(layer, bias=bias, padding=padding),
        functools.partial(exact, causal=False, bias=bias.double(), mask=mask),
        inputs,
        lambda inputs: [*(poison(x, real) for x in inputs[:3]), inputs[3]],
    )


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, dict(window=(3, 0)), dict(bottom_right=True), dict(causal=False, window=(2, 5))],
)
def test_a_zero_bias_leaves_padding_its_meaning(device, settings, shared):
    inputs, layer = qkv(20, device=device), Attention(**settings)
    hidden = torch.rand(2, 20, device=device) < 0.3
    run = functools.partial(layer, *inputs, padding=hidden if shared else (None, hidden))
    assert error(run(bias=torch.zeros(20, 20, device=device)), run()) < 1e-6


def test_padded_keys_alone_show_no_query_its_future(device):
    inputs = qkv(12, device=device, dtype=BF16)
    hidden = (torch.arange(12, device=device) < 4).expand(2, -1)
    assert_close(
        functools.partial(Attention(), padding=(None, hidden)),
        functools.partial(exact, mask=hidden[:, None, None]),
        inputs,
    )


def test_a_bias_keeps_its_precision_and_can_hide_every_key(kernel):
    inputs, layer = qkv(77, **where(kernel)), layer_on(kernel, scale=1)
    inputs[0] /= 8
    slope = 0.3 * torch.arange(77, device=inputs[0].device).expand(77, -1) + 200
    hiding = torch.zeros(77, 77, **where(kernel))
    hiding[5] = hiding[:, 3] = -torch.inf
    for bias in (slope, hiding):
        reference = functools.partial(exact, scale=1, bias=bias.double())
        assert_close(functools.partial(layer, bias=bias), reference, inputs)


def test_sinks(kernel):
    layer = layer_on(kernel, window=(20, 0))
    assert_close(
        lambda q, k, v, sinks: layer(q, k, v, sinks=sinks),
        lambda q, k, v, sinks: exact(q, k, v, window=(20, 0), sinks=sinks),
        [*qkv(200, **where(kernel)), 2 + torch.randn(4, device=where(kernel)["device"])],
    )
    assert_ran(layer, kernel)


def test_hidden_tokens_change_no_bit(kernel):
    """Future ones, those before the window, and those of other documents."""
    packing, _ = packed([100, 300, 50], [100, 300, 50], where(kernel)["device"])
    watched = slice(250, 300)
    for settings, extras, hidden in (
        ({}, {}, [slice(300, None)]),
        (dict(window=(60, 0)), {}, [slice(190), slice(300, None)]),
        (dict(causal=False), dict(packing=packing), [slice(100), slice(400, None)]),
    ):
        layer, inputs = layer_on(kernel, **settings), qkv(450, batch=1, **where(kernel))
        before = layer(*inputs, **extras)
        for x in inputs:
            for rows in hidden:
                x[rows] = 100 * torch.randn_like(x[rows])
        assert torch.equal(layer(*inputs, **extras)[watched], before[watched])
        assert_ran(layer, kernel)


@pytest.mark.parametrize("layout", ["plain", "window", "packed"])
def test_dropout_drops_its_share_and_the_same_in_backward(kernel, layout):
    q, k, v = qkv(48, groups=4, width=48, batch=1, **where(kernel))
    v = torch.eye(48).to(v)[:, None, None].expand(v.shape).contiguous()  # shows the weights
    window = (63, 63) if layout == "window" else (-1, -1)
    layer = layer_on(kernel, causal=False, dropout=0.25, window=window)
    extras = dict(packing=Packing(sums([48], q.device))) if layout == "packed" else {}
    weights, (*_, grad_v), grad = with_grads(functools.partial(layer, **extras), (q, k, v))
    assert_ran(layer, kernel)
    assert not torch.equal(weights, layer(q, k, v, **extras))
    kept, all_weights = weights != 0, layer.eval()(q, k, v, **extras)
    assert all_weights.all() and kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert error(weights[kept], all_weights[kept] / 0.75) < 0.01
    by_head = (x.double().view(48, 4, 48) for x in (weights, grad))
    assert error(grad_v[:, 0], torch.einsum("sht,shd->thd", *by_head)) < 0.01


def test_a_growing_cache(device):
    q, k, v = qkv(140, device=device, dtype=BF16)
    layer = Attention(bottom_right=True, window=(99, 0)).eval()
    with torch.no_grad():
        steps = [layer(q[a:b], k[:b], v[:b]) for a, b in ((0, 1), (1, 130), (130, 131), (131, 140))]
    assert error(torch.cat(steps), exact(q.double(), k.double(), v.double(), window=(99, 0))) < 6e-3
    assert layer.kernel == ("flash" if device == "cuda" else "tiled")


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0), (1, 1)])
def test_no_tokens_and_one(device, queries, keys):
    inputs = qkv(queries, keys, device=device, dtype=BF16)
    output, grads, _ = with_grads(Attention(), inputs)
    assert error(output, exact(*(x.double() for x in inputs))) < 3e-3
    assert all(x.isfinite().all() for x in grads)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_the_plain_case_takes_torchs_binding_of_cudnn(causal, dropout):
    layer = Attention(causal=causal, dropout=dropout)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with_grads(layer, qkv(256, **where("cudnn")))
    assert "_scaled_dot_product_cudnn_attention_backward" in str(
        profile.key_averages().table(max_name_column_width=99)
    )
    with mock.patch.object(cudnn, "through_torch", return_value=None):
        assert_close(layer.eval(), functools.partial(exact, causal=causal), qkv(**where("cudnn")))
    assert layer.kernel == "cudnn"


@pytest.mark.gpu
@pytest.mark.parametrize("is_packed", [False, True])
def test_deterministic_mode_repeats_on_flash_attention(is_packed):
    inputs, layer = qkv(4096, batch=1, **where("flash")), layer_on("flash", deterministic=True)
    run = functools.partial(
        layer, packing=Packing(sums([3000, 1096], "cuda")) if is_packed else None
    )
    _, first, grad = with_grads(run, inputs)
    for _ in range(5):
        assert all(map(torch.equal, first, with_grads(run, inputs, grad)[1]))
    assert layer.kernel == "flash" and not torch.are_deterministic_algorithms_enabled()


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["cudnn", "flash"])
def test_a_graph_replays_with_other_lengths(kernel):
    inputs, layer = qkv(500, batch=1, **where(kernel)), layer_on(kernel)
    bounds, grad = sums([100, 300, 100], "cuda"), torch.randn(500, 1, 256, **where(kernel))
    packing = Packing(bounds, 400)
    with_grads(functools.partial(layer, packing=packing), inputs, grad)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output, grads, _ = with_grads(functools.partial(layer, packing=packing), inputs, grad)
    bounds.copy_(sums([7, 93, 390], "cuda"))
    graph.replay()
    again, expected, _ = with_grads(functools.partial(layer, packing=Packing(bounds)), inputs, grad)
    for found, wanted in zip((output, *grads), (again, *expected), strict=True):
        assert error(found, wanted) < 1e-3


@pytest.mark.gpu
@pytest.mark.big
@pytest.mark.parametrize("case", ["causal", "window", "packed", "sinks", "padding"])
def test_memory_grows_linearly_to_128k_tokens(case):
    def peak(tokens):
        inputs = qkv(tokens, batch=1, width=128, **where("cudnn"))
        extras = {
            "packed": dict(packing=Packing(sums([tokens // 2, 5, tokens // 2 - 5], "cuda"))),
            "sinks": dict(sinks=torch.zeros(4, device="cuda")),
            "padding": dict(padding=torch.arange(tokens, device="cuda")[None] > tokens - 9),
        }
        layer = Attention(window=(4095 if case == "window" else -1, -1))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with_grads(functools.partial(layer, **extras.get(case, {})), inputs)
        assert layer.kernel in ("cudnn", "flash4")
        return torch.cuda.max_memory_allocated() - before

    assert peak(2**17) < 4.2 * peak(2**15)


@pytest.mark.parametrize("backward", [False, True])
def test_torchs_cudnn_takes_what_the_frontend_makes(monkeypatch, backward):
    """As far as that can be told without a GPU. Some pairs of their releases do not fit."""
    frontend = cudnn_graphs.frontend()
    if frontend.backend_version() >= 92800 and not torch.cuda.is_available():
        pytest.skip("this cuDNN needs the driver's library even to describe a graph")
    lowered, real = [], frontend.pygraph

    def without_plans(handle, **settings):
        graph = mock.Mock(wraps=real(sm_version=90, handle=handle, **settings))
        graph.build = lambda _: lowered.append((graph.validate(), graph.build_operation_graph()))
        graph.get_workspace_size = lambda: 0
        return graph

    monkeypatch.setattr(frontend, "pygraph", without_plans)
    monkeypatch.setattr(cudnn_graphs, "_handle", lambda device: 0)
    spans, _ = Packing(sums([70, 7], "cpu"))._snapshot().spans(77)
    for buckets_only, extras in itertools.product(
        (False, True),
        (dict(left=9), dict(spans=(spans, spans)), dict(mask=torch.ones(1, 1, 1, 77))),
    ):
        monkeypatch.setattr(cudnn, "has_exact_plan", lambda *_, no=buckets_only: not no)
        inputs = (*qkv(batch=1, dtype=BF16), Problem(0.125, right=0, **extras))
        cudnn_graphs.Graph(cudnn._layout(*inputs, cudnn._staging(*inputs)), backward)
    assert len(lowered) == 6


def test_compiles_as_one_graph(device):
    inputs, layer = qkv(device=device, dtype=BF16), Attention()
    output = torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs)
    assert error(output, exact(*(x.double() for x in inputs))) < 6e-3
    windowed = Attention(window=(9, 0))
    assert torch.equal(torch.compile(windowed, backend="aot_eager")(*inputs), windowed(*inputs))


@pytest.mark.parametrize("padded", [False, True])
def test_a_second_derivative_is_refused(device, padded):
    inputs = [x.requires_grad_() for x in qkv(128, device=device, dtype=BF16)]
    padding = torch.zeros(2, 128, dtype=torch.bool, device=device) if padded else None
    with pytest.raises(RuntimeError, match=r"no second derivative|derivative .* not implemented"):
        output = Attention()(*inputs, padding=padding)
        [grad] = torch.autograd.grad(output.sum(), inputs[0], create_graph=True)
        torch.autograd.grad(grad.square().sum() + inputs[1].sum(), inputs[1])


def test_bad_input_is_refused():
    q, k, v = qkv(groups=3)
    with pytest.raises(ValueError, match="whole number of query heads"):
        Attention()(q, k, v)
    with pytest.raises(TypeError, match="the key is"):
        Attention()(q, q.half(), q)
    for settings in (
        dict(dropout=1.0),
        dict(window=(-2, 0)),
        dict(exchange="ring"),
        dict(scale=torch.nan),
    ):
        with pytest.raises(ValueError, match=next(iter(settings))):
            Attention(**settings)
    for extras, message in (
        (dict(mask=torch.zeros(3, 77, 77) > 0), "does not broadcast"),
        (dict(bias=torch.zeros(1, 1, 1, 1, 1)), "does not broadcast"),
        (dict(padding=torch.zeros(77, 2) > 0), r"where \(2, 77\) is needed"),
        (dict(sinks=torch.zeros(3)), "sinks"),
        (dict(packing=Packing(sums([77], "cpu"))), "batch of one"),
    ):
        with pytest.raises(ValueError, match=message):
            Attention()(q, q, q, **extras)
    one, two = (Packing(sums(lengths, "cpu")) for lengths in ([77], [70, 7]))
    with pytest.raises(ValueError, match="give both as many"):
        Attention()(*qkv(batch=1), packing=(one, two))
    with pytest.raises(TypeError, match=r"pass Packing\("):
        Attention()(*qkv(batch=1), packing=sums([77], "cpu"))
    with pytest.raises(TypeError, match="the mask is"):
        Attention()(q, q, q, mask=torch.zeros(77, 77))


@pytest.mark.parametrize(
    ("lengths", "longest", "slots"),
    [([5, 9], None, None), ([5, -2], None, None), ([5, 5], 4, None), ([5, 5], None, [4, 6])],
)
def test_bad_lengths_are_refused(lengths, longest, slots):
    packing = Packing(sums(lengths, "cpu"), longest, slots and sums(slots, "cpu"))
    with pytest.raises(ValueError, match="cu_seqlens must rise"):
        Attention()(*qkv(10, batch=1), packing=packing)


def test_a_negative_scale_takes_the_tiled_kernel(device):
    """cuDNN would give NaN."""
    inputs = [torch.randn(20, 2, 2, 64, device=device).bfloat16() for _ in "qkv"]
    layer = Attention(scale=-0.1)
    expected = exact(*(x.double() for x in inputs), scale=-0.1)
    assert error(layer(*inputs), expected) < ROUNDING[torch.bfloat16]
    assert layer.kernel == "tiled"
