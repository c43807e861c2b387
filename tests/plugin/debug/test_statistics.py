"""Statistics through Megatron, against FP64 on the gathered tensors."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support import statistics as exact
from support.jobs import losses, pretrain
from support.models import (
    FP8,
    FP32,
    GPT,
    LLAMA,
    MLA,
    PRECISIONS,
    Trainer,
    assert_same_training,
    batch,
    fused_blocks_run,
    load,
    make_model,
    save,
    start_megatron,
    token_losses,
)
from support.overlap import no_plain_collectives
from support.ranks import run_ranks
from support.releases import has_module, require
from support.statistics import logged, records

from megatron_plugin.cli.report import reading
from megatron_plugin.cli.report.summary import summarize

TENSORS = ["activation", "weight", "gradient", "output", "dgrad", "wgrad"]
PLAIN = ["min", "max", "mean", "std", "l1_norm", "l2_norm", "amax", "dynamic_range", "non_finite"]
FP8_STATS = [
    "underflows%",
    "overflows%",
    "relative_error%",
    "mse",
    "scale_inv_min",
    "scale_inv_max",
]
READERS = dict(
    activation=("fprop", "wgrad"), weight=("fprop", "dgrad"), gradient=("dgrad", "wgrad")
)
VIEWS = ["{}", "{}_columnwise", "tensorwise_{}", "blockwise_{}", "blockwise_{}_columnwise"]
EVERYTHING = {
    "tensors": TENSORS,
    "stats": [
        *PLAIN,
        {"max_blockwise_dynamic_range": {"block_size": 24}},
        *(view.format(name) for view in VIEWS for name in FP8_STATS),
    ],
}
MOE = dict(LLAMA, num_moe_experts=4, moe_token_dispatcher_type="alltoall", moe_permute_fusion=True)
FC1, FC2 = (f"decoder.layers.1.mlp.linear_fc{number}" for number in (1, 2))


def watched_model(folder, *rules, sizes=None, options=None, **fields):
    start_megatron(**sizes or {}, **options or {}, statistics=rules, statistics_folder=folder)
    model = make_model(**fields)
    start_megatron(**sizes or {}, **options or {})
    return model


def watch_and_capture(folder, sizes, extra):
    """Two steps' tensors on this rank, from a twin that no statistics watch."""
    fields = dict(LLAMA, **FP8["delayed"], **extra, ffn_hidden_size=320)
    watched = Trainer(watched_model(folder, EVERYTHING, sizes=sizes, **fields), 4)
    twin, steps = Trainer(make_model(**fields), 4), []
    seen = exact.capture(twin.model)
    for _ in range(2):
        found, wanted = watched.step(), twin.step()
        assert found is None or torch.equal(found, wanted)
        steps.append(dict(seen))
        seen.clear()
    return steps


def expected_statistics(ranks, sequence_parallel):
    found = {}
    for layer, tensor in {key for _, second in ranks for key in second}:
        earlier, parts = ([x for r in ranks for x in r[i].get((layer, tensor), [])] for i in (0, 1))
        parts = exact.without_copies(parts)
        own = exact.plain_statistics(parts, tensor in ("activation", "weight"))
        if tensor in TENSORS[:3]:
            is_weight, dtype = tensor == "weight", exact.FORMATS[tensor == "gradient"]
            current = [x.abs().max() for x in parts]
            is_gathered = (tensor == "activation") == layer.endswith(("qkv", "fc1"))
            if sequence_parallel and is_gathered and not is_weight:
                current = [*torch.stack(current).view(2, -1).amax(0)] * 2
            delayed = current if is_weight else [max(x.abs().max() for x in earlier)] * len(parts)
            height = 128 if is_weight else 1
            amaxes = [delayed, delayed, current, [exact.block_amax(x, height) for x in parts]]
            amaxes.append([exact.block_amax(x.t(), height).t() for x in parts])
            for view, amax in zip(VIEWS, amaxes, strict=True):
                values = exact.quantized_statistics(parts, amax, dtype, "blockwise" in view)
                own |= {view.format(name): value for name, value in values.items()}
        found |= {(layer, tensor, name): float(value) for name, value in own.items()}
    return found


LAYOUTS = {
    "one": ({}, {}),
    "dp": ({}, {}),
    "tp": (dict(tp=2), {}),
    "overlap": (dict(tp=2), dict(sequence_parallel=True, tp_comm_overlap=True)),
    "pp": (dict(pp=2), {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_statistic_equals_fp64_on_the_gathered_tensor(tmp_path, layout):
    ranks = run_ranks(1 if layout == "one" else 2, watch_and_capture, tmp_path, *LAYOUTS[layout])
    found, expected = logged(tmp_path, 2), expected_statistics(ranks, layout == "overlap")
    # No hook can see the gradient between a norm and its GEMM.
    hidden = {key for key in found if key[1] == "dgrad" and key[0].endswith(("qkv", "fc1"))}
    assert found.keys() - hidden == expected.keys() and len(hidden) == 4 * 10
    assert any(value for (_, _, name), value in expected.items() if name == "overflows%")
    for key, value in expected.items():
        layer, tensor, name = key
        # The twin's wgrad is a difference of FP32 sums, which has no least values to speak of.
        if not (tensor == "wgrad" and "range" in name):
            floor = 1e-6 * expected[layer, tensor, "std"] if name == "mean" else 0
            assert found[key] == pytest.approx(value, rel=1e-5, abs=floor), key


@pytest.mark.parametrize("model", [LLAMA, MOE], ids=["dense", "moe"])
@pytest.mark.parametrize("recipe", ["blockwise", "off"])
@pytest.mark.parametrize("gemms", [["wgrad"], ["fprop", "dgrad"]], ids="+".join)
def test_each_layout_follows_the_gemm_that_reads_it(megatron, tmp_path, model, recipe, gemms):
    """Step 1 fills the histories. Scales tell the recipes apart: only blockwise has powers of 2."""
    rule = dict(types="fc1", stats=["scale_inv_max", "scale_inv_max_columnwise"], steps=2)
    change = dict(interventions=[dict(types="fc1", gemms=gemms, recipe=recipe)])
    trainer = Trainer(watched_model(tmp_path, rule, options=change, **model, **FP8["delayed"]))
    layers = {n: m for n, m in trainer.model.named_modules() if n.endswith("linear_fc1")}
    trainer.train(2)
    found = logged(tmp_path, 2)
    for tensor, readers in READERS.items():
        for gemm, name in zip(readers, rule["stats"], strict=True):
            for layer in layers:
                scale = found.get((layer, tensor, name))
                kind = "delayed" if scale and math.log2(scale) % 1 else "blockwise"
                assert (kind if scale else "off") == (recipe if gemm in gemms else "delayed")


def test_a_transposed_form_keeps_its_history_or_its_absence(megatron, tmp_path):
    rule = dict(layers=FC2, stats="scale_inv_max_columnwise", tensors=["activation", "gradient"])
    change = dict(interventions=[dict(layers=FC2, gemms=["fprop", "dgrad"], recipe="off")])
    for name, options, more in (("off", change, {}), ("bf16", {}, dict(fp8_wgrad=False))):
        plain = dict(layers=FC2, stats="amax")
        fields = dict(LLAMA, **FP8["delayed"], **more)
        Trainer(watched_model(tmp_path / name, rule, plain, options=options, **fields)).train(2)
    first, second = (logged(tmp_path / "off", step) for step in (1, 2))
    for tensor, limit in (("activation", 448), ("gradient", 57344)):
        wanted = first[FC2, tensor, "amax"] / limit
        assert second[FC2, tensor, "scale_inv_max_columnwise"] == pytest.approx(wanted)
    assert {name for *_, name in logged(tmp_path / "bf16", 2)} == {"amax"}


def in_fp32(folder, model, sizes):
    fields = dict(model, **FP32, sequence_parallel=model is not GPT and "tp" in sizes)
    rule = dict(tensors=TENSORS[:5], stats=["l1_norm", "std"])
    model = watched_model(folder / str(sizes), rule, sizes=sizes, **fields)
    model = load(model, folder / "start") if sizes else save(model, folder / "start")
    for layer in model.decoder.layers if "num_moe_experts" in fields else ():
        router = layer.mlp.router  # at EP=2, the second rank's experts get no token
        shift = router.weight.new_tensor([0, 0, -1e4, -1e4])
        router.gating = lambda x, gating=router.gating, shift=shift: gating(x) + shift
    Trainer(model).step()


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        (MOE, dict(ep=2)),
        (dict(MOE, moe_grouped_gemm=False), dict(ep=2)),
        (
            dict(MOE, moe_shared_expert_intermediate_size=32, moe_shared_expert_overlap=True),
            dict(tp=2, etp=2),
        ),
        (MLA, dict(tp=2)),
    ],
    ids=["grouped", "sequential", "split experts", "mla"],
)
def test_two_ranks_log_what_one_does(megatron, tmp_path, model, sizes):
    in_fp32(tmp_path, model, {})
    run_ranks(2, in_fp32, tmp_path, model, sizes)
    one, two = (logged(tmp_path / str(each), 1) for each in ({}, sizes))
    assert one.keys() == two.keys() and len(one) >= 80
    # Each of two data-parallel ranks has half the microbatches, and so twice the gradients.
    for key, value in one.items():
        factor = 2 if "ep" in sizes and key[1] in ("gradient", "dgrad") else 1
        assert two[key] == pytest.approx(factor * value, rel=1e-4), key


def shards_of_zeros_and_tens(folder):
    model = watched_model(folder, dict(tensors="weight", stats="std"), sizes=dict(tp=2), **FP32)
    model.decoder.layers[1].mlp.linear_fc1.weight.data.fill_(10 * torch.distributed.get_rank())
    Trainer(model).gradients()


def test_variance_over_shards(tmp_path):
    run_ranks(2, shards_of_zeros_and_tens, tmp_path)
    assert logged(tmp_path, 1)[FC1, "weight", "std"] ** 2 == 25


@pytest.mark.parametrize("recipe", FP8)
def test_grouped_experts_log_what_single_ones_do(megatron, tmp_path, recipe):
    """Megatron pads single experts' rows with zeros, which would dilute any mean."""
    stats = [
        "min",
        "max",
        "l1_norm",
        "l2_norm",
        *(view.format("relative_error%") for view in VIEWS),
    ]
    rule = dict(layers="*.0.mlp.experts.linear_fc1", tensors=TENSORS[:2], stats=stats)
    for grouped in (True, False):
        model = watched_model(
            tmp_path / str(grouped), rule, **MOE, **FP8[recipe], moe_grouped_gemm=grouped
        )
        Trainer((save if grouped else load)(model, tmp_path / "start")).step()
    found = logged(tmp_path / "True", 1)
    assert len(found) == 2 * 9 and found == pytest.approx(logged(tmp_path / "False", 1))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("model", [GPT, LLAMA, MOE], ids=["gpt", "llama", "moe"])
def test_watching_changes_no_bit(megatron, tmp_path, precision, model):
    fields = dict(model, **PRECISIONS[precision])
    options = dict(fp8_output_head=precision != "bf16", loss_chunk_tokens=40 * (model is GPT))
    watched = watched_model(tmp_path, dict(EVERYTHING, steps=[1, 3]), options=options, **fields)
    assert_same_training(Trainer(watched), Trainer(make_model(**fields)))
    assert {record["step"] for record in records(tmp_path)} == {1, 3}
    assert (("output_layer", "gradient", "mse") in logged(tmp_path, 3)) == (precision != "bf16")


@pytest.mark.parametrize(
    "saver",
    [
        dict(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1),
        dict(cpu_offloading=True, cpu_offloading_num_layers=1, min_offloaded_tensor_size=1),
    ],
    ids=["recompute", "offload"],
)
def test_recompute_offload_and_evaluation_change_no_statistic(megatron, tmp_path, saver):
    for name, extra in (("plain", {}), ("saver", saver)):
        model = watched_model(tmp_path / name, EVERYTHING, **LLAMA, **FP8["delayed"], **extra)
        trainer = Trainer(model)
        trainer.step()
        if extra:
            with torch.no_grad():
                model.eval()
                trainer.forward_backward([7], forward_only=True)
                model.train()
        trainer.step()
    assert logged(tmp_path / "saver", 2) == pytest.approx(logged(tmp_path / "plain", 2), rel=1e-9)


def overlapped_while_watched(folder):
    fields = dict(LLAMA, **FP8["tensorwise"], sequence_parallel=True, tp_comm_overlap=True)
    off = dict(interventions=[dict(types="proj", recipe="off")])
    model = watched_model(folder, EVERYTHING, sizes=dict(tp=2), options=off, **fields)
    hidden = torch.randn(16, 2, 64).to(model.output_layer.weight).requires_grad_()
    model.set_is_first_microbatch()
    with no_plain_collectives(), fused_blocks_run() as blocks:
        model.decoder(hidden, None).sum().backward()
    assert blocks == ["project_qkv", "mlp"] * 2
    model.set_is_first_microbatch()


def test_blocks_stay_fused_and_overlap_runs_while_statistics_are_on(tmp_path):
    run_ranks(2, overlapped_while_watched, tmp_path)
    assert logged(tmp_path, 1)[FC2, "gradient", "mse"] > 0


def test_rules_choose_layers_tensors_and_steps(megatron, tmp_path):
    rules = (
        dict(
            types="fc1",
            layers="decoder.layers.1.*",
            tensors="weight",
            stats=["amax", "scale_inv_max", "mse"],
            every=2,
        ),
        dict(layers=FC2, tensors="dgrad", stats=["std"], steps=["2-3", 5]),
    )
    model = watched_model(tmp_path, *rules, **LLAMA, **FP8["tensorwise"], fp8_param=True)
    Trainer(model, use_distributed_optimizer=True, fp8_param_gather=True).train(5)
    first = {(FC1, "weight", name) for name in ("amax", "scale_inv_max")}  # it is held in FP8
    second = {(FC2, "dgrad", "std")}
    found = [set(logged(tmp_path, step)) for step in range(1, 6)]
    assert found == [set(), first | second, second, first, second]


def test_dumps_hold_the_tensors(megatron, tmp_path):
    dumps = dict(dumps=[dict(layers=FC2, gemms="dgrad", steps=2), dict(types="experts", steps=1)])
    fields = dict(MOE, moe_layer_freq=[1, 0], **FP8["blockwise"])
    start_megatron(**dumps, statistics_folder=tmp_path)
    trainer = Trainer(make_model(**fields))
    trainer.step()
    weight = trainer.model.decoder.layers[1].mlp.linear_fc2.weight.detach().cpu().clone()
    trainer.train(2)
    first, second = (tmp_path / "dumps" / f"step-{step}" / "rank-0" for step in (1, 2))
    names = {f"{FC2}.{part}.safetensors" for part in ("weight.0", "gradient.0", "gradient.1")}
    assert {path.name for path in second.iterdir()} == names
    found = load_file(second / f"{FC2}.weight.0.safetensors")
    assert torch.equal(found["values"], weight)
    assert 0.01 < (found["dequantized"] - weight).norm() / weight.float().norm() < 0.04
    with safe_open(second / f"{FC2}.weight.0.safetensors", "pt") as file:
        assert file.metadata() == {"te-backend dump": "1"}
    rows = load_file(first / "decoder.layers.0.mlp.experts.linear_fc1.activation.1.safetensors")
    assert len(rows["values"]) == rows["counts"].sum() == 128


def poisoned(folder, sizes, raises):
    """In step 2, the last rank that holds the first layer gets an Inf into its projection."""
    model = watched_model(folder, {}, sizes=sizes, **LLAMA, **FP8["tensorwise"])

    def forward(model, tokens):
        found = token_losses(model, tokens)
        if raises and not found.isfinite().all():
            raise FloatingPointError("the loss is NaN")
        return found

    trainer, calls = Trainer(model, forward=forward), []

    def spoil(_, inputs):
        calls.append(None)
        return inputs[0] * (torch.inf if len(calls) == 4 else 1)

    if torch.distributed.get_rank() == ("tp" in sizes):
        model.decoder.layers[0].self_attention.linear_proj.register_forward_pre_hook(spoil)
    with contextlib.suppress(FloatingPointError):
        trainer.step(), trainer.gradients(), trainer.gradients()


@pytest.mark.parametrize("sizes", [{}, dict(tp=2), dict(pp=2)], ids=["raises", "tp", "pp"])
def test_the_first_value_that_is_not_finite_is_named(megatron, tmp_path, capsys, sizes):
    if sizes:
        run_ranks(2, poisoned, tmp_path, sizes, False)
    else:
        poisoned(tmp_path, sizes, True)
        assert "linear_proj: step 2, microbatch 1, rank 0" in capsys.readouterr().out
    named = [record for record in records(tmp_path) if "first_non_finite" in record]
    assert len(named) == 1 + ("pp" in sizes)
    first = min(named, key=lambda record: (record["step"], record["first_non_finite"]["order"]))
    assert (first["step"], first["layer"]) == (2, "decoder.layers.0.self_attention.linear_proj")
    found = first["first_non_finite"]
    assert (found["tensor"], found["microbatch"], found["rank"]) == ("activation", 1, "tp" in sizes)


def test_a_weight_that_an_unwatched_step_spoilt_is_not_blamed(megatron, tmp_path, capsys):
    trainer = Trainer(watched_model(tmp_path, dict(every=2), **LLAMA, **FP8["tensorwise"]))
    last = trainer.model.decoder.layers[1].mlp.linear_fc2
    with last.register_forward_pre_hook(lambda _, inputs: inputs[0] * torch.inf):
        trainer.step()
    trainer.step()
    assert "That weight was spoilt before this step" in capsys.readouterr().out
    summary = summarize(reading.read(tmp_path, pytest.fail))
    assert "That weight was spoilt before this step" in summary.alarm
    assert all(math.isfinite(peak.value) for peak in summary.ranking)


def test_wandb_gets_the_values(megatron, tmp_path):
    require(has_module("training.global_vars"), "a trainer")
    wandb = mock.Mock(spec=["log"])
    trainer = Trainer(watched_model(tmp_path, dict(layers=FC1, tensors="weight", stats="max")))
    trainer.step()
    with mock.patch("megatron.training.global_vars._GLOBAL_WANDB_WRITER", wandb):
        trainer.step()
    [value] = logged(tmp_path, 2).values()
    wandb.log.assert_called_once_with({f"fp8/{FC1}/weight/max": value}, 2)


def test_mistakes_are_errors_at_start_up(megatron, tmp_path):
    (tmp_path / "file").touch()
    for folder, rule, message in (
        (tmp_path, dict(layers=FC1.replace("mlp", "mpl")), f"did you mean '{FC1}'"),
        (tmp_path, dict(types=["fc1", "linear_qvk"]), "did you mean 'linear_qkv'"),
        (tmp_path, dict(types="qkv", layers="*.mlp.*"), "all of these conditions"),
        (tmp_path, dict(stats="delayed_mse"), "needs an amax history"),
        (tmp_path / "file", {}, "name another statistics_folder"),
    ):
        with pytest.raises(ValueError, match=message):
            Trainer(watched_model(folder, rule, **FP8["tensorwise"])).step()
    assert not records(tmp_path)


def test_a_loop_of_ones_own_has_steps_too(megatron, tmp_path):
    model = watched_model(tmp_path, dict(every=2), **FP8["tensorwise"])
    for step in range(5):
        model.set_is_first_microbatch()
        token_losses(model, batch(step)).sum().backward()
    assert {record["step"] for record in records(tmp_path)} == {2, 4}


def test_an_interleaved_job_logs_megatrons_steps_to_tensorboard_and_resumes(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = tmp_path / "options.yaml"
    options.write_text(
        "statistics_folder: log\nstatistics:\n  - {types: fc2, stats: mse, every: 2}"
    )
    flags = (
        "--mock-data --bf16 --fp8-format hybrid --deterministic-mode --save-interval 3 "
        f"--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1 "
        f"--global-batch-size 4 --save {tmp_path / 'saved'}"
    )
    whole = pretrain(
        f"{flags} --tensorboard-dir {tmp_path / 'board'}", ranks=2, TE_BACKEND_CONFIG=str(options)
    )
    last = logged(tmp_path / "log", 6)
    assert {layer for layer, *_ in last} == {FC2.replace("1", str(n)) for n in range(4)}
    board = events.EventAccumulator(str(tmp_path / "board")).Reload()
    points = board.Scalars(f"fp8/{FC2}/activation/mse")
    assert [point.step for point in points] == [2, 4, 6]
    assert points[-1].value == pytest.approx(last[FC2, "activation", "mse"])

    resume = f"{flags} --load {tmp_path / 'saved'} --ckpt-step 3"
    assert losses(pretrain(resume, ranks=2, TE_BACKEND_CONFIG=str(options)))[6] == losses(whole)[6]
    assert [record["step"] for record in records(tmp_path / "log")][::4] == [2, 4, 6, 4, 6]
    assert logged(tmp_path / "log", 6) == pytest.approx(last)
