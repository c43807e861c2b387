"""Graphs of an MoE layer's parts, against the layer in one eager piece. Without a GPU, Megatron's
managers and runners capture into a recorder."""

import gc

import pytest
import torch
from support import recorded_graphs
from support.checkpoints import resume, save, sharded
from support.generation import generate
from support.models import (
    DEVICE,
    FP8,
    FP32,
    LLAMA,
    Trainer,
    enter_capture_stream,
    make_model,
    seeded_config,
    start_megatron,
)
from support.ranks import run_ranks

EXPERTS = dict(
    LLAMA,
    num_moe_experts=4,
    moe_ffn_hidden_size=32,
    moe_shared_expert_intermediate_size=32,
    moe_permute_fusion=True,
    moe_aux_loss_coeff=0.01,
)
ROUTER = ["moe_router", "moe_preprocess"]
PADDED = dict(moe_expert_capacity_factor=1.0, moe_pad_expert_input_to_capacity=True)
ON_GPU = torch.cuda.is_available()


def start(**sizes):
    start_megatron(**sizes, graphs=ON_GPU)
    if not ON_GPU:
        recorded_graphs.install()


def graphs_of(parts):
    return dict(
        cuda_graph_impl="transformer_engine", cuda_graph_modules=parts, cuda_graph_warmup_steps=1
    )


def forget_graphs():
    from megatron.core.transformer import cuda_graphs

    gc.collect()
    cuda_graphs.delete_cuda_graphs()


def outcome(trainer, steps=3):
    """Each step has other tokens, and so another routing. The first step is eager."""
    losses = [trainer.step() for _ in range(trainer.steps, steps)]
    return [*([] if losses[-1] is None else losses[-1:]), *trainer.main_grads().values()]


def captured(model):
    """The names of the managers whose graphs exist."""
    return {
        name.removeprefix("decoder.layers.").replace("cudagraph_manager", "")
        for name, module in model.named_modules()
        if any(runner.cudagraph_created for runner in getattr(module, "cudagraph_runners", ()))
    }


def graphed_like_eager(parts, folder=None, ddp=None, **fields):
    def trainer(**graphs):
        if graphs:
            enter_capture_stream()
        return Trainer(make_model(**EXPERTS | fields, **graphs), microbatches=4, **ddp or {})

    expected, graphed = outcome(trainer()), trainer(**graphs_of(parts))
    if folder:
        graphed.train(1)
        save(sharded(graphed), folder)
        forget_graphs()
        graphed = resume(trainer(**graphs_of(parts)), folder)
    found = outcome(graphed)
    assert all(torch.equal(*pair) for pair in zip(found, expected, strict=True)), (parts, fields)
    names = captured(graphed.model)
    forget_graphs()
    return names


def on_two_ranks(folder):
    start(ep=2)
    ddp = dict(use_distributed_optimizer=True, overlap_grad_reduce=True, bucket_size=5000)
    names = graphed_like_eager(
        ["attn", "mlp", *ROUTER], folder, ddp, **FP8["delayed"], moe_layer_freq=[0, 1]
    )
    assert names == {"0.", "1._attention", "1._router"}
    names = graphed_like_eager(["moe"], **PADDED, num_layers=1)
    assert names == {"0."}
    gathering = dict(moe_token_dispatcher_type="allgather", num_layers=1)
    latent = dict(FP8["delayed"], moe_latent_size=32)
    assert graphed_like_eager(ROUTER, **gathering, **latent) == {"0._router", "0._postprocess"}
    generation()
    # In a pipeline, each microbatch has graphs of its own, which share the layer's dispatcher.
    start(pp=2)
    names = graphed_like_eager(["attn", *ROUTER], **FP8["blockwise"])
    assert names == {"0._attention", "0._router"}
    recomputed = dict(recompute_granularity="selective", recompute_modules=["layernorm"])
    assert graphed_like_eager(ROUTER, moe_grouped_gemm=False, **recomputed) == {"0._router"}
    refusals()
    a_method_of_a_plain_object()


def a_method_of_a_plain_object():
    """Megatron graphs its sampler so."""
    from megatron.core.transformer.cuda_graphs import CudaGraphManager

    class Sampler:
        def sample(self, logits):
            return logits.argmax(1)

    sampler, config = Sampler(), seeded_config(**EXPERTS, cuda_graph_impl="local")
    manager = CudaGraphManager(config, sampler, "sample", need_backward=False, inline_capture=True)
    with torch.no_grad():
        for logits in torch.randn(3, 8, 16, device=DEVICE):
            assert torch.equal(sampler.sample(logits, cache_key="all"), logits.argmax(1))
    assert len(manager.cudagraph_runners) == 1


def generation():
    """Megatron's engine pads the experts' rows in the steps that it graphs."""
    from megatron.core.inference import utils

    fields = dict(EXPERTS, num_layers=1, init_method_std=0.2, keywords=dict(parallel_output=False))
    fields["inference_moe_token_dispatcher_type"] = "nccl"  # The default needs NVLink.
    graphs = dict(graphs_of([]), moe_pad_experts_for_cuda_graph_inference=True)
    expected = generate(make_model(**fields, **FP32), "dynamic")
    utils.moe_layer_cache = None  # Megatron keeps the layers of the first model that it saw.
    model = make_model(**fields, **FP32, **graphs)
    found = generate(
        model, "dynamic", num_cuda_graphs=1, use_cuda_graphs_for_non_decode_steps=False
    )
    for (tokens, scores), eager in zip(found, expected, strict=True):
        assert tokens == eager[0]
        torch.testing.assert_close(scores, eager[1], rtol=0, atol=1e-4)
    assert captured(model) == {"0."}
    forget_graphs()
    with pytest.raises(ValueError, match="counts are read back"):
        Trainer(make_model(**fields, **graphs)).step()


def refusals():
    start(ep=2)
    for parts, fields, message in (
        (ROUTER, dict(moe_shared_expert_overlap=True), "moe_shared_expert_overlap with a graph"),
        (["moe"], dict(PADDED, moe_token_dispatcher_type="allgather"), "counts are read back"),
        ([], {}, "counts are read back"),
    ):
        with pytest.raises(ValueError, match=message):
            make_model(**EXPERTS | fields, **graphs_of(parts))


def test_they_change_no_bit_and_resume_exactly(tmp_path):
    run_ranks(2, on_two_ranks, tmp_path)


def with_offloaded_experts():
    start()
    offload = dict(
        fine_grained_activation_offloading=True,
        offload_modules=["expert_fc1", "moe_act"],
        min_offloaded_tensor_size=128,
    )
    fields = dict(EXPERTS, **FP8["delayed"], num_layers=3)
    expected = outcome(Trainer(make_model(**fields)), steps=4)
    enter_capture_stream()
    trainer = Trainer(make_model(**fields, **offload, **graphs_of(["attn", *ROUTER])))
    outcome(trainer)
    trainer.model.decoder.activation_offload.summary()
    found = outcome(trainer, steps=4)
    assert all(torch.equal(*pair) for pair in zip(found, expected, strict=True))
    assert len(captured(trainer.model)) == 6
    assert trainer.model.decoder.activation_offload.summary().bytes_moved
    with pytest.raises(AssertionError, match="Unsupported offload_modules"):
        make_model(**fields, **offload | dict(offload_modules=["core_attn"]), **graphs_of(["attn"]))


def test_experts_are_offloaded_between_the_graphs():
    run_ranks(1, with_offloaded_experts)


def with_refilled_lengths():
    from megatron.core.packed_seq_params import PackedSeqParams

    start()
    bounds = torch.zeros(4, dtype=torch.int32, device=DEVICE)
    packing = PackedSeqParams("thd", bounds, bounds, None, None, 64, 64)

    def forward(model, tokens):
        cut = int(tokens[0, 0]) % 30 + 1
        bounds.copy_(torch.tensor([0, cut, 40, 64]))
        inputs, labels = (x.reshape(1, -1) for x in (tokens[:, :-1], tokens[:, 1:]))
        return model(inputs, None, None, labels=labels, packed_seq_params=packing)

    expected = outcome(Trainer(make_model(**LLAMA), forward=forward))
    enter_capture_stream()
    trainer = Trainer(make_model(**LLAMA, **graphs_of([])), forward=forward)
    assert all(torch.equal(*pair) for pair in zip(outcome(trainer), expected, strict=True))
    assert len(captured(trainer.model)) == 2 and bounds.cg_buffer_metadata.is_cudagraph_input


@pytest.mark.gpu
def test_a_layers_graph_takes_the_callers_packed_lengths_anew_in_each_replay():
    run_ranks(1, with_refilled_lengths)


def with_dropout():
    start()
    for precision in ({}, *FP8.values()):
        fields = dict(precision, hidden_dropout=0.1, attention_dropout=0.1, moe_router_fusion=True)
        assert len(graphed_like_eager(["attn", *ROUTER], **fields)) == 4
    gathering = dict(fields, moe_token_dispatcher_type="allgather", moe_latent_size=32)
    assert len(graphed_like_eager(["attn", *ROUTER], **gathering)) == 6


@pytest.mark.gpu
def test_they_draw_eagers_dropout_masks():
    run_ranks(1, with_dropout)


def with_tes_helper():
    from megatron.core.transformer.cuda_graphs import TECudaGraphHelper

    start()
    expected = outcome(Trainer(make_model(**LLAMA)))
    enter_capture_stream()
    trainer = Trainer(model := make_model(**LLAMA, **graphs_of([])))
    helper = TECudaGraphHelper([trainer.ddp], model.config, 32, 2, [trainer.optimizer])
    trainer.step()
    assert not helper.graphs_created()
    helper.create_cudagraphs()
    helper.cuda_graph_set_manual_hooks()
    assert all(torch.equal(*pair) for pair in zip(outcome(trainer), expected, strict=True))
    assert helper.graphs_created() and len(captured(model)) == 2
    helper.delete_cuda_graphs()
    assert not helper.graphs_created() and not captured(model)


def test_a_loop_that_was_written_for_tes_graphs_runs_on_them():
    run_ranks(1, with_tes_helper)
