"""Gives a Megatron linear layer its overlapped routes. Buffers are registered at first use."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from megatron_plugin.config import options
from megatron_plugin.config.overlap_settings import schedules_for
from megatron_plugin.runtime.log import notice
from te_backend.layers.dense.comm_autotuning import AutotuningComm, Timing
from te_backend.parallel.tensor.bootstrap import prepare_bootstrap
from te_backend.parallel.tensor.userbuffers_comm import UserbuffersKey, userbuffers_comms


def overlap_communication(layer: Any, name: str | None) -> None:
    """`name` is Megatron's `tp_comm_buffer_name`."""
    config, core, chosen = layer.config, layer.core, options.selected()
    if not config.tp_comm_overlap or layer._split is None or layer.explicit_expert_comm:
        return
    if core.gathered_shards == core.scattered_shards == 1:
        notice("tp_comm_overlap has nothing to hide, because there is one tensor-parallel rank")
        return
    schedules = schedules_for(config, name)
    if not any(schedules):
        return
    link = UserbuffersKey(
        layer.tp_group, config.tp_comm_bootstrap_backend, chosen.overlap_timeout_seconds
    )
    core.comms = userbuffers_comms(link, schedules)
    transport = "peer-mapped GPU memory" if torch.cuda.is_available() else "shared host memory"
    notice(f"tensor-parallel communication overlaps the GEMMs, through {transport}")
    if chosen.overlap_auto:
        core.comms = core.comms._replace(
            forward=AutotuningComm(layer, link, schedules, partial(_report, name))
        )


def build_block(original: Callable[..., None], block: Any, *args: Any, **kwargs: Any) -> None:
    original(block, *args, **kwargs)
    if block.config.tp_comm_overlap:
        prepare_bootstrap(block.config.tp_comm_bootstrap_backend)


def _report(name: str | None, timings: dict[str, Timing]) -> None:
    for site, (plain, overlapped) in timings.items():
        choice = "overlaps" if overlapped <= plain else "does not overlap"
        notice(
            f"{name} {site.replace('_', ' ')} {choice}: its pass takes {overlapped * 1e3:.3f} ms "
            f"with overlap, and {plain * 1e3:.3f} ms without"
        )
