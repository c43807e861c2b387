"""`fp8_param`: training with weights held in FP8, against training without."""

import copy
import gc
import io

import pytest
import torch
from support import checkpoints
from support.jobs import TINY, WITH_TORCHS_MUON, losses, preloaded_python, pretrain
from support.models import (
    FP8,
    FP32,
    GPT,
    LLAMA,
    Trainer,
    batch,
    make_model,
    start_megatron,
    token_losses,
)
from support.numerics import error
from support.ranks import run_ranks

from te_backend.fp8.fp8_parameter import Fp8Parameter
from te_backend.fp8.weight_store import Shard, WeightStore, write_shards
from te_backend.ops.cast import cast
from te_backend.ops.operand import Request, Scaling
from te_backend.ops.quantized import E4M3, Granularity

TENSORWISE, DELAYED = dict(LLAMA, **FP8["tensorwise"]), dict(GPT, **FP8["delayed"])
EXPERTS = dict(TENSORWISE, num_moe_experts=2, moe_router_topk=1, moe_router_pre_softmax=True)
BLOCKWISE = dict(
    EXPERTS, **FP8["blockwise"], moe_layer_freq=[0, 1], hidden_size=144, kv_channels=16
)
ODD = dict(hidden_size=72, ffn_hidden_size=108, kv_channels=24)
RECOMPUTE = dict(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
OVERLAP = dict(overlap_grad_reduce=True, overlap_param_gather=True, bucket_size=20_000)


def make_trainer(held, fields, model=None, **ddp):
    model = model or make_model(**fields, fp8_param=held)
    trainer = Trainer(model, use_distributed_optimizer=True, fp8_param_gather=held, **ddp)
    # Megatron sums the gradient norm in the order of its buffers, which the flag changes.
    for optimizer in trainer.optimizer.chained_optimizers:
        optimizer.config.clip_grad = 0.0
    return trainer


def held_weights(model):
    return [p for p in model.parameters() if isinstance(p, Fp8Parameter)]


def assert_flag_changes_no_bit(fields, **ddp):
    plain, held = (make_trainer(flag, fields, **ddp) for flag in (False, True))
    weights = held_weights(held.model)
    assert weights and all(weight.store.exact is None for weight in weights)
    assert torch.equal(plain.train(2), held.train(2))
    for trainer in (plain, held):
        trainer.model.eval()
    with torch.no_grad():
        assert torch.equal(*(t.forward_backward([7], forward_only=True) for t in (plain, held)))
    for trainer in (plain, held):
        trainer.model.train()
    assert torch.equal(plain.step(), held.step())
    for trainer in (plain, held):
        trainer.ddp.start_param_sync(force_sync=True)
    for ours, theirs in zip(held.model.parameters(), plain.model.parameters(), strict=True):
        if isinstance(ours, Fp8Parameter):
            theirs = WeightStore(theirs, False, ours.store.granularity).read()
        assert torch.equal(ours, theirs)
    return plain, held


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cut", [0, 1, 512, 1777])
def test_a_shard_has_the_bytes_of_a_whole_cast(device, dtype, cut):
    masters = torch.randn(3, 37, 75, device=device)
    masters[:, 30, 5] = torch.tensor([-9.03, 7.77, torch.nan])
    masters = [*masters, torch.zeros_like(masters[0])]
    stores = [WeightStore(torch.ones_like(master, dtype=dtype), True) for master in masters]
    before = stores[0].bytes.flatten()[:cut].clone()
    pairs = list(zip(stores, masters, strict=True))
    write_shards([Shard(store, master.view(-1)[cut:], cut) for store, master in pairs], None)
    for store, master in pairs:
        whole = cast(master.to(dtype), Request(rowwise=True, scaling=Scaling(E4M3))).rowwise
        expected = whole.data.view(torch.uint8)[:37, :75].flatten()
        assert torch.equal(store.bytes.flatten(), torch.cat([before, expected[cut:]]))
        assert torch.equal(store.scale_inv, whole.scale_inv)


@pytest.mark.parametrize("cut", [0, 1, 128 * 150, 130 * 150 + 7])
def test_a_shard_of_tiles_has_the_bytes_of_a_whole_cast(device, cut):
    master = (
        torch.randn(300, 150, device=device) * torch.logspace(-3, 3, 300, device=device)[:, None]
    )
    master.view(-1)[:cut] = 0  # Another rank would have given the amax of that part.
    master[-1, -1] = torch.inf
    store = WeightStore(torch.zeros_like(master, dtype=torch.bfloat16), False, Granularity.TILE)
    write_shards([Shard(store, master.view(-1)[cut:], cut)], None)
    whole = WeightStore(master.bfloat16(), False, Granularity.TILE)
    assert torch.equal(store.bytes, whole.bytes) and torch.equal(store.scale_inv, whole.scale_inv)
    assert 0.02 < error(store.read()[:256], master[:256]) < 0.03


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_reading_and_writing_back_changes_nothing(device, dtype):
    for size in (1e-4, 0.02, 3.0):
        first = WeightStore((torch.randn(64, 90, device=device) * size).to(dtype), False)
        second = WeightStore(first.read(), False)
        assert torch.equal(first.bytes, second.bytes)
        assert torch.equal(first.scale_inv, second.scale_inv)


def test_a_deep_copy_has_bytes_of_its_own(device):
    weight = torch.nn.Parameter(
        Fp8Parameter(WeightStore(torch.randn(16, 32, device=device), False))
    )
    twin, values = copy.deepcopy(weight), weight.detach().clone()
    weight.data.zero_()
    assert isinstance(twin, torch.nn.Parameter) and twin.requires_grad
    assert values.any() and torch.equal(twin.detach().clone(), values)


def test_a_held_weight_acts_as_a_parameter(device):
    values = torch.tensor([[448.0, -2.0, 3.0], [0.5, 16.0, 0.0]]).bfloat16()
    layer = torch.nn.Module()
    layer.weight = weight = torch.nn.Parameter(Fp8Parameter(WeightStore(values, False)))
    layer.to(device, torch.float16)
    assert layer.weight is weight and weight.store.bytes.device == weight.device
    assert weight.data_ptr() == 0  # Megatron's graphs ask for it
    assert (weight.device.type, weight.dtype) == (device, torch.float16)
    with torch.no_grad():
        weight.t()[1].mul_(2)
    weight.data[1, 2] = 7
    values = torch.tensor([[448.0, -4.0, 3.0], [0.5, 32.0, 7.0]])
    with torch.inference_mode():
        assert torch.equal(weight.float().cpu(), values)
    assert "448" in repr(weight)
    (weight * weight).sum().backward()
    assert torch.equal(weight.grad.float().cpu(), 2 * values)
    torch.save(weight.detach(), file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), "cpu"), values.half())


@pytest.mark.parametrize(
    "fields",
    [
        dict(TENSORWISE, num_layers=3, first_last_layers_bf16=True),
        dict(DELAYED, **ODD, **RECOMPUTE),
        dict(EXPERTS, disable_parameter_transpose_cache=True),
        dict(DELAYED, gradient_accumulation_fusion=False, use_cpu_initialization=False),
    ],
    ids=["bf16-ends", "odd-recomputed", "experts-uncached", "unfused"],
)
def test_one_rank_trains_to_the_same_bits(megatron, fields):
    _, held = assert_flag_changes_no_bit(fields)
    for layer in held.model.decoder.layers:
        projection = layer.self_attention.linear_proj
        assert isinstance(projection.weight, Fp8Parameter) == bool(projection.core.recipe)


@pytest.mark.every_release
def test_weights_with_a_scale_for_each_tile_resume_exactly(megatron, tmp_path):
    ddp = dict(use_distributed_optimizer=True, fp8_param_gather=True)
    model = checkpoints.check_resume(tmp_path, dict(BLOCKWISE, fp8_param=True), **ddp)
    model.config.fp8_recipe = "tensorwise"
    with pytest.raises(ValueError, match="fp8_param, whose weights exist only in FP8"):
        token_losses(model, batch(0))


def test_buffers_halve_and_the_gemm_reads_them_in_place(megatron):
    plain, held = (make_trainer(flag, TENSORWISE) for flag in (False, True))
    held.step()
    sizes = [sum(b.param_data.nbytes for b in t.ddp.buffers) for t in (plain, held)]
    # Each weight's scale takes 16 bytes there.
    assert sizes[0] - sizes[1] == sum(weight.numel() - 16 for weight in held_weights(held.model))
    (buffer,) = (b.param_data for b in held.ddp.buffers if b.param_dtype == torch.uint8)
    layer = held.model.decoder.layers[0].mlp.linear_fc1
    read, _ = layer.core.weight_cast.of(layer.weight).rowwise.addresses("the weight", buffer)
    assert 0 <= read - buffer.data_ptr() < buffer.nbytes


@pytest.mark.every_release
@pytest.mark.parametrize("fields", [TENSORWISE, EXPERTS], ids=["dense", "experts"])
def test_a_copy_of_ddps_buffers_restores_the_weights_with_their_scales(megatron, fields):
    trainer = make_trainer(True, fields)
    trainer.step()
    buffers = [*trainer.ddp.buffers, *trainer.ddp.expert_parallel_buffers]
    copies = [buffer.param_data.clone() for buffer in buffers]
    expected = token_losses(trainer.model.eval(), batch(7))
    trainer.model.train()
    trainer.train(5)
    assert not torch.equal(token_losses(trainer.model.eval(), batch(7)), expected)
    for buffer, saved in zip(buffers, copies, strict=True):
        buffer.param_data.untyped_storage().resize_(0)  # An offload moves it as well.
        buffer.param_data.untyped_storage().resize_(saved.nbytes)
        buffer.param_data.copy_(saved)
    assert torch.equal(token_losses(trainer.model, batch(7)), expected)
    assert torch.equal(token_losses(trainer.model.train(), batch(7)), expected)


def test_weights_cross_the_flag_and_reach_the_masters_unrounded(megatron):
    source = make_trainer(False, TENSORWISE)
    source.train(1)
    state = source.model.state_dict()
    plain, after = (make_trainer(flag, TENSORWISE) for flag in (False, True))
    for trainer in (plain, after):
        trainer.model.load_state_dict(state)
        trainer.optimizer.reload_model_params()
    model = make_model(**TENSORWISE, fp8_param=True)
    model.load_state_dict(state)
    before = make_trainer(True, TENSORWISE, model)
    expected = plain.train(2)
    assert torch.equal(after.train(2), expected) and torch.equal(before.train(2), expected)
    assert all(weight.store.exact is None for weight in held_weights(after.model))

    state = after.model.state_dict()
    assert {type(value) for value in state.values()} <= {torch.Tensor, type(None)}
    source.model.load_state_dict(state)
    with torch.no_grad():
        inference = make_model(**TENSORWISE, fp8_param=True)
    inference.load_state_dict(state)
    assert all(weight.store.exact is None for weight in held_weights(inference))
    with torch.inference_mode():
        found = [token_losses(m.eval(), batch(3)) for m in (plain.model, source.model, inference)]
    assert torch.equal(found[0], found[1]) and torch.equal(found[0], found[2])


def test_what_cannot_work_is_refused_by_name(megatron):
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    for fields, message in (
        (FP32, "fp8_param with FP32 parameters"),
        (dict(init_model_with_meta_device=True), "fp8_param with init_model_with_meta_device"),
    ):
        with pytest.raises(ValueError, match=message):
            make_trainer(True, TENSORWISE | fields)
    for held, ddp, message in (
        (True, dict(use_distributed_optimizer=True), "fp8_param_gather=False; set both"),
        (False, dict(use_distributed_optimizer=True, fp8_param_gather=True), "fp8_param=False"),
        (True, dict(fp8_param_gather=True), "needs use_distributed_optimizer"),
    ):
        with pytest.raises(ValueError, match=message):
            Trainer(make_model(**TENSORWISE, fp8_param=held), **ddp)
    chunks = [make_trainer(True, TENSORWISE).ddp]
    for setting, message in (
        (dict(optimizer="soap"), "fp8_param with optimizer"),
        (dict(optimizer_cpu_offload=True), "fp8_param with optimizer_cpu_offload"),
    ):
        with pytest.raises(ValueError, match=message):
            config = OptimizerConfig(use_distributed_optimizer=True, **setting)
            get_megatron_optimizer(config, chunks)


def checkpoint_of(trainer, layout, is_loading=False):
    model = trainer.model.sharded_state_dict()
    metadata = {"distrib_optim_sharding_type": layout, "checkpoint_version": 3.1}
    optimizer = trainer.optimizer.sharded_state_dict(model, is_loading, metadata=metadata)
    return {"model": model, "optimizer": optimizer}


def resumed(held, folder, layout, steps):
    from megatron.core import dist_checkpointing

    trainer = make_trainer(held, TENSORWISE)
    state = dist_checkpointing.load(checkpoint_of(trainer, layout, True), str(folder))
    trainer.model.load_state_dict(state["model"])
    trainer.optimizer.load_state_dict(state["optimizer"])
    trainer.steps = steps
    return trainer


def on_two_ranks(folder):
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.utils import check_param_hashes_across_dp_replicas

    start_megatron()
    for fields in (dict(DELAYED, **ODD), EXPERTS, BLOCKWISE):
        assert_flag_changes_no_bit(fields, **OVERLAP)
    plain, held = assert_flag_changes_no_bit(TENSORWISE)
    assert check_param_hashes_across_dp_replicas([held.model], cross_check=True)
    shards = [getattr(weight, "main_param", None) for weight in held_weights(held.model)]
    assert any(shard is None for shard in shards)

    saves = [(held, "dp_reshardable"), (held, "fully_reshardable"), (plain, "fully_reshardable")]
    for index, (trainer, layout) in enumerate(saves):
        dist_checkpointing.save(checkpoint_of(trainer, layout), str(folder / str(index)))
    expected = plain.train(2)
    for index, (flag, (_, layout)) in enumerate(zip((True, False, True), saves, strict=True)):
        found = resumed(flag, folder / str(index), layout, held.steps).train(2)
        assert torch.equal(found, expected), (flag, layout)
    with pytest.raises(ValueError, match=r"saved with --fp8-param-gather.*fully-reshardable"):
        resumed(False, folder / "0", "dp_reshardable", 0)

    weight = held_weights(held.model)[0]
    weight.data.fill_(1 + parallel_state.get_data_parallel_rank())
    held.ddp.broadcast_params()
    assert weight.eq(1).all()

    start_megatron(tp=2)
    assert_flag_changes_no_bit(dict(TENSORWISE, sequence_parallel=True, tp_comm_overlap=True))
    assert_flag_changes_no_bit(dict(DELAYED, **ODD, sequence_parallel=True))
    return expected


def test_two_ranks_train_and_resume_to_the_same_bits(tmp_path):
    for index in range(3):
        (tmp_path / str(index)).mkdir()
    first, second = run_ranks(2, on_two_ranks, tmp_path)
    assert first.isfinite().all() and not torch.equal(first, second)


def test_pretrain_resumes_exactly(tmp_path):
    flags = (
        "--mock-data --bf16 --fp8-format hybrid --fp8-recipe tensorwise --deterministic-mode "
        "--num-layers 2 --global-batch-size 4 "
        "--swiglu --use-distributed-optimizer --fp8-param-gather --overlap-grad-reduce "
        f"--overlap-param-gather --log-params-norm --save {tmp_path} --save-interval 3"
    )
    whole = losses(pretrain(flags))
    again = losses(pretrain(f"{flags} --load {tmp_path} --ckpt-step 3"))
    assert whole[6] < whole[1] and again == {step: whole[step] for step in (4, 5, 6)}


def test_muon_gathers_whole_weights_to_the_same_bits_and_resumes_exactly(tmp_path):
    flags = (
        f"pretrain {TINY} --num-layers 1 --global-batch-size 4 --train-iters 3 --eval-iters 0 "
        "--mock-data --bf16 --fp8-format e4m3 --fp8-recipe blockwise --deterministic-mode "
        "--optimizer muon --use-distributed-optimizer --layer-wise-param-layout compact "
        "--clip-grad 0 --overlap-grad-reduce --overlap-param-gather"
    )
    saving = f"--fp8-param-gather --save {tmp_path} --save-interval 1"
    plain, held, resumed = (
        preloaded_python(
            "-c", WITH_TORCHS_MUON, *f"{flags} {more}".split(), ranks=2, NCCL_ALGO="Ring"
        )
        for more in ("", saving, f"--fp8-param-gather --load {tmp_path} --ckpt-step 1")
    )
    assert "held in FP8" in held and len(losses(held)) == 3 and losses(held) == losses(plain)
    assert losses(resumed) == {step: losses(held)[step] for step in (2, 3)}


def eager_and_graphed(impl):
    from megatron.core.full_cuda_graph import FullCudaGraphWrapper, get_shared_capture_stream
    from megatron.core.transformer import cuda_graphs

    start_megatron(graphs=True)
    results, replays, replay = [], [], torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: replays.append(1) or replay(graph)
    for fields in (TENSORWISE, dict(DELAYED, **ODD)):
        fields = dict(fields, use_cpu_initialization=False)
        eager = make_trainer(False, fields).train(5)
        torch.cuda.synchronize()
        torch.cuda.set_stream(get_shared_capture_stream())  # as `pretrain` does to build DDP
        trainer = make_trainer(True, dict(fields, cuda_graph_impl=impl))
        if impl == "full_iteration":
            trainer.schedule = FullCudaGraphWrapper(trainer.schedule, cuda_graph_warmup_steps=1)
        replays.clear()
        results.append((eager, trainer.train(5), len(replays)))
        FullCudaGraphWrapper.reset_cuda_graph()
        cuda_graphs.delete_cuda_graphs()
    return results


@pytest.mark.gpu
@pytest.mark.parametrize("impl", ["local", "full_iteration"])
def test_graphs_equal_eager_without_the_flag(impl):
    for eager, graphed, replays in run_ranks(1, eager_and_graphed, impl)[0]:
        assert replays >= 4 and torch.equal(eager, graphed)


def requested_bytes():
    gc.collect()
    return torch.cuda.memory_stats().get("requested_bytes.all.current", 0)


def device_memory():
    start_megatron()
    fields = dict(TENSORWISE, hidden_size=1024, ffn_hidden_size=4096, num_attention_heads=8)
    kept, grown = [], []  # nothing is freed, so only the first run pays for workspaces
    for held in (False, False, True):
        before = requested_bytes()
        kept.append(make_trainer(held, fields))
        kept[-1].train(2)
        grown.append(requested_bytes() - before)
    return grown[1] - grown[2], sum(weight.numel() for weight in held_weights(kept[-1].model))


@pytest.mark.gpu
def test_each_weight_takes_two_bytes_less_of_device_memory():
    """BF16 and two FP8 forms become the two FP8 forms."""
    saved, elements = run_ranks(1, device_memory)[0]
    assert saved == pytest.approx(2 * elements, rel=0.02)
