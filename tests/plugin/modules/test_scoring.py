"""What RL and EMA do between training steps, and FP8 settings that change after the build."""

import itertools
from collections import Counter

import pytest
import torch
from support.models import (
    DEVICE,
    FP8,
    LLAMA,
    PRECISIONS,
    Trainer,
    assert_same_training,
    batch,
    make_model,
    start_megatron,
    token_losses,
)
from support.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("megatron")

MOE = dict(
    LLAMA,
    num_moe_experts=4,
    moe_ffn_hidden_size=48,
    moe_layer_freq=[0, 1],
    moe_shared_expert_intermediate_size=32,
)


def score(model, seeds):
    with torch.no_grad():
        found = torch.cat([token_losses(model.eval(), batch(seed)) for seed in seeds]).cpu()
    model.train()
    return found


def scores_equal_training(fields, **sizes):
    start_megatron(**sizes, fp8_output_head=True)
    from megatron.core import parallel_state

    group = parallel_state.get_data_parallel_group()
    scored, plain = (Trainer(make_model(**fields, **FP8["delayed"])) for _ in range(2))
    for step in range(4):
        seeds = range(100 * step, 100 * step + 2)[group.rank() :: group.size()]
        scores = [score(scored.model, seeds)]
        if step % 2:
            scored.model.eval()
            with torch.no_grad():
                scores.append(scored.forward_backward(seeds, forward_only=True))
            scored.model.train()
            # A whole-iteration graph's replays would leave a board outdated.
            cores = [module.core for module in scored.model.modules() if hasattr(module, "core")]
            assert not any(history.board for core in cores for history in core.histories)
        losses = scored.step()
        assert all(torch.equal(losses, other) for other in (*scores, plain.step())), step


@pytest.mark.parametrize("fields", [MOE, {}], ids=["moe", "gpt"])
def test_scores_equal_the_training_pass(fields):
    scores_equal_training(fields)


def scores_equal_training_in_a_loop_of_ones_own(fields, end, **sizes):
    """The loop has no `finalize_model_grads`. Without `sizes`, each rank has data of its own."""
    start_megatron(**sizes)
    model = make_model(**fields, **FP8["delayed"])
    trainer = Trainer(model) if end in ("schedule", "finish_grad_sync") else None
    model.config.finalize_model_grads_func = None
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        seed = 10 * step + (0 if sizes else torch.distributed.get_rank())
        scores = score(model, [seed])
        if end == "schedule":
            losses = trainer.forward_backward([seed])
        else:
            model.set_is_first_microbatch()
            losses = token_losses(model, batch(seed))
            losses.mean().backward()
        assert torch.equal(losses.cpu(), scores), (end, step)
        if end == "finish_grad_sync":
            trainer.ddp.finish_grad_sync()
            if torch.distributed.get_rank() == 0:  # The step has ended, so no rank waits for this.
                torch.optim.SGD(model.parameters(), lr=0).step()
        elif end == "optimizer":
            optimizer.step()
        elif end == "by-hand":
            norm = model.decoder.final_layernorm.weight
            torch.distributed.all_reduce(norm.grad)
            norm.data.sub_(0.125)


@pytest.mark.parametrize("end", ["schedule", "finish_grad_sync", "optimizer", "by-hand"])
def test_scores_equal_the_training_pass_however_a_step_ends(end):
    fields = dict(LLAMA, fp8_param=end == "by-hand")
    scores_equal_training_in_a_loop_of_ones_own(fields, end, tp=1)


def score_on_two_ranks():
    for end, splits_tokens in itertools.product(("optimizer", "by-hand"), (False, True)):
        fields = dict(LLAMA, sequence_parallel=splits_tokens)
        scores_equal_training_in_a_loop_of_ones_own(fields, end, tp=2)
    for end in ("schedule", "finish_grad_sync", "optimizer", "by-hand"):
        scores_equal_training_in_a_loop_of_ones_own(LLAMA, end)
    scores_equal_training(dict(LLAMA, sequence_parallel=True), tp=2)
    scores_equal_training(LLAMA)


def test_scores_equal_the_training_pass_on_two_ranks():
    run_ranks(2, score_on_two_ranks)


@pytest.mark.parametrize("through", [lambda weight: weight.data, torch.Tensor.detach])
def test_scoring_a_reference_policy_in_each_microbatch_leaves_training_alone(through):
    model, plain = (make_model(**MOE, **FP8["delayed"]) for _ in range(2))

    def forward(run, tokens):
        for factor in (0.5, 2):  # The second puts the weights back.
            for weight in model.parameters():
                through(weight).mul_(factor)
            score(model, [0])
        return token_losses(run, tokens)

    scored = Trainer(model, microbatches=3, forward=forward)
    assert_same_training(scored, Trainer(plain, microbatches=3), steps=3)


@pytest.mark.parametrize("precision", FP8.values(), ids=FP8)
def test_older_weights_in_ddps_buffer_give_their_scores(precision):
    start_megatron(fp8_output_head=True)
    trainer = Trainer(make_model(**MOE, **precision), use_distributed_optimizer=True)
    [buffer] = trainer.ddp.buffers
    older = buffer.param_data.clone()
    trainer.train(2)
    trainer.model.set_is_first_microbatch()
    newer, before = buffer.param_data.clone(), score(trainer.model, [0])
    reference = make_model(**MOE, **precision)
    buffer.param_data.copy_(older)
    reference.load_state_dict(trainer.model.state_dict())
    reference.set_is_first_microbatch()
    swapped = score(trainer.model, [0])
    assert torch.equal(swapped, score(reference, [0])) and not torch.equal(swapped, before)
    buffer.param_data.copy_(newer)
    assert torch.equal(token_losses(trainer.model, batch(0)).cpu(), before)


def signs_of(buffer):
    return buffer.view(torch.uint8)[1::2]


def flip_by_collective(buffer):
    flipped = buffer.clone()
    signs_of(flipped).bitwise_xor_(128)
    # Unlike NCCL's, gloo's all-gather raises the version of what it is given.
    torch.distributed.all_gather_into_tensor(buffer.data if buffer.is_cpu else buffer, flipped)


FLIPS = {
    "in-place": lambda buffer: signs_of(buffer).bitwise_xor_(128),
    "data": lambda buffer: signs_of(buffer.data).bitwise_xor_(128),
    "dlpack": lambda buffer: signs_of(torch.from_dlpack(buffer)).bitwise_xor_(128),
    "collective": flip_by_collective,
}


@pytest.mark.parametrize("fields", [MOE, dict(LLAMA, fp8_param=True)], ids=["moe", "fp8_param"])
@pytest.mark.parametrize(
    ("flip", "when"),
    [
        *((flip, "after-backward") for flip in FLIPS),
        ("data", "before-backward"),
        ("data", "without-ddp"),
    ],
)
def test_a_write_through_ddps_buffer_between_microbatches_is_seen(fields, flip, when):
    fields = dict(fields, **FP8["tensorwise"])
    gathers = fields.get("fp8_param", False)
    trainers = [
        Trainer(make_model(**fields), use_distributed_optimizer=True, fp8_param_gather=gathers)
        for _ in range(2)
    ]
    for trainer, is_told in zip(trainers, (False, True), strict=True):
        trainer.model.set_is_first_microbatch()
        token_losses(trainer.ddp, batch(0)).mean().backward()
        waiting = token_losses(trainer.ddp, batch(1)) if when == "before-backward" else None
        for buffer in trainer.ddp.buffers:
            FLIPS[flip](buffer.param_data)
        if is_told:
            trainer.model.set_is_first_microbatch()
        if waiting is not None:
            waiting.mean().backward()
        run = trainer.model if when == "without-ddp" else trainer.ddp
        token_losses(run, batch(2)).mean().backward()
    untold, told = (trainer.main_grads() for trainer in trainers)
    assert all(map(torch.equal, untold.values(), told.values()))


@pytest.mark.parametrize("fp8_param", [False, True])
def test_a_raw_write_inside_a_pass_is_seen_once_the_version_is_raised(fp8_param):
    fields = dict(LLAMA, **FP8["tensorwise"], fp8_param=fp8_param)
    inside, outside = (
        Trainer(make_model(**fields), use_distributed_optimizer=True, fp8_param_gather=fp8_param)
        for _ in range(2)
    )

    def flip(trainer):
        for buffer in trainer.ddp.buffers:
            FLIPS["data"](buffer.param_data)
        torch.autograd.graph.increment_version([*trainer.model.parameters()])

    for trainer in (inside, outside):
        trainer.model.set_is_first_microbatch()
        token_losses(trainer.ddp, batch(0)).mean().backward()
    inside.model.register_forward_pre_hook(lambda *_: flip(inside))
    flip(outside)
    for trainer in (inside, outside):
        token_losses(trainer.ddp, batch(1)).mean().backward()
    assert all(map(torch.equal, inside.main_grads().values(), outside.main_grads().values()))


@pytest.mark.parametrize("fields", [MOE, dict(LLAMA, fp8_param=True)], ids=["moe", "fp8_param"])
@pytest.mark.parametrize("written_before", [(2,), (1, 2)], ids=["last", "undone"])
def test_a_raw_write_inside_a_pass_stops_the_step_before_its_update(fields, written_before):
    model = make_model(**fields, **FP8["tensorwise"])
    gathers = fields.get("fp8_param", False)
    trainer = Trainer(
        model, microbatches=3, use_distributed_optimizer=True, fp8_param_gather=gathers
    )
    trainer.train(2)
    passes = itertools.count()

    def write(*_):
        if next(passes) in written_before:
            for buffer in trainer.ddp.buffers:
                FLIPS["data"](buffer.param_data)

    model.register_forward_pre_hook(write)
    with pytest.raises(RuntimeError, match="increment_version"):
        trainer.forward_backward(range(3))


def test_ddps_buffer_can_be_freed_and_refilled_after_a_pass():
    moved, plain = (
        Trainer(make_model(**LLAMA, **FP8["tensorwise"]), use_distributed_optimizer=True)
        for _ in range(2)
    )
    [buffer] = moved.ddp.buffers
    saved, address = buffer.param_data.clone(), buffer.param_data.data_ptr()
    moved.gradients(), plain.gradients()
    assert torch._C._data_address(buffer.param_data) == address
    buffer.param_data.untyped_storage().resize_(0)
    buffer.param_data.untyped_storage().resize_(saved.nbytes)
    buffer.param_data.data.copy_(saved)
    assert torch.equal(moved.step(), plain.step())


OVERLAP = dict(
    use_distributed_optimizer=True,
    overlap_grad_reduce=True,
    overlap_param_gather=True,
    bucket_size=5000,
)
RECOMPUTE = dict(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
OFFLOAD = dict(cpu_offloading=True, cpu_offloading_num_layers=1, min_offloaded_tensor_size=1)


@pytest.mark.parametrize(
    ("fields", "settings"),
    [({}, {}), (OFFLOAD, {}), ({}, OVERLAP), (RECOMPUTE, OVERLAP)],
    ids=["plain", "offload", "overlap", "recompute"],
)
def test_an_ordinary_step_casts_each_weight_once_and_takes_no_snapshot(
    fields, settings, monkeypatch
):
    from megatron.core.distributed import param_and_grad_buffer

    from te_backend.fp8 import weight_cast, weight_snapshot

    def note(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: calls.append(name) or real(*args))

    if DEVICE == "cpu":  # Unlike NCCL's, gloo's all-gather raises the version of the whole buffer.
        gather = param_and_grad_buffer.dist_all_gather_func
        monkeypatch.setattr(
            param_and_grad_buffer,
            "dist_all_gather_func",
            lambda whole, *args, **kwargs: gather(whole.data, *args, **kwargs),
        )
    model, calls = make_model(**MOE, **FP8["delayed"], **fields), []
    trainer = Trainer(model, microbatches=3, **settings)
    note(weight_cast, "cast"), note(weight_cast, "cast_stack"), note(weight_snapshot, "checksums")
    trainer.train(3)
    # Each step: attention's two weights in both layers, two each in the dense MLP and the shared
    # expert, and the experts' two stacks.
    assert Counter(calls) == {"cast": 3 * 8, "cast_stack": 3 * 2}


@pytest.mark.parametrize(
    ("first", "then"),
    [("bf16", "delayed"), ("delayed", "bf16"), ("tensorwise", "blockwise")],
)
@pytest.mark.parametrize("ends_in_bf16", [False, True])
def test_a_change_of_the_configs_recipe_is_followed(first, then, ends_in_bf16):
    fields = dict(MOE, first_last_layers_bf16=ends_in_bf16, num_layers_at_end_in_bf16=0)
    changed, built = (make_model(**fields, **PRECISIONS[name]) for name in (first, then))
    vars(changed.config).update({"fp8": None, **PRECISIONS[then]})
    assert torch.equal(score(changed, [0]), score(built, [0]))
    assert_same_training(Trainer(changed), Trainer(built))


def test_turning_fp8_off_for_a_while_loses_nothing():
    toggled, plain = (Trainer(make_model(**LLAMA, **FP8["delayed"])) for _ in range(2))
    assert_same_training(toggled, plain, steps=2)
    toggled.model.config.fp8 = None
    bf16 = make_model(**LLAMA)
    bf16.load_state_dict(toggled.model.state_dict())
    assert torch.equal(score(toggled.model, [0]), score(bf16, [0]))
    toggled.model.config.fp8 = "hybrid"
    assert_same_training(toggled, plain, steps=2)


def test_a_backward_pass_keeps_the_recipe_of_its_forward_pass():
    changed, plain = (make_model(**LLAMA, **FP8["blockwise"]) for _ in range(2))
    losses = [token_losses(model, batch(0)).mean() for model in (changed, plain)]
    changed.config.fp8 = None
    score(changed, [1])
    sum(losses).backward()
    for one, other in zip(changed.parameters(), plain.parameters(), strict=True):
        assert torch.equal(one.grad, other.grad)


@pytest.mark.parametrize(
    ("fields", "change", "message"),
    [
        (dict(fp8_param=True), dict(fp8=None), "changed after .* fp8_param"),
        ({}, dict(fp8_recipe="mxfp8"), "fp8_recipe='mxfp8'"),
    ],
)
def test_a_change_that_cannot_be_followed_is_refused(fields, change, message):
    model = make_model(**LLAMA, **FP8["tensorwise"], **fields)
    vars(model.config).update(change)
    with pytest.raises(ValueError, match=message):
        score(model, [0])


@pytest.mark.parametrize("fast", [False, True])
def test_the_forward_pass_accumulates_precisely_unless_told_otherwise(fast, monkeypatch):
    from te_backend.ops import gemm

    start_megatron(**({"fast_forward": True} if fast else {}))
    model, asked, original = make_model(**LLAMA, **FP8["tensorwise"]), set(), gemm.gemm

    def note(a, *args, **kwargs):
        if not isinstance(a, torch.Tensor):
            asked.add(kwargs["fast_accumulation"])
        return original(a, *args, **kwargs)

    monkeypatch.setattr(gemm, "gemm", note)
    token_losses(model, batch(0))
    assert asked == {fast}
