"""The model that the check trains, and its steps. Nothing here depends on the backend."""

import math
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

LAYERS, VOCABULARY, MICROBATCHES = 2, 1024, 2
COMPARED = 6  # steps; later ones only serve the timing
# The steps before the timed ones, and those. On a GPU, the output layer's GEMMs run once in each
# microbatch, and so are the last to settle on an algorithm, in the ninth step.
STEPS = {"cuda": (10, 11), "cpu": (3, 3)}


def form_groups(tp: int, timeout: int) -> None:
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(
        tp,
        expert_model_parallel_size=tp,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=math.ceil(timeout / 60),
        create_gloo_process_groups=False,
    )


def configure(
    flags: Namespace, device: torch.device, overlap: bool, **fields: Any
) -> "TransformerConfig":
    """Llama's proportions, rounded up to fit the ranks."""
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.transformer import TransformerConfig

    tp, hidden, width = flags.tp, flags.hidden_size, 128 if device.type == "cuda" else 16
    heads = math.ceil(hidden / width / tp)  # on one rank
    fp8 = dict(fp8="e4m3" if flags.recipe == "blockwise" else "hybrid", fp8_recipe=flags.recipe)
    return TransformerConfig(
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
        **fields,
    )


def build(
    config: "TransformerConfig",
    spec: "ModuleSpec | TransformerBlockSubmodules",
    flags: Namespace,
    device: torch.device,
) -> "GPTModel":
    from megatron.core.models.gpt import GPTModel
    from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    vocabulary = VOCABULARY * flags.tp
    layers = cast("ModuleSpec", spec)  # It takes a block's spec too, but does not say so.
    model = GPTModel(config, layers, vocabulary, flags.tokens, position_embedding_type="rope")
    return model.to(device, torch.bfloat16)


def train(
    model: "GPTModel", flags: Namespace, device: torch.device, overlaps_ddp: bool = False
) -> dict[str, Any]:
    """The first steps' losses and gradient norms, and the slowest rank's time for a step."""
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func

    config, tokens = model.config, flags.tokens
    sharded: dict[str, Any] = dict.fromkeys(
        ("use_distributed_optimizer", "overlap_param_gather"), overlaps_ddp
    )
    settings = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, overlap_grad_reduce=overlaps_ddp, **sharded
    )
    ddp = DistributedDataParallel(config, settings, model)
    config.no_sync_func = ddp.no_sync if overlaps_ddp else None
    rate = 0.02 / config.hidden_size  # low enough that rounding does not part the two runs
    adam = OptimizerConfig(lr=rate, bf16=True, params_dtype=torch.bfloat16, **sharded)
    optimizer = get_megatron_optimizer(adam, [ddp], use_gloo_process_groups=False)
    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    warm_up, timed = STEPS[device.type]
    shape = (warm_up + timed, MICROBATCHES, 1, tokens + 1)
    data = torch.randint(VOCABULARY, shape, generator=generator)
    positions = torch.arange(tokens, device=device)[None]

    def forward(
        batches: Iterator[torch.Tensor], model: DistributedDataParallel
    ) -> tuple[torch.Tensor, Callable[..., object]]:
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
    timing = _timing(seconds[warm_up:], device)
    return {"loss": losses[:COMPARED], "gradient_norm": norms[:COMPARED], **timing}


def _timing(seconds: list[float], device: torch.device) -> dict[str, float]:
    """The median, and the quartiles' distance as a share of it. Each is the worst rank's."""
    low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
    worst = torch.tensor([median, (high - low) / median], device=device)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return dict(zip(("step_seconds", "step_spread"), worst.tolist(), strict=True))


def why_unsound(run: dict[str, Any]) -> str | None:
    losses, norms = run["loss"], run["gradient_norm"]
    if all(math.isfinite(value) and value > 0 for value in (*losses, *norms)):
        return None
    return f"losses {losses}, gradient norms {norms}"
