"""Every collective has a GEMM or an attention kernel to hide behind, and sends no more than needed.

On one hardware queue, which Megatron demands, the second of two collectives holds up what follows.
"""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import (
    DEVICE,
    FP8,
    LLAMA,
    Trainer,
    assert_same_training,
    fused_blocks_run,
    make_model,
    start_megatron,
)
from support.ranks import run_ranks

import te_backend
from te_backend.layers.core import LinearCall

EXPERTS = dict(num_moe_experts=4, moe_permute_fusion=True)


@contextlib.contextmanager
def noting(events, owner, name, describe):
    real = getattr(owner, name)

    def note(*args, **kwargs):
        events.append(describe(*args))
        return real(*args, **kwargs)

    with mock.patch.object(owner, name, note):
        yield


def ddp_events(fields):
    """Those of the second step's MLP, whose weights each have a bucket of their own."""
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as Buckets

    start_megatron()
    model = make_model(**LLAMA, **FP8["tensorwise"], **fields, num_layers=1)
    overlap = dict(overlap_grad_reduce=True, overlap_param_gather=True, bucket_size=1)
    trainer, events = Trainer(model, use_distributed_optimizer=True, **overlap), []
    names = {}
    for name, module in model.named_modules():
        if name.endswith(("fc1", "fc2")):
            weights = [x for key, x in module.named_parameters() if key.startswith("weight")]
            names |= dict.fromkeys([module.core, *weights], name[-3:])

    def of_buckets(verb):
        return lambda buckets, *_: next(
            (f"{verb} {names[x]}" for x in buckets.params if x in names), None
        )

    def of_call(verb):
        return lambda call, *_: f"{verb} {names[call.core]}" if call.core in names else None

    trainer.step()
    with (
        fused_blocks_run() as blocks,
        noting(events, Buckets, "finish_param_sync", of_buckets("wait")),
        noting(events, Buckets, "start_grad_sync", of_buckets("reduce")),
        noting(events, LinearCall, "forward", of_call("forward")),
        noting(events, LinearCall, "weight_grad", of_call("wgrad")),
    ):
        trainer.gradients()
    assert {"mlp", "fused_mlp"} & {*blocks}
    return [event for event, _ in itertools.groupby(filter(None, events))]


@pytest.mark.every_release
@pytest.mark.parametrize("fields", [{}, EXPERTS], ids=["dense", "experts"])
def test_a_fused_mlp_waits_for_each_weight_late_and_hands_each_gradient_over_early(fields):
    assert run_ranks(2, ddp_events, fields)[0] == [
        *("wait fc1", "forward fc1", "wait fc2", "forward fc2"),
        *("wgrad fc2", "reduce fc2", "wgrad fc1", "reduce fc1"),
    ]


def gathers_of_a_row_layer(recipe):
    layer = te_backend.RowParallelLinear(
        256, 256, recipe=recipe, group=dist.group.WORLD, sequence_parallel=True, device=DEVICE
    )
    output = layer(torch.randn(256, 128, device=DEVICE, requires_grad=True))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        output.sum().backward()
    return [event.name for event in profile.events() if event.name.startswith("c10d::")]


@pytest.mark.parametrize("recipe", [te_backend.BlockwiseScaling(), te_backend.TensorwiseScaling()])
def test_an_fp8_gather_is_one_collective(recipe):
    names = run_ranks(2, gathers_of_a_row_layer, recipe)[0]
    assert len([name for name in names if "allgather" in name]) == 1


def bytes_gathered_by_a_row_layer(recipe):
    from te_backend.parallel.tensor import comm

    sent = []
    with noting(sent, comm, "gather_together", lambda _, shards, __: sum(x.nbytes for x in shards)):
        gathers_of_a_row_layer(recipe)
    return sent


@pytest.mark.parametrize("recipe", [te_backend.DelayedScaling(), te_backend.TensorwiseScaling()])
def test_a_gradient_with_one_scale_travels_in_one_layout(recipe):
    assert run_ranks(2, bytes_gathered_by_a_row_layer, recipe) == [[128 * 256]] * 2


def gather_while_debugging():
    from te_backend.parallel.collectives import gather_together

    dist.set_debug_level(dist.DebugLevel.DETAIL)
    shards = [torch.full((size,), dist.get_rank(), device=DEVICE) for size in (1, 2)]
    wholes = [shard.repeat(2) for shard in shards]
    gather_together(wholes, shards, dist.new_group())()
    return torch.cat(wholes).tolist()


def test_pieces_are_gathered_under_torchs_detailed_debugging():
    assert run_ranks(2, gather_while_debugging) == [[0, 1, 0, 0, 1, 1]] * 2


def ring_events():
    from te_backend.parallel.context import strategies

    attention, events = te_backend.Attention(group=dist.group.WORLD), []
    q, k, v = (torch.randn(16, 1, 2, 16).to(DEVICE, torch.bfloat16).requires_grad_() for _ in "qkv")
    output = attention(q, k, v)

    def bytes_sent(operations):
        return sum(one.tensor.nbytes for one in operations if one.op is dist.isend)

    with (
        noting(events, dist, "batch_isend_irecv", bytes_sent),
        noting(events, strategies, "attend_backward", lambda *_: "kernel"),
    ):
        output.sum().backward()
    return events, k.nbytes + v.nbytes


def test_the_ring_sends_keys_and_gradients_as_one_batch_in_the_models_dtype():
    for events, size in run_ranks(4, ring_events):
        assert events[1::2] == ["kernel"] * 4
        batches = events[::2]
        assert len(batches) == 5 and max(batches) <= 2 * size
        assert 3 * size < sum(batches) <= 6 * size  # Three of keys, and three of their gradients.


def folded_and_not(fields):
    from megatron_plugin.modules import moe_dispatcher

    start_megatron(ep=2)
    folded, hooked = (make_model(**LLAMA | EXPERTS | fields) for _ in range(2))
    for layer in hooked.decoder.layers:
        layer.mlp.experts.register_forward_hook(lambda *_: None)
    sorts = []
    with noting(sorts, moe_dispatcher, "sort_chunks", lambda *_: 1):
        Trainer(folded).gradients()
        assert not sorts
        folded = make_model(**LLAMA | EXPERTS | fields)
        assert_same_training(Trainer(folded), Trainer(hooked))
    return len(sorts)


@pytest.mark.every_release
@pytest.mark.parametrize(
    "fields", [dict(add_bias_linear=True), *FP8.values()], ids=["bf16-biases", *FP8]
)
def test_experts_read_the_all_to_alls_rows_in_place_to_the_same_bits(fields):
    assert all(run_ranks(2, folded_and_not, fields))
