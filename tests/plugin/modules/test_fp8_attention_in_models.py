"""Megatron's `fp8_dot_product_attention`."""

import pytest
import torch
from support.checkpoints import check_resume
from support.jobs import losses, pretrain
from support.models import (
    FP8,
    LLAMA,
    MLA,
    Trainer,
    assert_same_training,
    batch,
    enter_capture_stream,
    load,
    make_model,
    save,
    start_megatron,
    token_losses,
)
from support.numerics import error
from support.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("megatron")

WITHOUT = dict(LLAMA, **FP8["delayed"])
WITH = dict(WITHOUT, fp8_dot_product_attention=True)
ON = "attention computes in FP8, except with a KV cache, or where a later line says otherwise"


@pytest.fixture(autouse=True)
def hopper_or_no_gpu():
    if torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a GPU of the Hopper generation, or none")


def layers_in_fp8(model):
    token_losses(model, batch(0))
    return [layer.self_attention.core_attention.kernel == "fp8" for layer in model.decoder.layers]


@pytest.mark.parametrize(
    "fields",
    [WITHOUT, dict(FP8["tensorwise"], softmax_type="learnable"), dict(MLA, **FP8["blockwise"])],
    ids=["llama", "gpt with sinks", "mla"],
)
def test_it_adds_no_more_error_than_the_linear_layers_have(fields, logged):
    """That holds for every gradient together, against the model in BF16."""
    grads = []
    for changes in (dict(fp8=None), {}, dict(fp8_dot_product_attention=True)):
        trainer = Trainer(make_model(**fields | changes), microbatches=1)
        trainer.gradients()
        grads.append(torch.cat([x.flatten() for x in trainer.main_grads().values()]))
    assert all(layers_in_fp8(trainer.model)) and ON in logged
    without, with_it = (error(found, grads[0]) for found in grads[1:])
    assert without != with_it < 2**0.5 * without


@pytest.mark.every_release
def test_it_follows_the_linear_layers():
    from megatron_plugin.config.recipe import without_fp8_passes

    model = make_model(**WITH | FP8["tensorwise"], num_layers=3, first_last_layers_bf16=True)
    assert layers_in_fp8(model) == [False, True, False]
    with without_fp8_passes():
        assert not any(layers_in_fp8(model))
    model.config.num_layers_at_end_in_bf16 = 0
    assert layers_in_fp8(model) == [False, True, True]
    model.config.fp8_dot_product_attention = False
    assert not any(layers_in_fp8(model))
    model.config.fp8_dot_product_attention = True
    assert layers_in_fp8(model) == [False, True, True]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        (dict(fp8=None), "without FP8"),
        (dict(attention_dropout=0.1), "takes no dropout"),
        (dict(MLA, qk_head_dim=128), "takes head dimensions up to 128"),
    ],
)
def test_the_start_says_when_it_has_no_effect(fields, text, logged):
    assert not any(layers_in_fp8(make_model(**WITH | fields)))
    assert any("fp8_dot_product_attention has no effect" in x and text in x for x in logged)
    assert ON not in logged


def test_the_layers_own_switch_cannot_be_set():
    with pytest.raises(ValueError, match="setting fp8=False"):
        make_model(**WITH).decoder.layers[0].self_attention.core_attention.fp8 = False


@pytest.mark.parametrize(
    "fields",
    [
        dict(recompute_granularity="selective"),
        dict(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1),
    ],
    ids=["selective", "full"],
)
def test_recompute_changes_no_bit(fields):
    assert_same_training(Trainer(make_model(**WITH)), Trainer(make_model(**WITH, **fields)), 2)


def test_a_pass_with_fp8_turned_off_is_recomputed_without_it():
    from megatron_plugin.config.recipe import without_fp8_passes

    grads = []
    for fields in ({}, dict(recompute_granularity="selective")):
        model = make_model(**WITH, **fields)
        with without_fp8_passes():
            loss = token_losses(model, batch(0)).sum()
        loss.backward()
        grads.append(model.embedding.word_embeddings.weight.grad)
    assert torch.equal(*grads)


def test_scores_equal_the_training_pass():
    trainer = Trainer(make_model(**WITH), microbatches=1)
    trainer.step()
    with torch.no_grad():
        scores = token_losses(trainer.model.eval(), batch(100)).cpu()
    trainer.model.train()
    assert torch.equal(trainer.step(), scores)


def test_resume_is_exact(tmp_path):
    assert all(layers_in_fp8(check_resume(tmp_path, WITH, steps=1)))


def test_a_checkpoint_from_without_it_opens(tmp_path):
    saved = save(make_model(**WITHOUT), tmp_path)
    model = load(make_model(**WITH), tmp_path)
    assert model.sharded_state_dict().keys() == saved.sharded_state_dict().keys()
    assert all(layers_in_fp8(model))


def test_pretrain_has_a_flag_for_it():
    flags = "--mock-data --bf16 --fp8-format hybrid --attention-dropout 0"
    log = pretrain(f"{flags} --fp8-dot-product-attention")
    assert "attention runs on the fp8 kernel" in log and losses(log)


def eager_and_graphed():
    start_megatron(graphs=True)
    fields = dict(WITH, use_cpu_initialization=False)
    eager = Trainer(make_model(**fields)).train(5)
    enter_capture_stream()
    replays, replay = [], torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: replays.append(1) or replay(graph)
    assert torch.equal(Trainer(make_model(**fields, cuda_graph_impl="local")).train(5), eager)
    assert replays


@pytest.mark.gpu
def test_graphs_equal_eager():
    run_ranks(1, eager_and_graphed)


@pytest.mark.gpu
def test_it_cannot_be_switched_under_graphs():
    model = make_model(**WITH)
    vars(model.config).update(cuda_graph_impl="local", fp8_dot_product_attention=False)
    with pytest.raises(ValueError, match="CUDA graphs, which would replay"):
        model.decoder.layers[0].self_attention.linear_proj(torch.zeros(4, 1, 64).cuda().bfloat16())
