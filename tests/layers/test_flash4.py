"""When FlashAttention-4 is chosen, and its results against FP64."""

import functools
import importlib.metadata
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support.attention import exact, share
from support.numerics import ROUNDING, error, with_grads
from support.ranks import run_ranks

from te_backend import Attention
from te_backend.attention import choice, cudnn, flash4
from te_backend.attention.problem import Problem

BF16 = torch.bfloat16
LONG = flash4.SHORTEST + 77


@pytest.fixture(autouse=True)
def any_amount_of_work(monkeypatch):
    monkeypatch.setattr(flash4, "LEAST_WORK", 0)


@pytest.fixture
def release(monkeypatch):
    """Pretends that this release is installed beside a Hopper GPU, on which cuDNN takes all."""

    def pretend(version):
        def look_up(name):
            if version is None:
                raise importlib.metadata.PackageNotFoundError(name)
            return version

        monkeypatch.setattr(importlib.metadata, "version", look_up)
        flash4.is_installed.cache_clear()

    monkeypatch.setattr(flash4, "needs_tensor_cores", lambda *_: None)
    monkeypatch.setattr(flash4, "capability", lambda _: (9, 0))
    monkeypatch.setitem(choice.KERNELS, "cudnn", SimpleNamespace(objection=lambda *_: None))
    yield pretend
    flash4.is_installed.cache_clear()


def chosen(queries=LONG, keys=LONG, groups=2, head_dims=(128, 128), **fields):
    q = torch.empty(queries, 1, 4, head_dims[0], dtype=BF16, device="meta")
    k, v = (q.new_empty(keys, 1, groups, head_dim) for head_dim in head_dims)
    return choice.choose(q, k, v, Problem(0.1, **{"right": 0, **fields}))


@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        ({}, "flash4"),
        (dict(left=127, deterministic=True), "flash4"),
        (dict(keys=2 * LONG, bottom_right=True), "flash4"),
        (dict(queries=2 * LONG, right=None), "flash4"),
        (dict(queries=5, keys=5, softcap=30.0), "flash4"),
        (dict(queries=1, bottom_right=True), "cudnn"),
        (dict(keys=2 * LONG), "cudnn"),
        (dict(queries=2 * LONG, bottom_right=True), "cudnn"),
        (dict(head_dims=(192, 128), groups=4), "flash4"),
        (dict(head_dims=(192, 128)), "cudnn"),
        (dict(head_dims=(80, 80)), "cudnn"),
        (dict(dropout=0.1), "cudnn"),
        (dict(mask=torch.empty(1)), "cudnn"),
        (dict(kernels=("cudnn",)), "cudnn"),
    ],
)
def test_it_takes_only_what_it_computes_and_cudnn_is_no_fallback(release, case, kernel):
    release(flash4.RELEASES[-1])
    assert chosen(**case) == choice.Choice(kernel)


def test_too_little_work_stays_on_cudnn(release, monkeypatch):
    release(flash4.RELEASES[-1])
    monkeypatch.setattr(flash4, "LEAST_WORK", 4096 * 2048 * 4 * 256)
    assert chosen(4096, 4096).kernel == chosen(3000, 3000, right=None).kernel == "flash4"
    assert chosen(4095, 4095).kernel == chosen(8192, 8192, left=127).kernel == "cudnn"


@pytest.mark.parametrize("version", [None, "4.0.0b3"])
def test_only_a_tested_release_runs(release, logged, version):
    release(version)
    assert chosen().kernel == "cudnn"
    assert ["flash-attn-4 4.0.0b3 is untested" in text for text in logged] == [True] * bool(version)


def on_the_gpu(test):
    missing = pytest.mark.skipif(
        torch.cuda.is_available() and not flash4.is_installed(), reason="needs flash-attn-4"
    )
    return pytest.mark.gpu(missing(test))


def qkv(queries=LONG, keys=LONG, batch=2, groups=2, head_dims=(128, 128), dtype=BF16):
    """Views of wider tensors, as a projection leaves them."""
    draw = functools.partial(torch.randn, device="cuda", dtype=dtype)
    both = draw(keys, batch, groups, sum(head_dims))
    return [draw(queries, batch, 6, head_dims[0])[:, :, :4], *both.split(head_dims, 3)]


def assert_close(results, expected, dtype=BF16, bound=2):
    """A fused kernel also rounds the probabilities and the scores' gradient."""
    for index, (found, wanted) in enumerate(zip(results, expected, strict=True)):
        assert error(found, wanted) < (bound if found.dim() > 1 else 5) * ROUNDING[dtype], index


def results(function, inputs, grad):
    output, grads, _ = with_grads(function, inputs, grad)
    return output, *grads


def gradient_for(q, k, v, *_):
    return torch.randn(*q.shape[:2], q.shape[2] * v.shape[3]).to(q)


CASES = {  # the layer's settings, and the inputs'
    "causal": ({}, {}),
    "one sequence, FP16": (dict(scale=0.05), dict(batch=1, dtype=torch.float16)),
    "head dimension 64": ({}, dict(head_dims=(64, 64))),
    "MLA": ({}, dict(head_dims=(192, 128), groups=4)),
    "window": (dict(window=(127, 0)), dict(head_dims=(64, 64))),
    "both sides": (dict(causal=False, window=(17, 300)), {}),
    "left only": (dict(causal=False, window=(9, -1)), {}),
    "more queries": (dict(causal=False), dict(queries=LONG + 500)),
    "bottom right": (dict(bottom_right=True), dict(keys=LONG + 333)),
    "bottom right, window": (dict(bottom_right=True, window=(100, 0)), dict(keys=LONG + 333)),
    "soft cap": (dict(softcap=0.7), dict(queries=131, keys=131)),
    "soft cap, window": (dict(softcap=50.0, window=(40, 0)), dict(head_dims=(256, 256))),
}


@on_the_gpu
@pytest.mark.parametrize("case", CASES)
def test_matches_fp64(case):
    settings, sizes = CASES[case]
    layer, inputs = Attention(**settings), qkv(**sizes)
    grad, reference = gradient_for(*inputs), functools.partial(exact, **settings)
    expected = results(reference, [x.double() for x in inputs], grad)
    assert_close(results(layer, inputs, grad), expected, inputs[0].dtype)
    assert layer.kernel == "flash4"


@on_the_gpu
def test_sinks_learn():
    layer, inputs = Attention(), [*qkv(), torch.randn(4, device="cuda", dtype=BF16) + 5]
    grad = gradient_for(*inputs)
    found = results(lambda q, k, v, s: layer(q, k, v, sinks=s), inputs, grad)
    wide = [x.double() for x in inputs]
    assert_close(found, results(lambda q, k, v, s: exact(q, k, v, sinks=s), wide, grad))
    assert layer.kernel == "flash4"


@on_the_gpu
def test_deterministic_mode_evaluation_and_a_graph_give_the_same_bits():
    layer, inputs = Attention(deterministic=True), qkv()
    first = results(layer, inputs, grad := gradient_for(*inputs))
    assert_close(first, results(exact, [x.double() for x in inputs], grad))
    first = [x.detach() for x in first]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = results(layer, inputs, grad)
    for _ in range(5):
        graph.replay()
        assert all(map(torch.equal, first, replayed))
    with torch.inference_mode():
        assert torch.equal(layer.eval()(*inputs), first[0])
    assert layer.kernel == "flash4"


@on_the_gpu
def test_new_lengths_compile_nothing(monkeypatch):
    import cutlass.cute

    layer = Attention()
    with_grads(layer, qkv())
    monkeypatch.setattr(cutlass.cute, "compile", None)
    monkeypatch.setattr(cudnn, "through_torch", None)
    for length, batch in ((2048, 1), (3001, 3), (4096, 1)):
        inputs = qkv(length, length, batch)
        grad = gradient_for(*inputs)
        assert_close(
            results(layer, inputs, grad), results(exact, [x.double() for x in inputs], grad)
        )


def across_ranks():
    torch.manual_seed(0)
    flash4.SHORTEST = flash4.LEAST_WORK = 0
    length, rank = 4 * 333, dist.get_rank()
    inputs = qkv(length, length, batch=1)
    grad = gradient_for(*inputs)
    expected = results(exact, [x.double() for x in inputs], grad)
    *own, own_grad = (share(x, [length], 2, rank) for x in (*inputs, grad))
    for exchange in ("p2p", "all_gather", "a2a"):
        layer = Attention(group=dist.group.WORLD, exchange=exchange)
        found = results(layer, own, own_grad)
        # Each piece is rounded before they are added.
        assert_close(found, [share(x, [length], 2, rank) for x in expected], bound=2.5)
        assert layer.kernel == "flash4"


@on_the_gpu
def test_context_parallelism_matches_one_rank():
    run_ranks(2, across_ranks)
