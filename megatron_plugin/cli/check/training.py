"""A few Megatron steps without overlap and with it, and the time of each site."""

import dataclasses
import enum
import gc
import math
import warnings
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist

import megatron_plugin
from megatron_plugin.cli.check import model
from megatron_plugin.cli.check.outcome import Outcome, within
from megatron_plugin.cli.check.schedules import unless_fallen_back
from megatron_plugin.config import options
from megatron_plugin.config.overlap_settings import schedules_for
from te_backend.layers.dense.comm_autotuning import time_sites
from te_backend.ops.gemm_plan import restart_tuning
from te_backend.parallel.tensor.userbuffers_comm import UserbuffersComm, UserbuffersKey

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel

    from megatron_plugin.modules.linear import MegatronLinear

BOUNDS = {"loss": 1e-2, "gradient_norm": 5e-2}  # relative, in every step
SITES = {
    "qkv": "self_attention.linear_qkv",
    "proj": "self_attention.linear_proj",
    "fc1": "mlp.linear_fc1",
    "fc2": "mlp.linear_fc2",
}


class Overlap(enum.Enum):
    NONE = enum.auto()
    TENSOR = enum.auto()  # `tp_comm_overlap`
    DATA = enum.auto()  # DDP's, of both gradients and parameters


class Training:
    def __init__(self, flags: Namespace, device: torch.device, timeout: int) -> None:
        self._flags, self._device, self._timeout = flags, device, timeout
        self.runs: dict[Overlap, dict[str, Any]] = {}
        self._model: GPTModel | None = None

    def start(self) -> Outcome:
        # Of Megatron's deprecations, which whoever runs the check can do nothing about.
        warnings.filterwarnings("ignore", module="megatron")
        megatron_plugin.enable()
        ours: dict[str, Any] = dict(overlap_auto=False, overlap_timeout_seconds=self._timeout)
        ours |= dict(statistics=(), dumps=(), interventions=())  # those are of a job's own model
        options.select(dataclasses.replace(options.selected(), **ours))
        from megatron.core import parallel_state

        model.form_groups(self._flags.tp, self._timeout)
        self._group = parallel_state.get_tensor_model_parallel_group()
        self._link = UserbuffersKey(self._group, self._flags.bootstrap, self._timeout)
        replicas = parallel_state.get_data_parallel_world_size()
        return Outcome("passed", f"tensor-parallel size {self._flags.tp}, data-parallel {replicas}")

    def free_model(self) -> None:
        self._model = None
        gc.collect()
        torch.cuda.empty_cache()

    def train(self, overlap: Overlap) -> Outcome:
        self.free_model()
        # A job tunes its GEMMs at once. Here, the earlier checks' shapes have used that allowance.
        restart_tuning()
        flags, device = self._flags, self._device
        config = model.configure(flags, device, overlap is Overlap.TENSOR)
        self._model = model.build(config, megatron_plugin.get_gpt_layer_spec(config), flags, device)
        self.runs[overlap] = run = model.train(self._model, flags, device, overlap is Overlap.DATA)
        if problem := model.why_unsound(run):
            return Outcome("failed", problem, run)
        first, *_, last = run["loss"]
        detail = f"loss {first:.4f} to {last:.4f}, {run['step_seconds'] * 1e3:.1f} ms a step"
        if overlap is not Overlap.TENSOR:
            return Outcome("passed", detail, run)
        routes = [route for site in SITES for route in self._layer(site).core.comms]
        if not any(isinstance(route, UserbuffersComm) for route in routes):
            return Outcome("failed", "tp_comm_overlap overlaps no layer's communication", run)
        return unless_fallen_back(Outcome("passed", detail, run), self._link)

    def compare(self, figure: str) -> Outcome:
        return unless_fallen_back(self._compared(Overlap.TENSOR, figure), self._link)

    def overlap_ddp(self) -> Outcome:
        trained = self.train(Overlap.DATA)
        for outcome in (trained, *(self._compared(Overlap.DATA, figure) for figure in BOUNDS)):
            if outcome.status == "failed":
                return outcome
        plain = self.runs[Overlap.NONE]["step_seconds"]
        return dataclasses.replace(trained, detail=f"{trained.detail}, {plain * 1e3:.1f} without")

    def _compared(self, overlap: Overlap, figure: str) -> Outcome:
        pairs = zip(self.runs[Overlap.NONE][figure], self.runs[overlap][figure], strict=True)
        errors = [abs(ours / plain - 1) if plain else math.nan for plain, ours in pairs]
        return within(errors, BOUNDS[figure])

    def time_step(self) -> Outcome:
        runs = self.runs[Overlap.NONE], self.runs[Overlap.TENSOR]
        return self._timed({"step": [run["step_seconds"] for run in runs]})

    def time_layer(self, site: str) -> Outcome:
        restart_tuning()
        schedules = schedules_for(self._layer(site).config, site)
        return self._timed(time_sites(self._layer(site), self._link, schedules, self._flags.tokens))

    def _timed(self, timings: Mapping[str, Sequence[float]]) -> Outcome:
        """The table shows the slowest group's times; the figures are this rank's own."""
        slowest = torch.tensor(list(timings.values()), device=self._device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        lines = [
            f"{name:15} {plain * 1e3:8.3f} ms plain, {ours * 1e3:8.3f} ms overlapped, "
            f"{plain / ours:.2f}x"
            for name, (plain, ours) in zip(timings, slowest.tolist(), strict=True)
        ]
        keys = ("plain_seconds", "overlapped_seconds")
        figures: dict[str, object] = {
            name: dict(zip(keys, pair, strict=True)) for name, pair in timings.items()
        }
        return unless_fallen_back(Outcome("measured", "\n".join(lines), figures), self._link)

    def _layer(self, site: str) -> "MegatronLinear":
        assert self._model is not None
        return cast("MegatronLinear", self._model.get_submodule(f"decoder.layers.0.{SITES[site]}"))
