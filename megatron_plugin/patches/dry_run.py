"""Runs a job's set-up as one rank of many, with no peers, no GPU and no memory for its tensors.

`te-backend preflight` installs this in a process of its own, on top of the emulation of a GPU.
"""

import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from megatron.core.transformer.cuda_graphs import CudaGraphManager
from torch.testing._internal.distributed.fake_pg import FakeStore

from megatron_plugin.config import validation
from megatron_plugin.runtime import patching
from megatron_plugin.runtime.patching import (
    Feature,
    IfMissing,
    Original,
    Patch,
    do_nothing,
    replace_with,
    wrap,
)

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer

META = torch.device("meta")
RANKS = (torch.int32, torch.int64)
# These would write files, reach a service, start a process or ask a GPU.
SIDE_EFFECTS = (
    "training.global_vars:_set_tensorboard_writer",
    "training.global_vars:_set_wandb_writer",
    "training.global_vars:_set_one_logger",
    "training.global_vars:_set_telemetry",
    "training.global_vars:_set_adlr_autoresume",
    "training.async_utils:init_persistent_async_worker",
    "training.ft_integration:setup",
    "training.initialize:_compile_dependencies",
    "training.training:append_to_progress_log",
    "training.training:save_checkpoint",
    "core.pipeline_parallel.utils:set_ideal_affinity_for_current_gpu",
    "core.config_logger:log_config_to_disk",
    "core.timers:Timers.log",
)
# Under these the set-up would draw weights, read or write files, or register memory with NCCL.
IDLE_FLAGS = {
    **dict.fromkeys(("perform_initialization", "moe_use_upcycling", "nccl_ub"), False),
    **dict.fromkeys(("record_memory_history", "train_full_dataset"), False),
    **dict.fromkeys(("ckpt_convert_format", "dump_param_to_param_group_map")),
}
HADAMARD = "core.transformer.experimental_attention_variant.dsa:hadamard_transform"
# Each is None or False without a package that needs a GPU, and building a layer only asks for it.
PACKAGE_MARKS = (
    *(
        f"core.transformer.moe.token_dispatcher:{kind}_dispatch"
        for kind in ("fused", "hybrid_ep", "deepepv2", "nccl_ep")
    ),
    HADAMARD,
    "core.ssm.gated_delta_net:HAVE_FLA",
    "core.ssm.gated_delta_net.common:HAVE_FLA",
    "core.ssm.gated_delta_net.gdn:chunk_gated_delta_rule",
    "core.ssm.mamba_mixer:HAVE_MAMBA_SSM",
    "core.ssm.mamba_mixer:HAVE_EINOPS",
    "core.ssm.mamba_context_parallel:HAVE_EINOPS",
)
_EDITS = "a dry run changes some flags"


class Built(BaseException):
    """Ends the set-up. No handler of Megatron's takes it for an error."""

    def __init__(
        self, chunks: list[torch.nn.Module], optimizer: "MegatronOptimizer | None"
    ) -> None:
        self.chunks, self.optimizer = chunks, optimizer


class OnMeta(torch.overrides.TorchFunctionMode):
    """Sends tensors to the meta device even where the code names another."""

    def __torch_function__(
        self,
        func: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = dict(kwargs or {})
        # A device mesh computes with its ranks, so those stay real.
        if func in (torch.arange, torch.tensor) and kwargs.get("device", "cpu") == "cpu":
            made = func(*args, **kwargs | {"device": "cpu"})
            return made.to(META) if made.is_floating_point() else made
        if args and isinstance(x := args[0], torch.Tensor) and x.is_cpu and x.dtype in RANKS:
            return func(*args, **kwargs)
        if "device" in kwargs:
            kwargs["device"] = META
        if func in (torch.Tensor.cpu, torch.Tensor.pin_memory):
            return args[0]
        if func is torch.Tensor.to:
            args = [META if isinstance(x, torch.device | str) else x for x in args]
        result = func(*args, **kwargs)
        is_name = func is torch.Tensor.type and isinstance(result, str)
        return result.replace("meta.", "") if is_name else result


class _AsIfAllocated(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        is_asked = func == torch.Tensor.is_meta.__get__  # type: ignore[attr-defined]
        return False if is_asked else func(*args, **(kwargs or {}))


def _as_if_allocated(original: Original, *args: object, **kwargs: object) -> None:
    with _AsIfAllocated():
        original(*args, **kwargs)


def _validate_flags(
    original: Original, args: Namespace, *others: object, **kwargs: object
) -> Namespace:
    result = original(args, *others, **kwargs)
    vars(args).update({name: value for name, value in IDLE_FLAGS.items() if name in args})
    return result


def _build_and_stop(original: Original, *args: object, **kwargs: object) -> NoReturn:
    with META, OnMeta():
        chunks, optimizer, *_ = original(*args, **kwargs)
    raise Built(chunks, optimizer)


def _without_graphs(manager: CudaGraphManager, *args: object, **kwargs: object) -> None:
    torch.nn.Module.__init__(manager)


def _no_checkpoint(*args: object, **kwargs: object) -> tuple[int, int]:
    return 0, 0


def _gather_objects(gathered: list[object], own: object, group: object = None) -> None:
    gathered[:] = [own] * len(gathered)


def _join_fake_peers(rank: int, world_size: int) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_RANK="0")
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    real_new_group: Original = dist.new_group

    def new_group(*args: object, **kwargs: object) -> object:
        return real_new_group(*args, **kwargs | {"backend": "fake", "pg_options": None})

    vars(dist).update(new_group=new_group, all_gather_object=_gather_objects)


def _gated_norm(size: int, dtype: torch.dtype, **_: object) -> torch.nn.Module:
    return torch.nn.RMSNorm(size, dtype=dtype)


_ELSEWHERE = "the package is on the job's machines, and cannot be installed here"
_PACKAGES = [
    *(
        Patch(target, lambda mark: mark or do_nothing, _ELSEWHERE, if_missing=IfMissing.SKIP)
        for target in PACKAGE_MARKS
    ),
    Patch(
        "core.ssm.mamba_mixer:ExtendedRMSNorm",
        lambda kind: kind if isinstance(kind, type) else _gated_norm,
        _ELSEWHERE,
    ),
]


def install(
    rank: int,
    world_size: int,
    edit_flags: Callable[[Namespace], None],
    model_config: type | None,
    has_gpu_packages: bool,
) -> None:
    """After this, Megatron's `pretrain` raises `Built` once it has a model and an optimizer.

    `edit_flags` gets the flags before they are validated. Without a `model_config` class, the flags
    describe a GPT or hybrid model.
    """

    def parse_flags(original: Original, *args: object, **kwargs: object) -> Namespace:
        edit_flags(flags := original(*args, **kwargs))
        return flags

    _join_fake_peers(rank, world_size)
    validation.plans_for_gpu.set(True)
    patches = [
        Patch("training.arguments:parse_args", wrap(parse_flags), _EDITS, everywhere=True),
        Patch("training.arguments:validate_args", wrap(_validate_flags), _EDITS, everywhere=True),
        Patch(
            "training.argument_utils:model_config_from_args",
            lambda build: partial(build, model_config_cls=model_config),
            "each script names its own kind of model",
            when=model_config is not None,
        ),
        Patch(
            "training.training:setup_model_and_optimizer",
            wrap(_build_and_stop),
            "the set-up ends with it",
        ),
        Patch(
            "training.training:load_checkpoint",
            replace_with(_no_checkpoint),
            "there is no memory to load into",
        ),
        Patch(
            "core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer:"
            "ParamAndGradBuffer._init_each_parameter_group_buffers",
            wrap(_as_if_allocated),
            "Megatron's FSDP insists that its parameters have memory",
        ),
        Patch(
            "core.transformer.cuda_graphs:CudaGraphManager.__init__",
            replace_with(_without_graphs),
            "it makes CUDA streams and memory pools",
        ),
        *(
            Patch(
                target,
                replace_with(do_nothing),
                "a dry run leaves no trace",
                everywhere=True,
                if_missing=IfMissing.SKIP,
            )
            for target in SIDE_EFFECTS
        ),
    ]
    patching.install([Feature("preflight", patches + _PACKAGES * has_gpu_packages)])
