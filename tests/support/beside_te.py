"""A program that trains several models, and writes down its losses and each of Transformer Engine's
functions that ran. Its arguments are that file, and "stock" to leave te-backend alone."""

import contextlib
import os
import sys
import threading
from pathlib import Path

import megatron.core  # noqa: F401  (TE comes with it, before the backend is enabled)
import torch
import torch.distributed as dist

from support import models
from support.models import FP8, GPT, LLAMA, MLA, Trainer, make_model

EXPERTS = dict(num_moe_experts=4, moe_permute_fusion=True, moe_router_fusion=True)
EXPERTS |= dict(moe_shared_expert_intermediate_size=64, moe_aux_loss_coeff=0.01)
JOBS = {
    "dense": dict(GPT, **FP8["delayed"], tied=True, hidden_dropout=0.1, use_te_rng_tracker=True),
    "experts": dict(LLAMA, **FP8["tensorwise"], **EXPERTS, moe_router_dtype="fp32"),
    "latent": dict(MLA, **FP8["blockwise"], mtp_num_layers=1),
    "hybrid": dict(LLAMA, **FP8["tensorwise"], **EXPERTS, pattern="*E"),
    "recompute": dict(
        LLAMA, **FP8["tensorwise"], recompute_granularity="selective", recompute_modules=["mlp"]
    ),
    "offload": dict(
        LLAMA, cpu_offloading=True, cpu_offloading_num_layers=1, min_offloaded_tensor_size=1024
    ),
}
GRAPHS = dict(LLAMA, **FP8["delayed"], cuda_graph_impl="local", use_cpu_initialization=False)


@contextlib.contextmanager
def calls_into_te():
    calls = set()

    def note(frame, event, function):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("transformer_engine"):
            calls.add(f"{frame.f_code.co_qualname} from {frame.f_back.f_code.co_qualname}")
        elif event == "c_call" and (function.__module__ or "").startswith("transformer_engine"):
            calls.add(function.__name__)

    threading.setprofile(note)
    sys.setprofile(note)
    with torch.autograd.set_multithreading_enabled(False):  # or backward would go unseen
        yield calls
    sys.setprofile(None)


def stock_layer(config):
    """One layer's spec, which leaves the final norm to Megatron."""
    return models.local_spec(config).layer_specs[0]


def ours(folder):
    models.start_megatron(graphs=torch.cuda.is_available())
    import megatron_plugin

    _ = megatron_plugin.hybrid_stack_spec  # Imports may run TE's code, but training may not.

    losses = {}
    with calls_into_te() as calls:
        for name, fields in (
            JOBS | ({"graphs": GRAPHS} if models.DEVICE == "cuda" else {})
        ).items():
            model = models.load(models.save(make_model(**fields), folder / name), folder / name)
            losses[name] = Trainer(model, use_distributed_optimizer=name == "dense").train(3)
        losses["local"] = Trainer(make_model(stock_layer, **models.STOCK)).train(3)
    return dict(losses=losses, calls=sorted(calls))


def stock():
    from megatron.core import parallel_state

    from support.real_te import te_spec

    parallel_state.initialize_model_parallel()
    models.start_megatron.graphs = False
    fields = dict(JOBS["experts"], gradient_accumulation_fusion=False, deterministic_mode=False)
    with calls_into_te() as calls:
        losses = Trainer(make_model(te_spec, **fields)).train(1)
    assert not {"te_backend", "megatron_plugin.patches"} & {*sys.modules}
    return dict(losses=losses, calls=sorted(calls))


if __name__ == "__main__":
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    path = Path(sys.argv[1])
    path.parent.mkdir()
    torch.save(stock() if sys.argv[2:] == ["stock"] else ours(path.parent), path)
    os._exit(0)  # NCCL waits for ever to shut down while a captured graph lives
