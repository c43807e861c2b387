"""Mamba, gated delta net and DSA layers: Megatron's mixers between our projections and norms."""

import importlib.util

import pytest
import torch
from support import checkpoints, mixers
from support.attention import share
from support.models import (
    FP8,
    FP32,
    LLAMA,
    MLA,
    PRECISIONS,
    Trainer,
    load,
    make_model,
    save,
    start_megatron,
    train,
)
from support.numerics import error
from support.plain import assert_trains_as_plain_torch, in_plain_torch
from support.ranks import run_ranks
from support.releases import has_field
from support.sequences import SLOTS, packed_losses

MAMBA = dict(mamba_state_dim=8, mamba_head_dim=8, mamba_num_groups=2)
DELTA = dict(
    linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=4, linear_num_value_heads=8
)
INDEXER = dict(
    dsa_indexer_n_heads=4, dsa_indexer_head_dim=32, dsa_indexer_topk=8, dsa_indexer_loss_coeff=0.1
)
MODELS = {
    "mamba": dict(LLAMA, **MAMBA, pattern="M*"),
    "delta": dict(LLAMA, **DELTA, pattern="G-"),
    "qwen3-next": dict(
        LLAMA, **DELTA, experimental_attention_variant="gated_delta_net", linear_attention_freq=2
    ),
    "dsa": dict(
        MLA,
        **INDEXER,
        experimental_attention_variant="dsa",
        dsa_indexer_rotate_activation=False,  # It takes a CUDA package.
        apply_rope_fusion=False,
        num_layers=1,
    ),
}
MODELS["sparse"] = MODELS["dsa"] | dict(pattern="D")


def fields_of(name):
    mixers.stand_in()
    return MODELS[name] | (
        dict(gdn_kernel_backend="torch") if has_field("gdn_kernel_backend") else {}
    )


@pytest.fixture
def in_order():
    """The packages' kernels follow torch's switch. Under Megatron's `deterministic_mode`, the delta
    rule would leave its package."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", MODELS)
def test_it_trains_as_on_plain_torch(megatron, in_order, name):
    assert_trains_as_plain_torch(**fields_of(name))


@pytest.mark.parametrize(
    ("name", "held"), [("mamba", False), ("mamba", True), ("qwen3-next", True), ("dsa", False)]
)
def test_its_projections_are_in_fp8_and_it_resumes_exactly(
    megatron, in_order, tmp_path, name, held
):
    fields = dict(fields_of(name), **FP8["delayed"], fp8_param=held)
    ddp = dict(use_distributed_optimizer=True, fp8_param_gather=held)
    histories = checkpoints.histories(checkpoints.check_resume(tmp_path, fields, **ddp))
    own = [x for key, x in histories.items() if any(w in key for w in ("in_proj", "out_", "index"))]
    assert len(own) >= 2 and all(history.max() > 0 for history in own)


@pytest.mark.parametrize(
    "setting",
    [dict(window_size=(3, 0)), dict(attn_logit_softcapping=5.0), dict(softmax_type="off-by-one")],
    ids=lambda setting: next(iter(setting)),
)
def test_what_dsa_would_ignore_is_refused(megatron, setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} with DSA"):
        make_model(**fields_of("dsa"), **setting)


def test_dsa_says_that_it_has_no_dropout(megatron, capsys):
    make_model(**fields_of("dsa") | dict(attention_dropout=0.1))
    assert "attention_dropout has no effect on Megatron's DSA" in capsys.readouterr().out


# Sizes that the packages' kernels take.
ON_PACKAGES = {
    "mamba_ssm": dict(mamba_state_dim=64, mamba_head_dim=32, mamba_num_groups=2, pattern="M-"),
    "fla": dict(DELTA, linear_key_head_dim=64, linear_value_head_dim=64, pattern="G-"),
}


def of_eight_batches(model):
    """The losses and each gradient, with a row for each batch. The decay's gradient is all but one
    head's single sum, which in some batches cancels to the size of FP8's noise."""
    trainer = Trainer(model)
    batches = [(trainer.gradients(), *trainer.main_grads().values()) for _ in range(8)]
    return [torch.stack(rows) for rows in zip(*batches, strict=True)]


@pytest.mark.gpu
@pytest.mark.parametrize("package", ON_PACKAGES)
def test_it_trains_in_fp8_and_resumes_on_its_own_package(megatron, in_order, tmp_path, package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs a GPU and the package {package}")
    fields = dict(LLAMA, **ON_PACKAGES[package], hidden_size=256, deterministic_mode=False)
    exact = of_eight_batches(in_plain_torch(make_model(**fields)))
    rounded = of_eight_batches(in_plain_torch(make_model(**fields), rounds_through_fp8=True))
    for name, precision in PRECISIONS.items():
        found = of_eight_batches(make_model(**fields, **precision))
        errors = [error(*pair) for pair in zip(found, exact, strict=True)]
        assert errors[0] < 0.01 and max(errors) < (0.2 if precision else 0.03), (name, errors)
        assert not precision or max(errors) > 0.02  # FP8 has left its rounding.
        if name == "tensorwise":
            gaps = [error(*pair) for pair in zip(found, rounded, strict=True)]
            assert max(gaps) < 0.15, gaps
    histories = checkpoints.histories(checkpoints.check_resume(tmp_path, fields | FP8["delayed"]))
    assert sum("_proj" in key and bool(x.max() > 0) for key, x in histories.items()) == 2


def test_layers_that_a_model_keeps_out_of_fp8_stay_out(megatron):
    fields = dict(
        fields_of("dsa"), **FP8["tensorwise"], dsa_indexer_weights_proj_use_quantization=False
    )
    indexer = make_model(**fields).decoder.layers[0].self_attention.core_attention.indexer
    assert indexer.linear_wk.fp8 and not indexer.linear_weights_proj.fp8


def train_all(folder, tp):
    start_megatron(tp=tp)
    found = {}
    for name in ("mamba", "delta", "dsa"):
        model = make_model(**fields_of(name), **FP32, init_method_std=0.1, sequence_parallel=tp > 1)
        found[name] = train((load if tp > 1 else save)(model, folder / name), steps=2)
    start_megatron(cp=tp)
    model = load(make_model(**fields_of("mamba"), **FP32), folder / "mamba")
    losses, norms = train(model, steps=2, forward=packed_losses)
    own = losses if tp > 1 else share(losses.t(), SLOTS, 2, rank=0).t()
    return found | {"packed mamba, across ranks": (own, norms)}


def test_tensor_sequence_and_context_parallelism_match_one_rank(tmp_path):
    [expected] = run_ranks(1, train_all, tmp_path, 1)  # Forked ranks never use the packages.
    for name, found in run_ranks(2, train_all, tmp_path, 2)[0].items():
        assert error(found[0], expected[name][0]) < 1e-4, name
        assert error(found[1], expected[name][1]) < 1e-4, name
