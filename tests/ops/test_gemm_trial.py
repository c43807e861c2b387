"""A plan's choice of algorithm, on a simulated GPU whose clock the algorithms advance."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from te_backend.ops import gemm_plan
from te_backend.ops.gemm import gemm
from te_backend.ops.gemm_plan import Plan, restart_tuning


@pytest.fixture
def gpu(monkeypatch):
    state = SimpleNamespace(now=0.0, times=(), launched=[], is_behind=False, is_capturing=False)

    class Event:
        def __init__(self, enable_timing):
            assert not state.is_capturing

        def record(self, stream=None):
            self.time = state.now

        def query(self):
            assert not state.is_capturing
            return not state.is_behind

        def synchronize(self):
            pass

        def elapsed_time(self, end):
            assert not state.is_behind
            return end.time - self.time

    def launch(plan, stream, algorithm, *_):
        state.now += state.times[algorithm]
        state.launched.append(algorithm)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    for name in ("_sleep", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda _: None)
    monkeypatch.setattr(gemm_plan, "is_capturing", lambda _: state.is_capturing)
    monkeypatch.setattr(Plan, "_launch", launch)
    restart_tuning()
    return state


def tuned_plan(gpu, back_to_back, in_the_job):
    """A function that uses the plan some times, and returns the algorithms that ran."""
    plan = Plan((0, 8), (0, 8), 8, 0, fast=False, accumulate=False)
    plan._gemm = SimpleNamespace(algorithms=len(back_to_back), splits_like_first=lambda _: True)

    def use(count, deterministic=False):
        gpu.launched.clear()
        for _ in range(count):
            plan.run((0, 0), None, torch.empty(0), deterministic)
        return gpu.launched

    gpu.times = back_to_back
    use(gemm_plan.USES_BEFORE_TUNING)
    gpu.times = in_the_job
    return use


@pytest.mark.parametrize(
    ("back_to_back", "in_the_job", "tried", "winner"),
    [
        ((5.5, 5.4, 9.0), (5.5, 8.9, 1.0), {0, 1}, 0),
        ((5.5, 5.4, 5.6), (5.3, 5.4, 5.3), {0, 1, 2}, 1),
        ((0.11, 0.10), (0.1, 0.2), {1}, 1),
    ],
    ids=["slow-in-the-job", "near-tie", "too-short"],
)
def test_real_calls_overrule_only_a_clear_mistake(gpu, back_to_back, in_the_job, tried, winner):
    use = tuned_plan(gpu, back_to_back, in_the_job)
    assert len(use(12)) == 12 and {*gpu.launched} == tried
    assert use(3) == [winner] * 3


def test_a_trial_waits_for_nothing_and_leaves_graphs_and_deterministic_calls_alone(gpu):
    use = tuned_plan(gpu, (5.6, 5.4, 5.5), (5.6, 8.9, 5.5))
    assert use(4, deterministic=True) == [0] * 4
    gpu.is_capturing = True
    assert use(4) == [1] * 4
    gpu.is_capturing, gpu.is_behind = False, True
    assert use(20)[-3:] == [1] * 3
    gpu.is_behind = False
    assert use(2) == [2, 2]


def is_tuned_within(uses, m, n, k):
    plan = Plan((0, m), (0, n), k, 0, fast=False, accumulate=False)
    plan._gemm = SimpleNamespace(algorithms=2, splits_like_first=lambda _: True)
    for _ in range(uses):
        plan.run((0, 0), None, torch.empty(0), deterministic=False)
    return plan.fastest is not None


@pytest.mark.parametrize(
    "shape", [lambda tokens: (tokens, 512, 256), lambda tokens: (512, 256, tokens)], ids=["m", "k"]
)
def test_a_length_among_many_is_tuned_only_once_it_has_proved_common(gpu, shape):
    gpu.times = (0.2, 0.1)
    tuned = [is_tuned_within(100, *shape(tokens)) for tokens in range(8192, 6912, -128)]
    assert tuned == [True] * 4 + [False] * 6
    assert is_tuned_within(2000, *shape(6912))
    assert is_tuned_within(3, 8192, 1024, 128)  # another layer, whose length is steady
    restart_tuning()
    assert is_tuned_within(3, *shape(6784))


def test_the_many_widths_of_deepseek_v3_are_not_taken_for_lengths(gpu):
    gpu.times, tokens, hidden = (0.2, 0.1), 4096, 7168
    for width in (64, 128, 256, 576, 1536, 2048, 4096, 14336, 16384, 18432, 36864, 129280):
        for shape in ((tokens, width, hidden), (tokens, hidden, width), (width, hidden, tokens)):
            assert is_tuned_within(3, *shape), shape


def test_after_many_tunings_a_shape_needs_more_uses(gpu):
    gpu.times = (0.2, 0.1)
    tuned = [is_tuned_within(8, 64, width, 64) for width in range(1, 200)]
    assert tuned == [True] * 80 + [False] * 119
    assert is_tuned_within(12, 64, 200, 64)


@pytest.mark.gpu
@pytest.mark.big
def test_a_trial_changes_no_bit():
    restart_tuning()
    a, b = (torch.randn(rows, 16384, device="cuda").bfloat16() for rows in (8192, 2048))
    first = gemm(a, b, torch.bfloat16)
    assert all(torch.equal(gemm(a, b, torch.bfloat16), first) for _ in range(20))
