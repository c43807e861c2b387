"""A program for every rank of a launched job. It runs each scenario, and prints its name and a
digest of its results. At the end one rank stalls, so the job fails."""

import contextlib
import hashlib
import io
import itertools
import logging
import os
import resource
import sys
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from support.numerics import FP8_BACKWARD, RECIPES, ROUNDING, error
from support.overlap import (
    DEVICE,
    PLANS,
    PRECISIONS,
    exact_step,
    make_model,
    no_plain_collectives,
    random_delays,
    shards,
    step,
)

from megatron_plugin.runtime.launchers import adopt_launcher
from te_backend import Linear, begin_step
from te_backend.layers.dense.comm_autotuning import AutotuningComm
from te_backend.layers.owner import announce_step
from te_backend.parallel.tensor import userbuffers_comm
from te_backend.parallel.tensor.pace import Pace
from te_backend.parallel.tensor.userbuffers import (
    REST_ARRIVED,
    SEQUENCE_BITS,
    BufferSlot,
    unavailable,
)
from te_backend.parallel.tensor.userbuffers_comm import (
    UserbuffersComm,
    UserbuffersKey,
    userbuffers_for,
)

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def assert_close(actual, expected, precision="bf16"):
    """Sums differ by a rounding of BF16. In FP8, that tips a few values to the next byte."""
    bound = 6e-3 if precision == "bf16" else 2.5e-2
    errors = [error(ours, theirs) for ours, theirs in zip(actual, expected, strict=True)]
    assert max(errors) < bound, (precision, errors)


def assert_as_accurate(actual, plain, exact, precision):
    """For deep models, where one rounding sends later casts other ways. The reference is FP64."""
    for ours, theirs, wanted in zip(actual, plain, exact, strict=True):
        assert error(ours, wanted) < 1.3 * error(theirs, wanted)
        assert error(ours, wanted) < (
            4 * ROUNDING[torch.bfloat16] if precision == "bf16" else 2 * FP8_BACKWARD
        )


def assert_equal(actual, expected):
    assert all(itertools.starmap(torch.equal, zip(actual, expected, strict=True)))


@scenario
def every_schedule_matches_plain_collectives(key):
    for precision, fused in zip(PRECISIONS, itertools.cycle((True, False)), strict=False):
        shape = dict(width=384, fused=fused)
        plain = make_model(key.group, precision, **shape)
        expected = [step(plain, 128 * key.group.size(), seed) for seed in range(2)]
        for plan in PLANS:
            model = make_model(key.group, precision, key, plan, **shape)
            with no_plain_collectives() if plan == "default" else contextlib.nullcontext():
                for seed in range(2):
                    assert_close(
                        step(model, 128 * key.group.size(), seed), expected[seed], precision
                    )


@scenario
def token_counts_change_and_buffers_grow(key):
    key, sizes = key._replace(timeout_seconds=61), []  # buffers of its own
    models = [make_model(key.group, "tensorwise", each) for each in (key, None)]
    for tokens in (4096, 1024, 3000, 8192):
        with no_plain_collectives():
            found = step(models[0], tokens)
        assert_close(found, step(models[1], tokens), "tensorwise")
        sizes.append(userbuffers_for(key, DEVICE).reserve(BufferSlot.SUM, 1).size)
    assert sizes[0] == sizes[1] == sizes[2] == sizes[3] // 2


@scenario
def odd_shapes_and_frozen_weights(key):
    for precision, plan in zip(
        PRECISIONS, ("pipeline", "pairs", "default", "pairs", "pipeline"), strict=True
    ):
        models = [make_model(key.group, precision, each, plan, width=135) for each in (key, None)]
        for rows in (1, 37, 48, 0):
            assert_close(*(step(model, rows * key.group.size()) for model in models), precision)
        for model in models:
            model.requires_grad_(False)
        assert_close(*(step(model, 16 * key.group.size()) for model in models), precision)


@scenario
def fp8_bytes_travel(key):
    sent = {}
    for precision in ("bf16", *RECIPES):
        model = make_model(key.group, precision, key)
        userbuffers = userbuffers_for(key, DEVICE)
        with mock.patch.object(userbuffers, "put", wraps=userbuffers.put) as put:
            model[0].up(shards(model, 128 * key.group.size())[0])
        sent[precision] = sum(call.args[4][0] * call.args[4][1] for call in put.call_args_list)
    assert all(sent[name] < 0.52 * sent["bf16"] for name in RECIPES), sent


@scenario
def delays_change_no_bit(key):
    results = []
    for precision, plan in zip(("bf16", "tensorwise", "blockwise"), PLANS, strict=True):
        model, plain = (
            make_model(key.group, precision, each, plan, depth=3) for each in (key, None)
        )
        undelayed = step(model, 128 * key.group.size(), microbatches=2)
        with random_delays(chance=0.2, longest=0.003):
            assert_equal(step(model, 128 * key.group.size(), microbatches=2), undelayed)
        expected = step(plain, 128 * key.group.size(), microbatches=2)
        exact = exact_step(plain, 128 * key.group.size(), microbatches=2)
        assert_as_accurate(undelayed, expected, exact, precision)
        results += undelayed
    return results


@scenario
def ten_thousand_exchanges_lose_nothing(key):
    userbuffers, rounds = userbuffers_for(key, DEVICE), int(os.environ.get("EXCHANGES", 10_000))
    size, streams = userbuffers.size, userbuffers.streams
    region = userbuffers.reserve(BufferSlot.GATHER, 256 * size)
    slots = region.memory[: 256 * size].view(torch.int32).view(size, 64)
    sent = torch.arange(rounds * size * 64, dtype=torch.int32, device=DEVICE).view(rounds, size, 64)
    received = torch.zeros_like(sent)
    with random_delays(chance=0.01, longest=0.001):
        for own, copy in zip(sent[:, userbuffers.rank], received, strict=True):
            userbuffers.open(streams.current().record_event(), 1)
            for distance in range(size):
                userbuffers.put(
                    region, distance, 256 * userbuffers.rank, own.data_ptr(), (256, 1, 256, 256)
                )
            arrival = userbuffers.hand_over(streams.puts.record_event(), userbuffers.peers)
            streams.current().wait_event(arrival)
            copy.copy_(slots)
    assert torch.equal(received, sent)
    assert rounds > 2 * 2**SEQUENCE_BITS, "the sequence numbers did not wrap around"


@scenario
def a_flag_that_is_seldom_used_keeps_no_old_ticket(key):
    userbuffers = userbuffers_for(key, DEVICE)
    region, streams = userbuffers.reserve(BufferSlot.GATHER, 4), userbuffers.streams
    for value in torch.arange(1, 3, dtype=torch.int32, device=DEVICE):
        with mock.patch.object(userbuffers, "_next_ticket", return_value=(7, False)):
            userbuffers.open(streams.current().record_event(), 1)
        userbuffers.hand_over(streams.puts.record_event(), userbuffers.peers)
        time.sleep(0.2 * (userbuffers.rank == 1))
        userbuffers.put(region, 1, 0, value.data_ptr(), (4, 1, 4, 4))
        arrival = userbuffers.hand_over(streams.puts.record_event(), [1], REST_ARRIVED)
        streams.current().wait_event(arrival)
        assert region.memory[:4].view(torch.int32) == value
        userbuffers.open(streams.current().record_event(), 1)  # with another ticket
        userbuffers.hand_over(streams.puts.record_event(), userbuffers.peers)


@scenario
def every_cut_of_the_ring_gives_the_same_results(key):
    """At the tests' sizes, the model of the pace would always choose alike."""
    size = key.group.size()
    for precision in ("bf16", "tensorwise", "blockwise"):
        model, plain = (make_model(key.group, precision, each, width=384) for each in (key, None))
        expected = step(plain, 128 * size)
        for pace in (Pace(100, 1, 0), Pace(100, 100, 0)):
            with mock.patch.object(Pace, "of", return_value=pace), no_plain_collectives():
                assert_close(step(model, 128 * size), expected, precision)


@scenario
def ranks_need_not_be_consecutive(key):
    if dist.get_world_size() == 4:
        group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        key = key._replace(group=group)
    with no_plain_collectives():
        found = step(make_model(key.group, key=key), 64)
    assert_close(found, step(make_model(key.group), 64))


def is_handle(value):
    return isinstance(value, bytes) and (value.startswith(b"+shm:") or len(value) == 65)


def with_a_faulty_last_rank(key, damage):
    """What a step logs, where `damage` changes what that rank tells its peers, or hears."""
    bootstrap = userbuffers_comm.bootstrap_for(key.group, key.bootstrap_backend)
    if bootstrap.rank == len(bootstrap.ranks) - 1:
        gather = bootstrap.all_gather
        bootstrap = replace(bootstrap, all_gather=lambda value: damage(gather, value))
    logged = io.StringIO()
    handlers = [logging.StreamHandler(logged)]
    with (
        mock.patch.object(userbuffers_comm, "bootstrap_for", return_value=bootstrap),
        mock.patch.object(logging.getLogger("te_backend"), "handlers", handlers),
    ):
        found = step(make_model(key.group, key=key), 64)
    assert_equal(found, step(make_model(key.group), 64))
    assert logged.getvalue().count("overlap fell back") == (bootstrap.rank == 0)
    return logged.getvalue()


@scenario
def all_fall_back_where_one_cannot_map(key):
    def lose_the_second_handle(gather, value, handles=itertools.count()):  # noqa: B008
        values = gather(value)
        if is_handle(value) and next(handles) == 1:
            values[0] = b"+shm:-1"
        return values

    logged = with_a_faulty_last_rank(key._replace(timeout_seconds=62), lose_the_second_handle)
    assert dist.get_rank() or f"because on rank {dist.get_world_size() - 1}, " in logged


@scenario
def all_fall_back_where_writes_are_lost(key):
    def mistake_own_memory_for_rank_0s(gather, value, handles=itertools.count()):  # noqa: B008
        values = gather(value)
        if is_handle(value) and next(handles) == 1:
            values[0] = value
        return values

    logged = with_a_faulty_last_rank(
        key._replace(timeout_seconds=66), mistake_own_memory_for_rank_0s
    )
    assert (
        dist.get_rank() or f"a trial write from rank {dist.get_world_size() - 1} was lost" in logged
    )


@scenario
def all_fall_back_across_nodes(key):
    def claim_another_node(gather, value):
        return gather(value + b"x" if isinstance(value, bytes) and b"boot:" in value else value)

    logged = with_a_faulty_last_rank(key._replace(timeout_seconds=63), claim_another_node)
    assert dist.get_rank() or f"rank {dist.get_world_size() - 1} are on different nodes" in logged


@scenario
def all_fall_back_where_a_buffer_does_not_fit(key):
    userbuffers = userbuffers_for(key._replace(timeout_seconds=64), DEVICE)
    userbuffers.reserve(BufferSlot.SUM, 1000)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if dist.get_rank() == 1 and DEVICE.type == "cpu":
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (256 << 20), limits[1]))
    too_much = 512 << 20 if DEVICE.type == "cpu" else 1 << 40
    for _ in range(2):
        with pytest.raises(unavailable(), match="cannot be registered: on rank"):
            userbuffers.reserve(BufferSlot.SUM, too_much)
    resource.setrlimit(resource.RLIMIT_AS, limits)
    with no_plain_collectives():
        found = step(make_model(key.group, key=key._replace(timeout_seconds=64)), 64)
    assert_close(found, step(make_model(key.group), 64))


@scenario
def auto_makes_one_choice_for_all(key):
    model, reports = make_model(key.group, "delayed", depth=2), []
    for block in model:
        for layer, schedules in zip((block.up, block.down), PLANS["default"], strict=True):
            undecided = AutotuningComm(layer, key, schedules, reports.append)
            layer.core.comms = layer.core.comms._replace(forward=undecided)
    state = torch.get_rng_state()
    found = step(model, 64)
    assert torch.equal(state, torch.get_rng_state())
    assert [len(timings) for timings in reports] == [3, 2]
    for layer, timings in zip((model[1].up, model[1].down), reports, strict=True):
        for site, (plain, overlapped) in timings.items():
            assert isinstance(getattr(layer.core.comms, site), UserbuffersComm) == (
                overlapped <= plain
            )
    everybody = [None] * dist.get_world_size()
    dist.all_gather_object(everybody, reports)
    assert all(other == reports for other in everybody)
    plain = make_model(key.group, "delayed", depth=2)
    assert_as_accurate(found, step(plain, 64), exact_step(plain, 64, 1), "delayed")


@scenario
def asynchronous_amax_equals_synchronous(key):
    """Rank 1 is slow and skips a layer, and the state is saved while a reduction is pending."""
    rank, runs = dist.get_rank(), []
    for asynchronous in (False, True):
        torch.manual_seed(0)
        settings = dict(recipe=RECIPES["delayed"], amax_group=key.group, device=DEVICE)
        model = torch.nn.ModuleList(
            Linear(16, 16, deterministic=True, **settings) for _ in range(3)
        )
        results = []
        for index in range(4):
            time.sleep(0.05 * (rank == 1))
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
                announce_step(model, asynchronous)
            assert all_reduce.call_count == 1
            assert (model[0].core.histories[0].pool.reduction is not None) == asynchronous
            torch.save(model.state_dict(), io.BytesIO())
            x = torch.full((16, 16), (1.0 + rank) * (index + 1), device=DEVICE, requires_grad=True)
            for layer in () if (rank, index) == (1, 2) else model[: 3 - (rank == 1)]:
                layer(x).square().sum().backward()
                results.append(x.grad.clone())
        begin_step(model)
        size = dist.get_world_size()
        assert model[0].core.histories[0].expected.item() == 4 * size
        assert model[2].core.histories[0].expected.item() == 4 * (size if size > 2 else 1)
        runs.append(results + [h.entries for layer in model for h in layer.core.histories])
    assert_equal(*runs)


@scenario
def a_graph_replays_between_eager_steps(key):
    if DEVICE.type != "cuda":
        return
    key = key._replace(timeout_seconds=65)
    for precision, plan in (("tensorwise", "default"), ("blockwise", "pipeline")):
        model = make_model(key.group, precision, key, plan)
        for layer in (model[0].up, model[0].down):  # leaves out NCCL, which shares a card badly
            comms = layer.core.comms
            layer.core.comms = comms._replace(backward_gather=comms.forward)
        tokens = 128 * key.group.size()
        data = shards(model, tokens)

        def passes(model=model, data=data):
            x = data[0].detach().requires_grad_()
            output = model(x)
            return output.detach(), *torch.autograd.grad(output, (x, *model.parameters()), data[1])

        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            passes()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(
                graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"
            ):
                replayed = passes()
            for seed in (1, 2, 3):
                data.copy_(shards(model, tokens, seed))
                graph.replay()
                graph.replay()
                assert_equal(replayed, passes())
                model(shards(model, 2 * seed * tokens)[0])  # grows buffers that the graph holds
            torch.cuda.synchronize()


@scenario
def a_graph_falls_back_where_buffers_would_grow(key):
    if DEVICE.type != "cuda":
        return
    key, tokens = key._replace(timeout_seconds=67), 128 * key.group.size()
    model, plain = (make_model(key.group, "tensorwise", each) for each in (key, None))
    data = shards(model, tokens)

    def passes(model):
        x = data[0].detach().requires_grad_()
        output = model(x)
        return output.detach(), *torch.autograd.grad(output, (x, *model.parameters()), data[1])

    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        model(shards(model, tokens // 8)[0])
        expected, graph = passes(plain), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            replayed = passes(model)
        graph.replay()
        assert_equal(replayed, expected)
    assert dist.get_rank() or "cannot grow" in userbuffers_comm.fallbacks(key)[0]


def stall(key):
    model = make_model(key.group, key=key._replace(timeout_seconds=3))
    step(model, 64)[0].sum().item()
    if dist.get_rank() == 1:
        time.sleep(120)
    print(f"computed from missing data: {step(model, 64)[0].sum().item()}", flush=True)


def main():
    launcher = adopt_launcher()
    torch.set_num_threads(1)
    dist.init_process_group(
        "nccl" if DEVICE.type == "cuda" else "gloo", timeout=timedelta(seconds=90)
    )
    key = UserbuffersKey(dist.group.WORLD, sys.argv[1], 60)
    for function in SCENARIOS:
        if sys.argv[2:] and function.__name__ not in sys.argv[2:]:
            continue
        start, digest = time.monotonic(), hashlib.sha256()
        for tensor in function(key) or ():
            digest.update(tensor.float().cpu().numpy().tobytes())
        dist.all_gather_object([None] * dist.get_world_size(), None)  # all have passed
        if dist.get_rank() == 0:
            seconds, name = time.monotonic() - start, function.__name__
            print(
                f"passed {name} {digest.hexdigest()[:16]} under {launcher} in {seconds:.1f} s",
                flush=True,
            )
    stall(key)


if __name__ == "__main__":
    main()
