import gc
from unittest import mock

import pytest
import torch
from support.models import (
    GPT,
    LLAMA,
    PRECISIONS,
    Trainer,
    batch,
    enter_capture_stream,
    make_model,
    start_megatron,
    token_losses,
)
from support.ranks import run_ranks
from support.releases import has_field, require

pytestmark = pytest.mark.gpu


DROPOUT = dict(hidden_dropout=0.1, attention_dropout=0.1)
EXPERTS = dict(num_moe_experts=8, moe_permute_fusion=True, moe_aux_loss_coeff=0.01)
SHARED = dict(num_moe_experts=8, moe_shared_expert_intermediate_size=32, add_bias_linear=False)
QWEN = dict(EXPERTS, qk_layernorm=True, moe_router_dtype="fp32")


def graphs(impl, modules=None):
    """The config's fields, as this release spells them."""
    if has_field("cuda_graph_modules"):
        return dict(cuda_graph_impl=impl, **dict(cuda_graph_modules=modules) if modules else {})
    scope = [impl] if impl == "full_iteration" else modules
    return dict(cuda_graph_impl="local", **dict(cuda_graph_scope=scope) if scope else {})


def eager_and_graphed(impl, extra):
    from megatron.core.full_cuda_graph import FullCudaGraphWrapper
    from megatron.core.transformer import cuda_graphs

    start_megatron(graphs=True)
    results, replays, replay = {}, [], torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: replays.append(1) or replay(graph)
    for index, (name, precision) in enumerate(PRECISIONS.items()):
        fields = dict(GPT if index % 2 else LLAMA, **precision, **extra, fp8_amax_history_len=2)
        fields.update(fp8_amax_compute_algo="max", use_cpu_initialization=False)
        eager = Trainer(make_model(**fields)).train(5)
        enter_capture_stream()
        trainer = Trainer(make_model(**fields, **graphs(impl)))
        if impl == "full_iteration":
            trainer.schedule = FullCudaGraphWrapper(trainer.schedule, cuda_graph_warmup_steps=1)
        replays.clear()
        results[name] = (eager, trainer.train(5), len(replays))
        FullCudaGraphWrapper.cuda_graph["training"] = FullCudaGraphWrapper.result["training"] = None
        FullCudaGraphWrapper.curr_iteration["training"] = 0
        del trainer
        gc.collect()
        cuda_graphs.delete_cuda_graphs()
    return results


@pytest.mark.parametrize("impl", ["local", "full_iteration"])
@pytest.mark.parametrize(
    "extra",
    [DROPOUT, dict(DROPOUT, bias_dropout_fusion=True), EXPERTS, SHARED, QWEN],
    ids=["dropout", "fused-dropout", "experts", "shared", "qwen"],
)
def test_graphs_equal_eager_over_several_steps(impl, extra):
    """Each step has other tokens, and so another routing. Warming up draws no dropout masks."""
    for name, (eager, graphed, replays) in run_ranks(1, eager_and_graphed, impl, extra)[0].items():
        assert replays >= 4, name
        assert torch.equal(eager, graphed), name


def scored_and_graphed(extra):
    start_megatron(graphs=True)
    fields = dict(LLAMA, **PRECISIONS["delayed"], **extra, use_cpu_initialization=False)
    eager = Trainer(make_model(**fields)).train(5)
    enter_capture_stream()
    trainer = Trainer(model := make_model(**fields, **graphs("local")))
    for step, expected in enumerate(eager):
        with torch.no_grad():
            scores = [token_losses(model.eval(), batch(100 * step + n)).cpu() for n in range(2)]
        model.train()
        assert torch.equal(trainer.step(), expected), step
        assert torch.equal(torch.cat(scores), expected), step


@pytest.mark.parametrize("extra", [{}, EXPERTS], ids=["dense", "experts"])
def test_scores_between_steps_equal_the_next_steps_losses(extra):
    run_ranks(1, scored_and_graphed, extra)


def frozen_eager_and_graphed(impl, extra):
    """For each: the losses around a write to the frozen weights, and the casts of those weights."""
    from megatron.core.full_cuda_graph import FullCudaGraphWrapper

    from te_backend.fp8 import weight_cast

    start_megatron(graphs=True)
    results, casts = [], []
    for name in ("cast", "cast_stack"):
        real = getattr(weight_cast, name)
        setattr(weight_cast, name, lambda *args, real=real: casts.append(1) or real(*args))
    fields = dict(LLAMA, **PRECISIONS["tensorwise"], **extra, use_cpu_initialization=False)
    for is_graphed in (False, True):
        enter_capture_stream()
        model = make_model(**fields, **graphs(impl) if is_graphed else {})
        frozen = [
            weight.requires_grad_(False)
            for name, weight in model.decoder.named_parameters()
            if "linear_" in name and weight.dim() == 2
        ]
        trainer = Trainer(model)
        if is_graphed and impl == "full_iteration":
            trainer.schedule = FullCudaGraphWrapper(trainer.schedule, cuda_graph_warmup_steps=1)
        casts.clear()
        before = trainer.train(4)
        counts = [len(casts)]
        for weight in frozen:
            weight.data.mul_(2)
        results.append((torch.cat([before, trainer.train(3)]), [*counts, len(casts)]))
    return results


@pytest.mark.parametrize("impl", ["local", "full_iteration"])
@pytest.mark.parametrize("extra", [{}, EXPERTS], ids=["dense", "experts"])
def test_a_frozen_weight_is_cast_only_when_it_has_changed(impl, extra):
    [(eager, graphed)] = run_ranks(1, frozen_eager_and_graphed, impl, extra)
    assert torch.equal(eager[0], graphed[0])
    # Eight weights or stacks: for forward, for backward, and once more after the write.
    assert eager[1] == graphed[1] == [16, 24]


def write_between_replays(distributed):
    from te_backend.fp8 import weight_cast

    start_megatron(graphs=True)
    enter_capture_stream()
    fields = dict(LLAMA, **PRECISIONS["tensorwise"], use_cpu_initialization=False)
    model = make_model(**fields, **graphs("local"))
    trainer = Trainer(model, microbatches=3, use_distributed_optimizer=distributed)
    with torch.cuda.graph(negation := torch.cuda.CUDAGraph()):
        model.decoder.layers[0].mlp.linear_fc2.weight.detach().neg_()
    trainer.train(2)
    with mock.patch.object(weight_cast, "cast", wraps=weight_cast.cast) as cast:
        trainer.step()
    assert cast.call_count == 8
    model.register_forward_hook(lambda *_: negation.replay())
    with pytest.raises(RuntimeError, match="increment_version"):
        trainer.step()


@pytest.mark.parametrize("distributed", [False, True])
def test_replays_share_one_cast_and_a_write_without_a_trace_stops_the_step(distributed):
    run_ranks(1, write_between_replays, distributed)


def test_tes_kind_of_graph_runs_on_megatrons_own():
    require(has_field("cuda_graph_modules"), "cuda_graph_modules")
    [results] = run_ranks(1, eager_and_graphed, "transformer_engine", DROPOUT)
    for name, (eager, graphed, replays) in results.items():
        assert replays >= 4 and torch.equal(eager, graphed), name


def refusals():
    start_megatron(graphs=True)
    for fields, message in (
        (dict(recompute_granularity="selective", recompute_modules=["moe"]), "moe in recompute_"),
        (dict(moe_grouped_gemm=False), "whose counts are read back"),
    ):
        with pytest.raises(ValueError, match=message):
            make_model(**LLAMA, **EXPERTS, **graphs("local") | fields)


def test_what_a_graph_would_ignore_or_cannot_hold_is_refused():
    run_ranks(1, refusals)  # a graph's manager would outlive the test in this process
