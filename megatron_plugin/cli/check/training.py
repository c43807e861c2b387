"""A few Megatron steps without overlap and with it, and the time of each site."""

import dataclasses
import enum
import gc
import math
import statistics
import time
import warnings
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

import megatron_plugin
from megatron_plugin.cli.check.outcome import Outcome, within
from megatron_plugin.cli.check.schedules import unless_fallen_back
from megatron_plugin.config import options
from megatron_plugin.config.overlap_settings import schedules_for
from te_backend.layers.dense.comm_autotuning import time_sites
from te_backend.parallel.tensor.userbuffers_comm import UserbuffersComm, UserbuffersKey

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel

LAYERS, VOCABULARY, MICROBATCHES = 2, 1024, 2
STEPS, WARM_UP = 6, 3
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
        self._runs: dict[Overlap, dict[str, Any]] = {}
        self._model: Any = None

    def start(self) -> Outcome:
        # Of Megatron's deprecations, which whoever runs the check can do nothing about.
        warnings.filterwarnings("ignore", module="megatron")
        megatron_plugin.enable()
        ours: dict[str, Any] = dict(overlap_auto=False, overlap_timeout_seconds=self._timeout)
        ours |= dict(statistics=(), dumps=(), interventions=())  # those are of a job's own model
        options.select(dataclasses.replace(options.selected(), **ours))
        from megatron.core import parallel_state

        parallel_state.initialize_model_parallel(
            self._flags.tp,
            expert_model_parallel_size=self._flags.tp,
            expert_tensor_parallel_size=1,
            distributed_timeout_minutes=math.ceil(self._timeout / 60),
            create_gloo_process_groups=False,
        )
        self._group = parallel_state.get_tensor_model_parallel_group()
        self._link = UserbuffersKey(self._group, self._flags.bootstrap, self._timeout)
        self._replica = parallel_state.get_data_parallel_rank()
        replicas = parallel_state.get_data_parallel_world_size()
        return Outcome("passed", f"tensor-parallel size {self._flags.tp}, data-parallel {replicas}")

    def train(self, overlap: Overlap) -> Outcome:
        self._model = None
        gc.collect()  # of the earlier model
        torch.cuda.empty_cache()
        self._model = self._build(overlap is Overlap.TENSOR)
        self._runs[overlap] = run = self._steps(overlap is Overlap.DATA)
        (first, *_, last), norms = run["loss"], run["gradient_norm"]
        if not all(math.isfinite(value) and value > 0 for value in (*run["loss"], *norms)):
            return Outcome("failed", f"losses {run['loss']}, gradient norms {norms}", run)
        detail = f"loss {first:.4f} to {last:.4f}, {run['step_seconds'] * 1e3:.1f} ms a step"
        if overlap is not Overlap.TENSOR:
            return Outcome("passed", detail, run)
        routes = [route for site in SITES for route in self._layer(site).core.comms]
        if not any(isinstance(route, UserbuffersComm) for route in routes):
            return Outcome("failed", "tp_comm_overlap gave no layer an overlapped route", run)
        return unless_fallen_back(Outcome("passed", detail, run), self._link)

    def compare(self, figure: str) -> Outcome:
        return unless_fallen_back(self._compared(Overlap.TENSOR, figure), self._link)

    def overlap_ddp(self) -> Outcome:
        trained = self.train(Overlap.DATA)
        for outcome in (trained, *(self._compared(Overlap.DATA, figure) for figure in BOUNDS)):
            if outcome.status == "failed":
                return outcome
        plain = self._runs[Overlap.NONE]["step_seconds"]
        return dataclasses.replace(trained, detail=f"{trained.detail}, {plain * 1e3:.1f} without")

    def _compared(self, overlap: Overlap, figure: str) -> Outcome:
        pairs = zip(self._runs[Overlap.NONE][figure], self._runs[overlap][figure], strict=True)
        errors = [abs(ours / plain - 1) if plain else math.nan for plain, ours in pairs]
        return within(errors, BOUNDS[figure])

    def time_step(self) -> Outcome:
        runs = self._runs[Overlap.NONE], self._runs[Overlap.TENSOR]
        return self._timed({"step": [run["step_seconds"] for run in runs]})

    def time_layer(self, site: str) -> Outcome:
        schedules = schedules_for(self._model.config, site)
        return self._timed(time_sites(self._layer(site), self._link, schedules, self._flags.tokens))

    def _timed(self, timings: dict[str, Any]) -> Outcome:
        """The table shows the slowest group's times; the figures are this rank's own."""
        slowest = torch.tensor(list(timings.values()), device=self._device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        lines = [
            f"{name:15} {plain * 1e3:8.3f} ms plain, {ours * 1e3:8.3f} ms overlapped, "
            f"{plain / ours:.2f}x"
            for name, (plain, ours) in zip(timings, slowest.tolist(), strict=True)
        ]
        keys = ("plain_seconds", "overlapped_seconds")
        figures = {name: dict(zip(keys, pair, strict=True)) for name, pair in timings.items()}
        return unless_fallen_back(Outcome("measured", "\n".join(lines), figures), self._link)

    def _layer(self, site: str) -> Any:
        return self._model.decoder.layers[0].get_submodule(SITES[site])

    def _build(self, overlap: bool) -> "GPTModel":
        """Llama's proportions, rounded up to fit the ranks."""
        from megatron.core.distributed import finalize_model_grads
        from megatron.core.models.gpt import GPTModel
        from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
        from megatron.core.transformer import TransformerConfig

        flags, on_gpu = self._flags, self._device.type == "cuda"
        tp, hidden, width = flags.tp, flags.hidden_size, 128 if on_gpu else 16
        heads = math.ceil(hidden / width / tp)  # on one rank
        fp8 = dict(fp8="e4m3" if flags.recipe == "blockwise" else "hybrid", fp8_recipe=flags.recipe)
        config = TransformerConfig(
            num_layers=LAYERS,
            hidden_size=hidden,
            ffn_hidden_size=math.ceil(3.5 * hidden / width / tp) * width * tp,
            kv_channels=width,
            num_attention_heads=heads * tp,
            num_query_groups=heads // math.gcd(heads, 8) * tp,
            normalization="RMSNorm",
            gated_linear_unit=True,
            activation_func=F.silu,
            add_bias_linear=False,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            init_method_std=hidden**-0.5,
            bf16=True,
            params_dtype=torch.bfloat16,
            apply_rope_fusion=True,
            gradient_accumulation_fusion=True,
            cross_entropy_loss_fusion=True,
            cross_entropy_fusion_impl="te",
            finalize_model_grads_func=finalize_model_grads,
            tensor_model_parallel_size=tp,
            sequence_parallel=tp > 1,
            tp_comm_overlap=overlap,
            tp_comm_bootstrap_backend=flags.bootstrap,
            **({} if flags.recipe == "bf16" else fp8),
        )
        torch.manual_seed(0)
        model_parallel_cuda_manual_seed(0, force_reset_rng=True)
        spec, vocabulary = megatron_plugin.get_gpt_layer_spec(config), VOCABULARY * tp
        model = GPTModel(config, spec, vocabulary, flags.tokens, position_embedding_type="rope")
        return model.to(self._device, torch.bfloat16)

    def _steps(self, overlaps_ddp: bool) -> dict[str, Any]:
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
        from megatron.core.pipeline_parallel import get_forward_backward_func

        config, tokens, device = self._model.config, self._flags.tokens, self._device
        sharded: dict[str, Any] = dict.fromkeys(
            ("use_distributed_optimizer", "overlap_param_gather"), overlaps_ddp
        )
        settings = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, overlap_grad_reduce=overlaps_ddp, **sharded
        )
        ddp = DistributedDataParallel(config, settings, self._model)
        config.no_sync_func = ddp.no_sync if overlaps_ddp else None
        rate = 0.02 / config.hidden_size  # low enough that rounding does not part the two runs
        adam = OptimizerConfig(lr=rate, bf16=True, params_dtype=torch.bfloat16, **sharded)
        optimizer = get_megatron_optimizer(adam, [ddp], use_gloo_process_groups=False)
        generator = torch.Generator().manual_seed(self._replica)
        data = torch.randint(VOCABULARY, (STEPS, MICROBATCHES, 1, tokens + 1), generator=generator)
        positions = torch.arange(tokens, device=device)[None]

        def forward(batches: Iterator[torch.Tensor], model: DistributedDataParallel) -> Any:
            text = next(batches)
            output = model(text[:, :-1], positions, None, labels=text[:, 1:].contiguous())
            return output, lambda each: (each.mean(), {"loss": each.detach().mean()})

        losses, norms, seconds = [], [], []
        for batches in data.to(device):
            start = time.perf_counter()
            ddp.zero_grad_buffer()
            optimizer.zero_grad()
            reports = get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(batches),
                model=[ddp],
                num_microbatches=MICROBATCHES,
                seq_length=tokens,
                micro_batch_size=1,
                forward_only=False,
            )
            norms.append(float(optimizer.step()[1]))
            loss = torch.stack([report["loss"] for report in reports]).mean()
            dist.all_reduce(loss)
            losses.append(loss.item() / dist.get_world_size())  # it waits for the whole step
            seconds.append(time.perf_counter() - start)
        step = torch.tensor(statistics.median(seconds[WARM_UP:]), device=device)
        dist.all_reduce(step, dist.ReduceOp.MAX)
        return {"loss": losses, "gradient_norm": norms, "step_seconds": step.item()}
