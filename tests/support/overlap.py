"""What the overlap tests share: small sequence-parallel models, and ways to disturb them."""

import contextlib
import random
import time
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from support.numerics import RECIPES
from te_backend import NormLinear, RowParallelLinear, TensorwiseScaling, begin_step
from te_backend.layers.dense import fused_blocks
from te_backend.ops.activation import Activation, Function
from te_backend.ops.gemm import BoundGemm
from te_backend.parallel.tensor.schedule import Schedule, Schedules
from te_backend.parallel.tensor.userbuffers import Userbuffers
from te_backend.parallel.tensor.userbuffers_comm import userbuffers_comms

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
RING, PAIRS, BULK = Schedule(), Schedule(aggregate=True), Schedule("bulk")
PIPELINE = Schedule("pipeline", num_splits=3)
PLANS = {  # the column layer's schedules, and the row layer's
    "default": (Schedules(RING, BULK, BULK), Schedules(RING, RING)),
    "pairs": (Schedules(PAIRS, None, PAIRS), Schedules(PAIRS, PAIRS)),
    "pipeline": (Schedules(RING, BULK, PIPELINE), Schedules(PIPELINE, None)),
}
PRECISIONS = {"bf16": None, **RECIPES, "plain wgrad": TensorwiseScaling(fp8_wgrad=False)}


class Mlp(nn.Module):
    def __init__(self, width, inner, fused, **settings):
        super().__init__()
        self.up = NormLinear(width, inner, **settings)
        self.down = RowParallelLinear(inner, width, **settings)
        self.fused = fused

    def forward(self, x):
        if self.fused:
            return x + fused_blocks.mlp(self.up, Activation(Function.GELU), self.down, x)
        return x + self.down(F.gelu(self.up(x)))


def make_model(group, precision="bf16", key=None, plan="default", depth=1, width=128, fused=True):
    """Without a `key`, it takes plain collectives."""
    torch.manual_seed(group.rank())
    settings = dict(group=group, sequence_parallel=True, amax_group=group, deterministic=True)
    settings.update(recipe=PRECISIONS[precision], device=DEVICE, dtype=torch.bfloat16)
    model = nn.Sequential(
        *(Mlp(width, 128 * group.size(), fused, **settings) for _ in range(depth))
    )
    for block in model if key else ():
        for layer, schedules in zip((block.up, block.down), PLANS[plan], strict=True):
            layer.core.comms = userbuffers_comms(key, schedules)
    return model


def shards(model, tokens, seed=0):
    """This rank's share of an input and of an output gradient. Rank 1 has the largest values."""
    group = model[0].up.core.input_group
    generator = torch.Generator().manual_seed(1000 * seed + group.rank())
    values = torch.randn(2, tokens // group.size(), model[0].up.in_features, generator=generator)
    return (values * (3 if group.rank() == 1 else 1)).to(DEVICE, torch.bfloat16)


def step(model, tokens, seed=0, microbatches=1):
    """Outputs and all gradients. Every forward pass comes before the first backward pass."""
    model.zero_grad()
    begin_step(model)
    data = [shards(model, tokens, seed + index) for index in range(microbatches)]
    inputs = [x.detach().requires_grad_() for x, _ in data]
    outputs = [model(x) for x in inputs]
    for output, (_, grad) in zip(outputs, data, strict=True):
        output.backward(grad)
    learnt = [p for p in model.parameters() if p.requires_grad]
    return [*(y.detach() for y in outputs), *(tensor.grad for tensor in (*inputs, *learnt))]


def exact_step(model, tokens, microbatches):
    """What `step` should give, from torch's own layers in FP64 on every rank's weights."""
    group = model[0].up.core.input_group
    everybody = [None] * group.size()
    dist.all_gather_object(
        everybody, {k: v.detach().cpu() for k, v in model.named_parameters()}, group
    )
    shares = [{k: v.double().requires_grad_() for k, v in state.items()} for state in everybody]
    data = [shards(model, tokens, seed).double().cpu() for seed in range(microbatches)]
    inputs, outputs, own = [x.clone().requires_grad_() for x, _ in data], [], shares[group.rank()]
    for x, (_, grad) in zip(inputs, data, strict=True):
        for depth in range(len(model)):
            norm = own[f"{depth}.up.layer_norm_weight"], own[f"{depth}.up.layer_norm_bias"]
            y = F.layer_norm(x, x.shape[-1:], *norm)
            x = x + own[f"{depth}.down.bias"]
            for share in shares:
                hidden = F.linear(y, share[f"{depth}.up.weight"], share[f"{depth}.up.bias"])
                x = x + F.linear(F.gelu(hidden), share[f"{depth}.down.weight"])
        x.backward(grad)
        outputs.append(x.detach())
    for name in own:  # a split weight learns from every rank's tokens
        for share in shares if "norm" not in name and "down.bias" not in name else ():
            total = share[name].grad.to(DEVICE)
            dist.all_reduce(total, group=group)
            share[name].grad = total.cpu()
    return [*outputs, *(tensor.grad for tensor in (*inputs, *own.values()))]


@contextlib.contextmanager
def no_plain_collectives():
    refuse = mock.Mock(side_effect=AssertionError("a plain collective ran"))
    with mock.patch.multiple(dist, all_gather_into_tensor=refuse, reduce_scatter_tensor=refuse):
        yield


@contextlib.contextmanager
def random_delays(chance, longest):
    """Holds up single puts, signals and GEMMs, on the host or on their stream."""
    dice = random.Random(dist.get_rank())

    def delayed(method):
        def call(self, *args):
            if dice.random() < chance:
                seconds = dice.random() * longest
                if DEVICE.type == "cuda" and dice.random() < 0.7:
                    stream = None
                    if isinstance(self, Userbuffers):
                        stream = dice.choice((self.streams.puts, self.streams.flags))
                    with torch.cuda.stream(stream):
                        torch.cuda._sleep(int(seconds * 2e9))
                else:
                    time.sleep(seconds)
            return method(self, *args)

        return call

    methods = {name: delayed(getattr(Userbuffers, name)) for name in ("open", "put", "hand_over")}
    with (
        mock.patch.multiple(Userbuffers, **methods),
        mock.patch.object(BoundGemm, "of", delayed(BoundGemm.of)),
    ):
        yield
