"""Makes a process the first rank of a world whose other ranks do just what it does.

What it receives is what it has sent, and a sum over ranks is its own term. So a context-parallel
rank runs all of its kernels, and a local copy stands for each transfer.
"""

import os
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import clock
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _DistributedBackendOptions

BACKEND = "mirrored"


class Copied(dist.Work):
    """Transformer Engine waits for a transfer on another stream than the one that started it."""

    def __init__(self) -> None:
        super().__init__()
        self._event = torch.cuda.current_stream().record_event() if clock.ON_GPU else None

    def wait(self, *_: object) -> bool:
        if self._event is not None:
            self._event.wait()
        return True


class MirroredWorld(dist.ProcessGroup):
    def __init__(self, group: _DistributedBackendOptions, _: object) -> None:
        super().__init__(group.group_rank, group.group_size)
        self._name = group.group_id

    @property
    def group_name(self) -> str:
        return self._name

    def getBackendName(self) -> str:
        return BACKEND

    def _get_backend(self, device: torch.device) -> "MirroredWorld":
        """Newer releases of torch ask it whether it can batch transfers, and it cannot."""
        return self

    def allreduce(self, *_: object, **__: object) -> Copied:
        return Copied()

    allreduce_coalesced = barrier = broadcast = allreduce

    def allgather(self, gathered: list[list[Tensor]], own: list[Tensor], *_: object) -> Copied:
        for part in gathered[0]:
            part.copy_(own[0])
        return Copied()

    def _allgather_base(self, gathered: Tensor, own: Tensor, *_: object) -> Copied:
        gathered.view(self.size(), -1).copy_(own.flatten().clone())  # It may lie in `gathered`.
        return Copied()

    def alltoall_base(self, received: Tensor, sent: Tensor, *_: object) -> Copied:
        received.copy_(sent)
        return Copied()

    # Newer releases of torch call them by these names.
    all_gather_single, all_to_all_single = _allgather_base, alltoall_base

    def send(self, tensors: list[Tensor], *_: object) -> Copied:
        self._sent = tensors[0].flatten()
        return Copied()

    def recv(self, tensors: list[Tensor], *_: object) -> Copied:
        """In a causal ring, a peer's piece may be half or twice as long as this rank's."""
        received, sent = tensors[0].view(-1), vars(self).pop("_sent")
        length = min(len(received), len(sent))
        received[:length] = sent[:length]
        received[length:] = 0
        return Copied()


def resize_world(ranks: int) -> None:
    """A world of one rank is left to Megatron, which sets it up on the real backend."""
    from megatron.core import parallel_state

    os.environ["WORLD_SIZE"] = str(ranks)
    if dist.is_initialized() and (ranks > 1 or dist.get_world_size() > 1):
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
    if ranks > 1:
        if BACKEND not in dist.Backend.backend_list:
            dist.Backend.register_backend(
                BACKEND, MirroredWorld, extended_api=True, devices=["cpu", "cuda"]
            )
        dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=ranks)


class SharedText:
    """The forward step, on this rank's share of random tokens.

    With `is_dynamic`, the microbatches take turns on one, two and all ranks, as Megatron's
    scheduler would deal them out: two packed sequences, as long as the group can hold.
    """

    def __init__(self, args: Namespace, loss_function: Callable, is_dynamic: bool) -> None:
        self._args, self._loss_function, self._is_dynamic = args, loss_function, is_dynamic
        self._generator = torch.Generator(clock.DEVICE).manual_seed(0)
        self._length = args.seq_length // args.context_parallel_size
        self._groups = []

    def __call__(self, _: object, model: torch.nn.Module) -> tuple:
        shape = self._args.micro_batch_size, self._length
        tokens, labels = torch.randint(
            self._args.vocab_size, (2, *shape), generator=self._generator, device=clock.DEVICE
        )
        weights = torch.ones(shape, device=clock.DEVICE)
        packing = self._next_packing() if self._is_dynamic else None
        output = model(tokens, None, None, labels=labels, packed_seq_params=packing)
        return output, partial(self._loss_function, weights, model=model)

    def _next_packing(self) -> object:
        from megatron.core.packed_seq_params import PackedSeqParams

        if not self._groups:
            sizes = (1, 2, self._args.context_parallel_size)
            self._groups = [dist.new_group(list(range(size))) for size in sizes]
        group = self._groups.pop(0)
        self._groups.append(group)
        quarter = self._length * group.size() // 4
        sums = torch.tensor([0, 3 * quarter, 4 * quarter], dtype=torch.int32, device=clock.DEVICE)
        return PackedSeqParams(
            *("thd", sums, sums, sums, sums, 3 * quarter, 3 * quarter),
            local_cp_size=group.size(),
            cp_group=group,
        )
