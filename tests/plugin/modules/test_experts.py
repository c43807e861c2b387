"""Mixtures of experts through Megatron: against its own experts, and across ranks."""

from unittest import mock

import pytest
import torch
from support.jobs import losses, pretrain
from support.models import (
    FP8,
    FP32,
    GPT,
    LLAMA,
    PRECISIONS,
    Trainer,
    assert_same_training,
    batch,
    load,
    local_spec,
    make_model,
    save,
    start_megatron,
    starve_the_last_experts,
    token_losses,
    train,
)
from support.numerics import error
from support.ranks import run_ranks

ROUTED = dict(num_moe_experts=4, moe_ffn_hidden_size=48, moe_token_dispatcher_type="alltoall")
MOE = dict(LLAMA, **ROUTED)
FUSIONS = dict(moe_permute_fusion=True, moe_router_fusion=True)
SHARED = dict(moe_shared_expert_intermediate_size=32)
FUSED_ACTIVATION = dict(bias_activation_fusion=True)


def quick_gelu():
    from megatron.core.fusions.fused_bias_geglu import quick_gelu

    return dict(activation_func=quick_gelu, activation_func_clamp_value=0.2, glu_linear_offset=1.0)


VARIANTS = {
    "llama": lambda: dict(MOE, moe_aux_loss_coeff=0.01, moe_layer_freq=[0, 1]),
    "bias": lambda: dict(GPT, **ROUTED),
    "shared": lambda: dict(MOE, **SHARED, moe_token_dispatcher_type="allgather"),
    "shared-overlap": lambda: dict(MOE, **SHARED, moe_shared_expert_overlap=True),
    "sigmoid": lambda: dict(MOE, moe_router_score_function="sigmoid", moe_router_dtype="fp64"),
    "dropped": lambda: dict(MOE, moe_expert_capacity_factor=0.6),
    "padded": lambda: dict(
        MOE, moe_expert_capacity_factor=1.0, moe_pad_expert_input_to_capacity=True
    ),
    "weighted-input": lambda: dict(
        MOE, moe_router_topk=1, moe_router_pre_softmax=True, moe_apply_probs_on_input=True
    ),
    "gpt-oss": lambda: dict(MOE, **quick_gelu(), add_bias_linear=True),
    "quick-geglu-fused": lambda: dict(MOE, **quick_gelu(), **FUSED_ACTIVATION),
    "clamped-swiglu": lambda: dict(MOE, **SHARED, activation_func_clamp_value=0.2),
    "clamped-swiglu-fused": lambda: dict(MOE, **FUSED_ACTIVATION, activation_func_clamp_value=0.2),
    "other-activation": lambda: dict(MOE, activation_func=torch.relu, add_bias_linear=True),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_against_megatrons_own_experts(megatron, tmp_path, variant):
    fields = dict(VARIANTS[variant](), **FP32, init_method_std=0.1)
    stock = dict(fields, transformer_impl="local", moe_grouped_gemm=False, apply_rope_fusion=False)
    theirs = make_model(local_spec, **stock, cross_entropy_loss_fusion=False)
    for name, parameter in theirs.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    for name, module in theirs.named_modules():
        if name.endswith("linear_fc2"):  # Megatron adds the bias to a view, which autograd forbids
            module.register_forward_hook(lambda _, args, result: (result[0].clone(), result[1]))
    ours = make_model(**fields, **FUSIONS)
    save(theirs, tmp_path)
    for found, wanted in zip(train(load(ours, tmp_path)), train(theirs), strict=True):
        assert error(found, wanted) < 1e-4


@pytest.mark.parametrize("precision", PRECISIONS)
def test_fusions_and_hooks_change_no_bit(megatron, precision):
    from te_backend.layers.moe import grouped_linear

    has_bias = precision == "tensorwise"
    fields = dict(MOE, **PRECISIONS[precision], add_bias_linear=has_bias, moe_aux_loss_coeff=0.01)
    fields |= quick_gelu() if has_bias else {}
    with mock.patch.object(grouped_linear, "fused_mlp", wraps=grouped_linear.fused_mlp) as fused:
        assert_same_training(
            Trainer(make_model(**fields, **FUSIONS)),
            Trainer(make_model(**fields, moe_router_fusion=True)),
        )
    permutes = [call.args[6] is not None for call in fused.call_args_list]
    assert permutes == [True] * 12 + [False] * 12
    hooked, seen = make_model(**fields, **FUSIONS), []
    for module in (
        hooked.decoder.layers[0].mlp.experts,
        hooked.decoder.layers[1].mlp.experts.linear_fc1,
    ):
        module.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    assert_same_training(Trainer(hooked), Trainer(make_model(**fields, **FUSIONS)))
    assert seen == [128] * 12


@pytest.mark.parametrize("recipe", FP8)
def test_fp8_follows_the_experts_one_by_one(megatron, tmp_path, recipe):
    looped = save(make_model(**MOE, **FP8[recipe], moe_grouped_gemm=False), tmp_path)
    grouped = load(make_model(**MOE, **FP8[recipe], **FUSIONS), tmp_path)
    for found, wanted, bound in zip(train(grouped), train(looped), (5e-3, 2e-2), strict=True):
        assert error(found, wanted) < bound


def test_histories_pass_between_grouped_and_single_experts(megatron, tmp_path):
    fields = dict(MOE, **FP8["delayed"], fp8_amax_history_len=4)
    grouped = make_model(**fields)
    train(grouped)
    save(grouped, tmp_path / "grouped")
    looped = load(make_model(**fields, moe_grouped_gemm=False), tmp_path / "grouped")
    save(looped, tmp_path / "looped")
    again = load(make_model(**fields), tmp_path / "looped").state_dict()
    key = "decoder.layers.1.mlp.experts.{}.amax_history_v1"
    for expert in range(4):
        wanted = grouped.state_dict()[key.format(f"linear_fc2.group{expert}")]
        assert wanted[:, :3].all()
        assert torch.equal(
            looped.state_dict()[key.format(f"local_experts.{expert}.linear_fc2")], wanted
        )
        assert torch.equal(again[key.format(f"linear_fc2.group{expert}")], wanted)


def test_padding_that_generation_turns_on_changes_nothing(megatron):
    from megatron.core.inference.utils import set_decode_expert_padding

    model = make_model(**MOE, **FUSIONS, **FP32).eval()
    with torch.inference_mode():
        plain = token_losses(model, batch(0))
        set_decode_expert_padding(model, True, capacity_factor=2.0)
        assert error(token_losses(model, batch(0)), plain) < 1e-6


@pytest.mark.parametrize("experts", [5, 64])
@pytest.mark.parametrize("bias", [False, True])
def test_fp32_logits_of_bf16_tokens(megatron, experts, bias):
    fields = dict(MOE, num_moe_experts=experts, add_bias_linear=bias, moe_router_dtype="fp32")
    router = make_model(**fields, num_layers=1).decoder.layers[0].mlp.router
    x = torch.randn(33, 2, 64).to(router.weight).requires_grad_()
    inputs = [x, *router.parameters()]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    found, wanted = router.gating(x), torch.nn.functional.linear(*exact)
    assert len(inputs) == 2 + bias and found.dtype == torch.float32 and error(found, wanted) < 1e-6
    grad = torch.randn_like(found)
    grads = torch.autograd.grad(found, inputs, grad), torch.autograd.grad(wanted, exact, grad)
    assert max(map(error, *grads)) < 4e-3


def test_the_routers_gemm_compiles_whole(megatron):
    router = make_model(**MOE, moe_router_dtype="fp32").decoder.layers[0].mlp.router
    x = torch.randn(33, 2, 64).to(router.weight)
    from megatron.core.transformer.moe.moe_utils import router_gating_linear

    compiled = torch.compile(router_gating_linear, backend="aot_eager", fullgraph=True)
    assert error(compiled(x, router.weight, None, torch.float32), router.gating(x)) < 1e-6


def test_a_plain_residual_add_is_megatrons_fused_one(megatron):
    trainers = (Trainer(make_model(**MOE, bias_dropout_fusion=on)) for on in (True, False))
    assert_same_training(*trainers)


def test_parameters_have_tes_names_and_order(megatron):
    experts = make_model(**GPT, **ROUTED).decoder.layers[0].mlp.experts
    assert [name for name, _ in experts.named_parameters()] == [
        f"linear_fc{layer}.{kind}{expert}"
        for layer in (1, 2)
        for expert in range(4)
        for kind in ("weight", "bias")
    ]


PARALLEL = {
    "fp32": FP32,
    "bf16": {},
    **FP8,
}
DISPATCHERS = {
    "alltoall, fused": FUSIONS,
    "alltoall": {},
    "allgather, fused": dict(FUSIONS, moe_token_dispatcher_type="allgather"),
}
OVERLAP = dict(use_distributed_optimizer=True, overlap_grad_reduce=True, overlap_param_gather=True)


def train_in_parallel(folder, sizes):
    start_megatron(**sizes)
    found, fields = {}, dict(MOE, **SHARED, sequence_parallel="tp" in sizes)
    for precision, numerics in PARALLEL.items():
        for dispatcher, settings in DISPATCHERS.items():
            if precision == "fp32" or dispatcher == "alltoall, fused":
                model = load(make_model(**{**fields, **numerics, **settings}), folder / "start")
                steps = 3 if precision == "bf16" else 2  # One goes on to gather weights again.
                found[precision, dispatcher] = train(model, steps, **(OVERLAP if sizes else {}))
    for precision in ("fp32", "delayed", "blockwise"):
        model = load(make_model(**fields, **PARALLEL[precision], **FUSIONS), folder / "start")
        found[precision, "starved"] = train(starve_the_last_experts(model), steps=2)
    if sizes:
        save(load(make_model(**fields), folder / "start"), folder / str(sizes))
    return found


@pytest.fixture(scope="module")
def alone(one_rank, tmp_path_factory):
    start_megatron()
    folder = tmp_path_factory.mktemp("experts")
    save(make_model(**MOE, **SHARED), folder / "start")
    return folder, train_in_parallel(folder, {})


@pytest.mark.parametrize(
    "sizes", [dict(ep=2), dict(tp=2, etp=2), dict(tp=2, etp=1)], ids=["ep", "etp", "tp"]
)
def test_two_ranks_match_one(alone, sizes):
    folder, expected = alone
    for name, (found, norms) in run_ranks(2, train_in_parallel, folder, sizes)[0].items():
        # As under dense TP: shards have FP8 scales of their own, and partial sums are rounded.
        bounds = (1e-5, 1e-4) if "fp32" in name else (5e-3, 2e-2)
        assert error(found, expected[name][0][: len(found)]) < bounds[0], name
        assert error(norms, expected[name][1]) < bounds[1], name
    start_megatron()
    start, back = (
        load(make_model(**MOE, **SHARED), folder / name) for name in ("start", str(sizes))
    )
    assert all(map(torch.equal, start.parameters(), back.parameters()))


def train_in_both_ways(folder):
    start_megatron(tp=2, etp=2, ep=2)
    model = make_model(**MOE, **SHARED, **FP32, **FUSIONS, sequence_parallel=True)
    return train(load(model, folder / "start"), steps=2)


def test_expert_and_expert_tensor_parallelism_together(alone):
    """The ranks of an expert-tensor group then gather unequal counts of rows."""
    (folder, expected), name = alone, ("fp32", "alltoall, fused")
    found, norms = run_ranks(4, train_in_both_ways, folder)[0]
    assert error(found, expected[name][0][: len(found)]) < 1e-5
    assert error(norms, expected[name][1]) < 1e-4


@pytest.mark.parametrize("fields", [SHARED, dict(moe_grouped_gemm=False)], ids=["shared", "apart"])
def test_experts_that_keep_no_fp8_output_say_so(megatron, capsys, fields):
    start_megatron(fp8_fc1_output=True)
    make_model(**MOE, **fields)
    assert "which fp8_fc1_output passes by" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("dispatcher", DISPATCHERS)
def test_the_layer_never_waits_for_the_gpu(megatron, precision, dispatcher):
    fields = {**MOE, **SHARED, **PRECISIONS[precision], **DISPATCHERS[dispatcher]}
    model = make_model(**fields, moe_router_dtype="fp32" if precision == "blockwise" else None)
    model.set_is_first_microbatch()
    token_losses(model, batch(0)).sum().backward()
    x = torch.randn(32, 2, 64).to(model.output_layer.weight).requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model.decoder.layers[0].mlp(x)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.any()


def test_pretrain_with_every_fusion_resumes_exactly(tmp_path):
    flags = (
        "--mock-data --bf16 --fp8-format hybrid --deterministic-mode --swiglu "
        "--disable-bias-linear --num-experts 4 --moe-permute-fusion --moe-router-fusion "
        "--moe-aux-loss-coeff 0.01 --global-batch-size 4 "
        f"--moe-token-dispatcher-type alltoall --num-layers 2 --save-interval 3 --save {tmp_path}"
    )
    whole = losses(pretrain(flags))
    assert whole[6] < whole[1]
    assert losses(pretrain(f"{flags} --load {tmp_path} --ckpt-step 3")) == {
        step: whole[step] for step in (4, 5, 6)
    }


@pytest.mark.parametrize("model", ["llama", "bias"])
def test_overlapped_reduction_changes_no_bit_of_the_experts(megatron, model):
    models = [make_model(**VARIANTS[model]()) for _ in range(2)]
    assert_same_training(Trainer(models[0]), Trainer(models[1], overlap_grad_reduce=True))


def test_a_hooked_expert_is_still_visited(megatron):
    trainer, visits = Trainer(make_model(**MOE)), []
    weight = trainer.model.decoder.layers[0].mlp.experts.linear_fc2.weight3
    weight.register_post_accumulate_grad_hook(visits.append)
    trainer.gradients()
    assert len(visits) == trainer.microbatches and weight.main_grad.any()


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_penalty_on_an_expert_reaches_its_main_grad(megatron, overlaps):
    def penalized(model, tokens):
        weight = model.module.decoder.layers[0].mlp.experts.linear_fc1.weight0
        return token_losses(model, tokens) + weight.sum()

    found = []
    for forward in (token_losses, penalized):
        trainer = Trainer(make_model(**MOE, **FP32), forward=forward, overlap_grad_reduce=overlaps)
        trainer.gradients()
        found.append(trainer.main_grads()["decoder.layers.0.mlp.experts.linear_fc1.weight0"])
    assert error(found[1], found[0] + 1) < 1e-6
