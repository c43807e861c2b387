"""Lets Megatron run on a machine that has no GPU.

Only the modules of Megatron and of its frameworks are told that the CPU is a CUDA device: their
global `torch` is swapped for a stand-in. Everybody else keeps the real `torch.empty` and so on.
Four calls that could only raise here work for all, since training scripts make them:
`.cuda()`, `.record_stream()`, `torch.cuda.current_device()` and `torch.cuda.set_device()`.
"""

import contextlib
import functools
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from megatron.core.transformer.moe import moe_utils

from megatron_plugin.runtime import compat
from megatron_plugin.runtime.driver import why_gpu_is_unusable
from megatron_plugin.runtime.import_hook import for_each_framework_module, for_each_megatron_module
from megatron_plugin.runtime.patching import (
    Feature,
    IfMissing,
    Patch,
    do_nothing,
    replace_with,
    wrap,
)
from megatron_plugin.runtime.refusal import Refusal

CPU = torch.device("cpu")
FACTORIES = (
    *("empty", "full", "ones", "zeros", "empty_like", "full_like", "ones_like", "zeros_like"),
    *("arange", "as_tensor", "eye", "rand", "randint", "randn", "randperm", "tensor"),
)


class _StandIn(ModuleType):
    def __init__(self, real: ModuleType, **replacements: object) -> None:
        super().__init__(real.__name__)
        # A module's own `__getattr__` is many times faster than its class's.
        vars(self).update(replacements, __getattr__=functools.partial(getattr, real))


class _Event:
    """Work on the CPU is done by the time that its call returns."""

    wait = synchronize = do_nothing

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.record()

    def record(self, stream: object = None) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_Event") -> float:
        return (end.time - self.time) * 1e3


class _Stream:
    __init__ = wait_stream = wait_event = synchronize = do_nothing

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()


class _DeviceType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.device)

    def __call__(
        cls, kind: str | int | torch.device, *args: object, **kwargs: object
    ) -> torch.device:
        return CPU if _means_gpu(kind) else torch.device(kind, *args, **kwargs)


def _means_gpu(device: object) -> bool:
    return isinstance(device, int) or str(device).startswith("cuda")


def _on_cpu(factory: Callable[..., object]) -> Callable[..., object]:
    def make(*args: object, **kwargs: object) -> object:
        if _means_gpu(kwargs.get("device")):
            kwargs["device"] = CPU
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return make


def _manual_seed(seed: int) -> None:
    """`torch.manual_seed` would also queue a call, with its traceback, for each absent device."""
    torch.default_generator.manual_seed(int(seed))


def _get_rng_state(*args: object, **kwargs: object) -> torch.Tensor:
    return torch.get_rng_state()


def _set_rng_state(new_state: torch.Tensor, *args: object, **kwargs: object) -> None:
    torch.set_rng_state(new_state)


def _init_process_group(backend: str | None = None, *args: Any, **kwargs: Any) -> None:
    backend = "gloo" if backend and "nccl" in backend else backend
    torch.distributed.init_process_group(backend, *args, **kwargs)


def _all_gather(
    tensor_list: list[torch.Tensor],
    tensor: torch.Tensor,
    group: torch.distributed.ProcessGroup | None = None,
    async_op: bool = False,
) -> torch.distributed.Work | None:
    """NCCL takes pieces of unequal size, as expert-tensor parallelism has them. gloo does not."""
    if all(piece.shape == tensor.shape for piece in tensor_list):
        return torch.distributed.all_gather(tensor_list, tensor, group, async_op)
    tensor_list[torch.distributed.get_rank(group)].copy_(tensor)
    for rank, piece in enumerate(tensor_list):
        work = torch.distributed.broadcast(piece, group=group, group_src=rank, async_op=True)
        work.wait()
    return work if async_op else None


def _all_gather_bytes(
    output_tensor: torch.Tensor, input_tensor: torch.Tensor, *args: object, **kwargs: object
) -> torch.distributed.Work | None:
    """gloo silently garbles tensors of several dtypes whose gathers are coalesced. Nor does it
    take an output that stacks the pieces, as NCCL does."""
    if output_tensor.is_contiguous() and input_tensor.is_contiguous():
        output_tensor, input_tensor = (
            x.view(-1).view(torch.uint8) for x in (output_tensor, input_tensor)
        )
    return torch.distributed.all_gather_into_tensor(output_tensor, input_tensor, *args, **kwargs)


def _uncompiled(function: object = None, **options: object) -> object:
    return _uncompiled if function is None else function


@functools.cache
def _torch_for_megatron() -> ModuleType:
    cuda = _StandIn(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: 1,
        get_device_capability=lambda *_: (9, 0),
        synchronize=do_nothing,
        is_current_stream_capturing=lambda: False,
        get_device_properties=lambda *_: SimpleNamespace(major=9, minor=0, name="CPU"),
        memory_stats=lambda *_: defaultdict(int),
        mem_get_info=lambda *_: (0, 0),
        device_memory_used=lambda *_: 0,
        Event=_Event,
        Stream=_Stream,
        current_stream=_Stream,
        default_stream=_Stream,
        stream=contextlib.nullcontext,
        set_stream=do_nothing,
        manual_seed=_manual_seed,
        initial_seed=torch.initial_seed,
        get_rng_state=_get_rng_state,
        set_rng_state=_set_rng_state,
        random=SimpleNamespace(get_rng_state=_get_rng_state),
    )
    distributed = _StandIn(
        torch.distributed,
        init_process_group=_init_process_group,
        all_gather=_all_gather,
        all_gather_into_tensor=_all_gather_bytes,
        barrier=lambda *args, device_ids=None, **kwargs: torch.distributed.barrier(*args, **kwargs),
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in FACTORIES}
    device = _DeviceType("device", (), {})
    others = {"compile": _uncompiled, "device": device}
    return _StandIn(torch, cuda=cuda, distributed=distributed, **others, **factories)


def _adapt(module: ModuleType) -> None:
    names = vars(module)
    if names.get("torch") is torch:
        names["torch"] = _torch_for_megatron()
    # Compiling Megatron's small fused functions for the CPU takes longer than a rehearsal does.
    classes = [value for value in names.values() if issubclass(type(value), type)]
    for owner in (module, *(x for x in classes if x.__module__ == module.__name__)):
        for name, value in list(vars(owner).items()):
            function = value.__func__ if type(value) is staticmethod else value
            if type(function) is type(_adapt) and hasattr(function, "get_compiler_config"):
                eager = function.__wrapped__  # type: ignore[attr-defined]
                setattr(owner, name, eager if function is value else staticmethod(eager))


def _adapt_framework(module: ModuleType) -> None:
    _adapt(module)
    if vars(module).get("dist") is torch.distributed:
        vars(module)["dist"] = _torch_for_megatron().distributed
    _let_tensors_move_to_cuda()


@functools.cache
def _let_tensors_move_to_cuda() -> None:
    """Frameworks write `tensor.to("cuda")`, which no stand-in for a module's `torch` can reach."""
    real = torch.Tensor.to

    def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if args and isinstance(args[0], str | torch.device) and _means_gpu(args[0]):
            args = (CPU, *args[1:])
        elif _means_gpu(kwargs.get("device")):
            kwargs["device"] = CPU
        return real(tensor, *args, **kwargs)

    torch.Tensor.to = to  # type: ignore[method-assign, assignment]


class _CudaTypeNames(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.type and isinstance(result, str):
            return f"torch.cuda.{result.rpartition('.')[2]}"  # The mode may be entered twice.
        return result


def _with_cuda_type_names(
    original: Callable[..., object], *args: object, **kwargs: object
) -> object:
    with _CudaTypeNames():
        return original(*args, **kwargs)


def _as_if_moved(
    tensor: torch.Tensor, as_numpy: bool = False, record_stream: bool = False
) -> object:
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _pad_routing_map(routing_map: torch.Tensor, pad_multiple: int) -> torch.Tensor:
    return moe_utils.pad_routing_map(routing_map.clone(), pad_multiple)  # This one works in place.


def _ordered_fold(parts: torch.Tensor, output: torch.Tensor | None = None) -> torch.Tensor:
    total = functools.reduce(torch.add, parts.to(torch.promote_types(parts.dtype, torch.float32)))
    return total.to(parts.dtype) if output is None else output.copy_(total)


def _vocab_sum(x: torch.Tensor, group: object, num_shards: int) -> object:
    shards = x.reshape(-1, num_shards, x.shape[-1] // num_shards)
    parts = shards.sum(2, dtype=torch.float64).t().float().contiguous()
    return compat.find(f"{_ORDERED}:ordered_all_reduce_shards")(parts, group).view(x.shape[:-1])


def _build_loader(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    loader = original(*args, **kwargs)
    if isinstance(loader, torch.utils.data.DataLoader):
        loader.pin_memory = False
        loader.generator = loader.generator or torch.Generator().manual_seed(torch.initial_seed())
    return loader


_CLIP = "core.optimizer.clip_grads:clip_grad_by_total_norm_fp32"
_ORDERED = "core.ops.collectives.ordered_reduce"
_TYPE_NAMES = "it sorts parameters by names such as 'torch.cuda.FloatTensor'"

FEATURE = Feature(
    "running without a GPU",
    [
        Patch(
            "core.transformer.moe.moe_utils:maybe_move_tensor_to_cpu",
            replace_with(_as_if_moved),
            "all-to-all takes no tensors as split sizes, and only a GPU's would be converted",
            everywhere=True,
        ),
        Patch(
            "core.fusions.fused_pad_routing_map:fused_pad_routing_map",
            replace_with(_pad_routing_map),
            "it is a Triton kernel",
            everywhere=True,
            if_missing=IfMissing.SKIP,
        ),
        *(
            Patch(
                target,
                replace_with(value),
                "it is a Triton kernel",
                everywhere=True,
                if_missing=IfMissing.SKIP,
            )
            for target, value in {
                f"{_ORDERED}:ordered_fold": _ordered_fold,
                "core.ops.loss.vocab_sum:batch_invariant_vocab_sum": _vocab_sum,
            }.items()
        ),
        Patch(
            "core.distributed.param_and_grad_buffer:dist_all_gather_func",
            replace_with(_all_gather_bytes),
            "it was taken from the real torch, before the stand-in was in place",
            if_missing=IfMissing.SKIP,
        ),
        Patch(
            "core.inference.contexts.dynamic_context:triton_append_key_value_cache",
            replace_with(None),
            "without this Triton kernel, Megatron writes its KV cache with torch",
            if_missing=IfMissing.SKIP,
        ),
        Patch(
            "core.tensor_parallel.random:_set_cuda_rng_state",
            replace_with(_set_rng_state),
            "the CPU's generator stands in for the GPU's",
        ),
        Patch(
            "training.datasets.data_samplers:build_pretraining_data_loader",
            wrap(_build_loader),
            "a loader would draw from the generator of dropout, and so change a resumed job",
            everywhere=True,
            if_missing=IfMissing.SKIP,
        ),
        Patch(
            "core.optimizer.optimizer:Float16OptimizerWithFloat16Params.__init__",
            wrap(_with_cuda_type_names),
            _TYPE_NAMES,
        ),
        Patch(
            "core.optimizer.distrib_optimizer:DistributedOptimizer.__init__",
            wrap(_with_cuda_type_names),
            _TYPE_NAMES,
        ),
        Patch(
            "core.optimizer.layer_wise_optimizer:LayerWiseDistributedOptimizer.__init__",
            wrap(_with_cuda_type_names),
            _TYPE_NAMES,
            if_missing=IfMissing.SKIP,
        ),
        Patch(
            _CLIP,
            wrap(_with_cuda_type_names),
            _TYPE_NAMES,
            everywhere=True,
            when=compat.source_has(_CLIP, "torch.cuda.FloatTensor"),
        ),
    ],
)


def install() -> None:
    """Comes before the patches, so that they wrap the functions that are not compiled."""
    if problem := why_gpu_is_unusable():
        raise Refusal(problem)
    for_each_megatron_module(_adapt)
    for_each_framework_module(_adapt_framework)
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor  # type: ignore[method-assign]
    torch.cuda.current_device = lambda: CPU  # type: ignore[assignment, return-value]
    torch.cuda.set_device = do_nothing
    torch.Tensor.record_stream = do_nothing  # type: ignore[method-assign]
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron insists on it under TP
    logging.getLogger("megatron.core.tensor_parallel.random").addFilter(
        lambda record: "CPU RNG state changed" not in record.getMessage()
    )
