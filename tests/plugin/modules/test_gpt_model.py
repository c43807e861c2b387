"""Whole models on one rank."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.models import (
    DEVICE,
    FP8,
    FP32,
    GPT,
    LLAMA,
    MLA,
    PRECISIONS,
    STOCK,
    YARN,
    Trainer,
    assert_same_training,
    batch,
    local_spec,
    make_model,
    start_megatron,
    token_losses,
)
from support.numerics import error

from te_backend import BlockwiseScaling, DelayedScaling, Linear

pytestmark = pytest.mark.usefixtures("megatron")
every_precision = pytest.mark.parametrize("precision", PRECISIONS.values(), ids=PRECISIONS)


def squared_relu():
    from megatron.core.activations import squared_relu

    return dict(activation_func=squared_relu)


SHAPES = {
    "gpt": lambda: dict(tied=True),
    "tied-and-fused": lambda: dict(tied=True, deterministic_mode=False),
    "tied-stock-head": lambda: dict(
        tied=True, deterministic_mode=False, cross_entropy_loss_fusion=False
    ),
    "llama": lambda: LLAMA,
    "geglu": lambda: dict(LLAMA, activation_func=F.gelu, add_bias_linear=True),
    "squared-relu": lambda: dict(squared_relu(), num_query_groups=1),
    "relu": lambda: dict(activation_func=F.relu),
    "interleaved": lambda: dict(LLAMA, rotary_interleaved=True, no_rope_freq=2),
    "qk-norm": lambda: dict(LLAMA, qk_layernorm=True),
    "moe": lambda: dict(LLAMA, num_moe_experts=4, moe_layer_freq=2, moe_grouped_gemm=False),
    "window": lambda: dict(LLAMA, window_size=(5, 0), window_attn_skip_freq=2),
    "off-by-one": lambda: dict(softmax_type="off-by-one"),
    "partial-rope": lambda: dict(LLAMA, keywords=dict(rotary_percent=0.5)),
    "scaled-rope": lambda: dict(LLAMA, keywords=dict(rope_scaling=True, rotary_base=500_000)),
    "yarn": lambda: dict(LLAMA, **YARN),
    "gpu-init": lambda: dict(use_cpu_initialization=False),
}


def te_names(tensors):
    """The local spec's names as TE's, which fuses each norm of a dense layer into a linear."""
    renamed = {}
    for name, tensor in tensors.items():
        name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        if name.partition("pre_mlp")[0] + "mlp.linear_fc1.weight" in tensors:
            name = name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
        renamed[name] = tensor
    return renamed


@pytest.mark.parametrize("shape", SHAPES)
def test_one_seed_gives_the_local_specs_weights_losses_and_gradients(shape):
    fields = {**SHAPES[shape](), **FP32}
    ours, theirs = Trainer(make_model(**fields)), Trainer(make_model(local_spec, **fields | STOCK))
    weights = te_names(dict(theirs.model.named_parameters()))
    assert all(torch.equal(p, weights.pop(name)) for name, p in ours.model.named_parameters())
    assert not weights
    for _ in range(2):  # the second step has biases that are not zero
        assert error(ours.step(), theirs.step()) < 1e-5
    expected = te_names(theirs.main_grads())
    for name, grad in ours.main_grads().items():
        assert error(grad, expected[name]) < 1e-3, name


@pytest.mark.parametrize("shape", ["gpt", "llama", "moe"])
@pytest.mark.parametrize("recipe", FP8)
def test_fp8_follows_bf16(shape, recipe):
    fp8, bf16 = (Trainer(make_model(**SHAPES[shape](), **extra)) for extra in (FP8[recipe], {}))
    assert 0 < error(fp8.train(3), bf16.train(3)) < 0.01


def test_megatrons_fields_make_the_recipe():
    def recipes(**fields):
        layers = make_model(**fields).decoder.layers
        return [{m.core.recipe for m in one.modules() if isinstance(m, Linear)} for one in layers]

    delayed = dict(fp8_margin=2, fp8_amax_history_len=7, fp8_amax_compute_algo="max")
    expected = DelayedScaling(format="e4m3", fp8_wgrad=False, history_length=7, margin=2)
    assert recipes(fp8="e4m3", fp8_wgrad=False, **delayed) == [{expected}] * 2
    ends = dict(first_last_layers_bf16=True, num_layers_at_end_in_bf16=2, num_layers=4)
    assert recipes(**FP8["blockwise"], **ends) == [{None}, {BlockwiseScaling()}, {None}, {None}]


def test_zero_centered_norms_and_an_fp32_residual():
    expected = Trainer(make_model(**FP32)).train(2)
    centered = Trainer(make_model(layernorm_zero_centered_gamma=True, **FP32))
    assert not centered.model.decoder.final_layernorm.weight.any()
    assert error(centered.train(2), expected) < 1e-5
    assert error(Trainer(make_model(fp32_residual_connection=True)).train(2), expected) < 5e-3


@pytest.mark.parametrize("recipe", FP8)
def test_validation_between_steps_changes_no_bit(recipe):
    plain, validated = (Trainer(make_model(**FP8[recipe])) for _ in range(2))
    for _ in range(3):
        assert torch.equal(plain.step(), validated.step())
        layer = validated.model.decoder.layers[0].self_attention.linear_proj
        with layer.register_forward_pre_hook(lambda _, args: (100 * args[0],)), torch.no_grad():
            validated.ddp.eval()
            assert validated.forward_backward([7], forward_only=True).isfinite().all()
            validated.ddp.train()


@pytest.mark.parametrize("recipe", FP8)
def test_megatron_sees_an_inf_and_the_next_step_is_clean(recipe):
    hit, clean = (Trainer(make_model(**FP8[recipe]), check_for_nan_in_grad=False) for _ in range(2))
    hit.step(), clean.step()

    def poison(_, args):
        return (
            args[0].flatten().index_fill(0, torch.tensor(9).to(DEVICE), math.inf).view_as(args[0]),
        )

    with hit.model.decoder.layers[0].self_attention.linear_proj.register_forward_pre_hook(poison):
        assert not hit.gradients().isfinite().all()
    hit.optimizer.prepare_grads()
    assert not math.isfinite(hit.optimizer.get_grad_norm())
    clean.gradients()
    assert error(hit.step(), clean.step()) < 1e-3


@pytest.mark.parametrize(
    "options",
    [
        dict(fp8_output_head=True),
        dict(loss_chunk_tokens=24),
        dict(fp8_fc1_output=True),
        dict(fp8_output_head=True, loss_chunk_tokens=24, fp8_fc1_output=True, fast_backward=True),
    ],
    ids=["head", "chunks", "fc1", "all"],
)
@pytest.mark.parametrize("recipe", FP8)
def test_opt_ins_change_gradients_a_little(recipe, options):
    plain = Trainer(make_model(**LLAMA, **FP8[recipe], tied=True))
    start_megatron(**options)
    opted = Trainer(make_model(**LLAMA, **FP8[recipe], tied=True))
    assert error(opted.gradients(), plain.gradients()) < 5e-3
    grads = (torch.cat([g.flatten() for g in t.main_grads().values()]) for t in (opted, plain))
    assert 0 < error(*grads) < (0.12 if "fp8_output_head" in options else 0.05)


@pytest.mark.parametrize(
    "fields",
    [
        dict(use_transformer_engine_op_fuser=True, fused_residual_rmsnorm=True),
        dict(persist_layer_norm=True, masked_softmax_fusion=True),
        dict(apply_query_key_layer_scaling=True),
        dict(disable_parameter_transpose_cache=True, tp_only_amax_red=True),
    ],
    ids=["fuser", "fusions", "softmax", "cache"],
)
def test_settings_that_change_no_bit(fields):
    plain = dict(LLAMA, **FP8["delayed"])
    assert_same_training(Trainer(make_model(**plain)), Trainer(make_model(**plain, **fields)))


@pytest.mark.parametrize("fields", [GPT, MLA], ids=["gpt", "mla"])
def test_a_model_that_is_compiled_whole_trains_like_the_eager_one(fields):
    def compiled_losses(run, tokens):
        return token_losses(torch.compile(run, backend="eager"), tokens)

    torch.compiler.reset()
    fields = dict(fields, **FP32, num_layers=1)
    compiled, eager = (
        Trainer(make_model(**fields), forward=forward, use_distributed_optimizer=True)
        for forward in (compiled_losses, token_losses)
    )
    assert error(compiled.gradients(), eager.gradients()) < 1e-5
    assert max(map(error, compiled.main_grads().values(), eager.main_grads().values())) < 1e-4


def test_megatrons_fp8_input_store_is_the_fc1_option():
    by_field = Trainer(make_model(**LLAMA, activation_func_fp8_input_store=True))
    start_megatron(fp8_fc1_output=True)
    assert_same_training(by_field, Trainer(make_model(**LLAMA)))


def test_a_regularizer_on_a_norm_adds_to_its_gradient():
    trainer = Trainer(make_model())
    weight = trainer.model.decoder.final_layernorm.weight
    grads = []
    for strength in (0, 1):
        trainer.ddp.zero_grad_buffer()
        (token_losses(trainer.ddp, batch(0)).mean() + strength * weight.sum()).backward()
        grads.append(weight.main_grad.clone())
    assert grads[0].any() and error(grads[1], grads[0] + 1) < 1e-6


@pytest.mark.parametrize("fused_loss", [False, True])
def test_without_ddp_every_grad_is_filled(fused_loss):
    model = make_model(**FP8["delayed"], cross_entropy_loss_fusion=fused_loss, tied=True)
    token_losses(model, batch(0)).mean().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_a_checkpoint_round_trip(tmp_path):
    from megatron.core import dist_checkpointing

    saved, loaded = (Trainer(make_model(**LLAMA, **FP8["tensorwise"])) for _ in range(2))
    saved.train(2), loaded.train(1)
    dist_checkpointing.save(saved.model.sharded_state_dict(), str(tmp_path))
    loaded.model.load_state_dict(
        dist_checkpointing.load(loaded.model.sharded_state_dict(), str(tmp_path))
    )
    assert torch.equal(*(token_losses(t.model.eval(), batch(9)) for t in (saved, loaded)))


def test_the_stock_te_spec_means_this_backend():
    def stock(config):
        from megatron.core.models.gpt import gpt_layer_specs

        return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()

    fields = dict(GPT, **FP8["delayed"])
    assert_same_training(Trainer(make_model(stock, **fields)), Trainer(make_model(**fields)))
