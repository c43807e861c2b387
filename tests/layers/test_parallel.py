import copy
import dataclasses
import functools
import time
from itertools import product

import pytest
import torch
import torch.distributed as dist
from support.numerics import RECIPES, error
from support.ranks import run_ranks
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from te_backend import ColumnParallelLinear, Linear, NormLinear, RowParallelLinear, begin_step
from te_backend.fp8.delayed import share_recorded

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def results(kind, recipe, sequence_parallel, split):
    """This rank's part of the output and of each gradient, of a column and a row layer."""
    torch.manual_seed(0)
    rank, axes = dist.get_rank(), {"0.weight": 0, "0.bias": 0, "1.weight": 1}

    def build(**settings):
        settings.update(recipe=RECIPES.get(recipe), device=DEVICE)
        return nn.Sequential(kind(128, 256, **settings), RowParallelLinear(256, 128, **settings))

    def share(name, tensor):
        return tensor.chunk(2, axes[name])[rank] if name in axes else tensor

    def tokens(tensor):
        return tensor.chunk(2)[rank] if sequence_parallel else tensor

    model, (x, grad) = build(), torch.randn(2, 64, 2, 128, device=DEVICE)
    nn.init.normal_(model[1].bias)
    if split:
        state = {name: share(name, tensor) for name, tensor in model.state_dict().items()}
        model = build(group=dist.group.WORLD, sequence_parallel=sequence_parallel)
        model.load_state_dict(state)
        x, grad = tokens(x), tokens(grad)
    output = model(x.requires_grad_())
    output.backward(grad)
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    if not split:
        return [tokens(output), tokens(x.grad), *(share(*item) for item in grads.items())]
    for name in grads:
        if sequence_parallel and name not in axes:
            dist.all_reduce(grads[name])
    return [output, x.grad, *grads.values()]


def compare_every_split():
    with pytest.raises(ValueError, match="multiple of 2"):
        ColumnParallelLinear(4, 5, group=dist.group.WORLD)
    with pytest.raises(ValueError, match="pad the sequence"):
        RowParallelLinear(4, 4, group=dist.group.WORLD, sequence_parallel=True)(torch.ones(3, 2))
    cases = list(product((ColumnParallelLinear, NormLinear), (None, *RECIPES), (False, True)))
    for kind, recipe, sequence_parallel in cases:
        exact = results(kind, None, sequence_parallel, split=False)
        whole, split = (results(kind, recipe, sequence_parallel, split) for split in (False, True))
        for ours, theirs, wanted in zip(split, whole, exact, strict=True):
            if recipe in (None, "blockwise"):  # shards end on block borders, so they cast alike
                assert error(ours, theirs) < (5e-3 if recipe else 1e-5)
            else:  # a shard has its own amax, so it rounds differently, but as accurately
                assert error(ours, wanted) < 1.3 * error(theirs, wanted) + 1e-5
    return len(cases)


def test_two_ranks_match_one():
    assert run_ranks(2, compare_every_split) == [16, 16]


def amax_with_a_skipping_slow_rank():
    settings = dict(recipe=RECIPES["delayed"], amax_group=dist.group.WORLD, device=DEVICE)
    model, rank = nn.ModuleList(Linear(1, 1, **settings) for _ in range(2)), dist.get_rank()
    begin_step(model)
    for layer in model[: 2 - rank]:
        layer(torch.tensor([[3.0 + rank]], device=DEVICE))
    time.sleep(0.5 * rank)
    begin_step(model)
    return [layer.core.histories[0].expected.item() for layer in model]


def shared_while_parked():
    layer = Linear(1, 1, recipe=RECIPES["delayed"], amax_group=dist.group.WORLD, device=DEVICE)
    begin_step(layer)
    layer(torch.tensor([[3.0 + dist.get_rank()]], device=DEVICE))
    share_recorded(layer.cpu().core.histories)
    return layer.core.histories[0].recorded.item()


def test_a_model_parked_on_the_cpu_shares_its_amax_for_a_save():
    assert run_ranks(2, shared_while_parked) == [4, 4]


def test_amax_is_the_maximum_over_the_group():
    assert run_ranks(2, amax_with_a_skipping_slow_rank) == [[4, 3], [4, 3]]


@dataclasses.dataclass
class Outputs:
    values: torch.Tensor


class Boxed(nn.Sequential):
    def forward(self, x):
        return Outputs(super().forward(x))


def score_alone_between_steps(averaging, update):
    """Each rank has its own data, and does some things by itself."""
    torch.manual_seed(0)
    settings = dict(recipe=RECIPES["delayed"], amax_group=dist.group.WORLD, device=DEVICE)
    model, rank = Boxed(*(Linear(16, 16, **settings) for _ in range(2))), dist.get_rank()
    run = nn.parallel.DistributedDataParallel(model) if averaging == "ddp" else model
    parameters = [*model.parameters()]
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    if update == "zero":
        optimizer = ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.1)
    masters = [parameter.detach().clone() for parameter in parameters]
    if update == "masters":
        optimizer = torch.optim.SGD(masters, lr=0.1)
    unrelated = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1)

    def gradients(x, scores):
        output = run(x).values
        assert scores is None or torch.equal(output, scores), (averaging, update)
        loss = output.square().mean()
        if rank == 0:
            unrelated.step()
            torch.autograd.grad(loss, parameters, retain_graph=True)
        else:
            loss = loss + run(x / 2).values.mean()
        loss.backward()
        for parameter in parameters if averaging == "by-hand" else ():
            dist.all_reduce(parameter.grad.div_(2))

    for step in range(4):
        x = torch.randn(8, 16, device=DEVICE) * (1 + step + 2.3 * rank)
        with torch.no_grad():
            scores = model.eval()(x).values if rank == step % 2 else None
        begin_step(model.train())
        model.zero_grad()
        if update == "closure":
            optimizer.step(functools.partial(gradients, x, scores))
            continue
        gradients(x, scores)
        for master, parameter in zip(masters, parameters, strict=True):
            master.grad = parameter.grad
        if update in ("sgd", "zero", "masters") or (update == "broadcast" and rank == 0):
            optimizer.step()
        for master, parameter in zip(masters, parameters, strict=True):
            if update == "masters":
                parameter.data.copy_(master)
            elif update == "by-hand":
                parameter.data.sub_(parameter.grad, alpha=0.1)
            elif update == "broadcast":
                dist.broadcast(parameter.data, 0)


def score_in_every_loop():
    loops = [("ddp", update) for update in ("sgd", "closure", "by-hand", "broadcast")]
    loops += [("by-hand", update) for update in ("sgd", "closure", "zero", "by-hand", "masters")]
    for loop in loops:
        score_alone_between_steps(*loop)
    for kind in ("trained", "frozen"):
        score_where_backward_ends_too_late_or_never_comes(kind)
    return len(loops)


def test_a_data_parallel_rank_scores_alone_as_it_will_train():
    assert run_ranks(2, score_in_every_loop) == [9, 9]


def score_where_backward_ends_too_late_or_never_comes(kind):
    torch.manual_seed(0)
    settings = dict(recipe=RECIPES["delayed"], amax_group=dist.group.WORLD, device=DEVICE)
    layers = [Linear(16, 16, **settings).requires_grad_(kind != "frozen") for _ in range(2)]
    model, rank = nn.Sequential(*layers, nn.Linear(16, 4, device=DEVICE)), dist.get_rank()
    learners = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def average(parameter):
        dist.all_reduce(parameter.grad)
        time.sleep(0.02 * rank)

    for parameter in learners:
        parameter.register_post_accumulate_grad_hook(average)
    for step in range(3):
        x = torch.randn(8, 16, device=DEVICE) * (1 + step + 2.3 * rank)
        with torch.no_grad():
            scores = model.eval()(x) if rank == 0 else None
        begin_step(model.train())
        (output := model(x)).square().mean().backward()
        assert scores is None or torch.equal(output, scores), (kind, step)
        for parameter in learners:
            parameter.data.sub_(parameter.grad, alpha=0.01)
    assert torch.equal(
        copy.deepcopy(model, {id(dist.group.WORLD): dist.group.WORLD})[0].weight, layers[0].weight
    )


def save_alone_in_a_loop_without_an_optimizer():
    """Returns this step's amax in the first rank's checkpoints, and the growth of the store."""
    layer = Linear(1, 1, recipe=RECIPES["delayed"], amax_group=dist.group.WORLD, device=DEVICE)
    rank, saved, keys = dist.get_rank(), [], []
    for step in range(4):
        begin_step(layer), begin_step(layer)
        for size in range(1 + rank):
            layer(torch.tensor([[3.0 + 2 * size - step]], device=DEVICE)).backward()
        dist.all_reduce(layer.weight.grad)
        layer.weight.data.sub_(layer.weight.grad, alpha=0.01)
        if rank == 0:
            saved.append(layer.state_dict()["amax_history_v1"][0, 0].item())
        keys.append(dist.group.WORLD.get_group_store().num_keys())
        dist.barrier()
    return saved, keys[-1] - keys[1]


def test_one_rank_saves_the_groups_amax_though_the_ranks_never_met_for_it():
    assert run_ranks(2, save_alone_in_a_loop_without_an_optimizer) == [([5, 4, 3, 2], 0), ([], 0)]


def shards_under_one_seed():
    torch.manual_seed(0)
    kinds = (ColumnParallelLinear, RowParallelLinear, NormLinear)
    layers = [kind(16, 16, group=dist.group.WORLD, device=DEVICE) for kind in kinds]
    return [layer.weight.detach() for layer in (*layers, Linear(16, 16, device=DEVICE))]


def test_one_seed_gives_different_shards_and_the_same_whole_layers():
    first, second = run_ranks(2, shards_under_one_seed)
    assert [*map(torch.equal, first, second)] == [False, False, False, True]
