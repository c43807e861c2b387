"""One rank of the check's training, on Transformer Engine and a Megatron that is not patched.

beside_te.py starts it, with its orders as one argument in JSON.
"""

import ctypes
import importlib
import json
import os
import signal
import sys
from argparse import Namespace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_plugin.cli.check import model
from megatron_plugin.cli.check.apex_wgrad import provide_apex_wgrad
from megatron_plugin.cli.check.session import connect

PR_SET_PDEATHSIG = 1
# Megatron's flags turn these on by default. Our layers fuse without them.
FUSIONS = dict(bias_activation_fusion=True, bias_dropout_fusion=True)


def main() -> None:
    order = Namespace(**json.loads(sys.argv[1]))
    _die_with(order.parent)
    device, patience = torch.device(order.device), timedelta(seconds=order.timeout)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    version = load_te()
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    store = dist.PrefixStore(order.name, connect(order.rank, order.size, patience, may_serve=False))
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=order.rank, world_size=order.size, timeout=patience
    )
    model.form_groups(order.tp, order.timeout)
    if order.bootstrap == "mpi":  # No launcher knows of this process.
        order.bootstrap = "nccl"
    if order.overlap:
        start_userbuffers(order)
    config = model.configure(order, device, order.overlap, **FUSIONS)
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=True)
    run = model.train(model.build(config, spec, order, device), order, device)
    Path(order.result).write_text(json.dumps({**run, "te_version": version}))

    # Nobody leaves while a peer may need it. An orderly exit could then only hang.
    store.set(f"done/{order.rank}", "")
    store.wait([f"done/{rank}" for rank in range(order.size)])
    os._exit(0)


def load_te() -> str:
    """Returns its version."""
    provide_apex_wgrad()
    return str(importlib.import_module("transformer_engine").__version__)


def start_userbuffers(order: Namespace) -> None:
    """With TE's default schedules, as Megatron's trainer starts them."""
    base = importlib.import_module("transformer_engine.pytorch.module.base")
    is_fp8 = order.recipe != "bf16"
    precision: dict[str, object] = {"use_fp8": is_fp8}
    if modes := getattr(base, "UserBufferQuantizationMode", None):
        precision = {"quantization_modes": [modes.FP8 if is_fp8 else modes.NONE]}
    shape = [order.tokens, order.hidden_size]
    base.initialize_ub(shape, order.tp, bootstrap_backend=order.bootstrap, **precision)


def _die_with(parent: int) -> None:
    """The check may exit at any moment, and must leave nothing on the GPU."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        sys.exit("the check has ended")


if __name__ == "__main__":
    main()
