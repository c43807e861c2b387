"""Makes a linear layer overlap its communication. Userbuffers are registered at first use."""

from functools import partial

import torch
from megatron.core.transformer import TransformerConfig
from torch.distributed import ProcessGroup

from megatron_plugin.config import options
from megatron_plugin.config.overlap_settings import schedules_for
from megatron_plugin.runtime.log import notice
from te_backend import Linear
from te_backend.layers.dense.comm_autotuning import AutotuningComm, Timing
from te_backend.parallel.tensor.userbuffers_comm import UserbuffersKey, userbuffers_comms

_COLLECTIVES = {
    "forward": "forward collective",
    "backward_gather": "backward all-gather",
    "backward_sum": "backward reduce-scatter",
}


def overlap_communication(
    layer: Linear, config: TransformerConfig, group: ProcessGroup | None, name: str | None
) -> None:
    """`name` is Megatron's `tp_comm_buffer_name`."""
    core, chosen = layer.core, options.selected()
    if not config.tp_comm_overlap:
        return
    if group is None or core.gathered_shards == core.scattered_shards == 1:
        notice("tp_comm_overlap has nothing to hide, because there is one tensor-parallel rank")
        return
    schedules = schedules_for(config, name)
    if not any(schedules):
        return
    key = UserbuffersKey(group, config.tp_comm_bootstrap_backend, chosen.overlap_timeout_seconds)
    core.comms = userbuffers_comms(key, schedules)
    transport = "peer-mapped GPU memory" if torch.cuda.is_available() else "shared host memory"
    notice(f"tensor-parallel communication overlaps the GEMMs, through {transport}")
    if chosen.overlap_auto:
        forward = AutotuningComm(layer, key, schedules, partial(_report, name))
        core.comms = core.comms._replace(forward=forward)


def _report(name: str | None, timings: dict[str, Timing]) -> None:
    for site, (plain, overlapped) in timings.items():
        choice = "overlaps" if overlapped <= plain else "does not overlap"
        notice(
            f"{name} {_COLLECTIVES[site]} {choice}: its pass takes {overlapped * 1e3:.3f} ms "
            f"with overlap, and {plain * 1e3:.3f} ms without"
        )
