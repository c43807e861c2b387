"""One storage that autograd has saved, on its way to the host and back."""

from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.offload.host_copier import HostCopier, Transfer
from te_backend.offload.pool import Lease, PinnedPool


class SavedTensor(NamedTuple):
    """A saved tensor where it is. Hooks turn autograd's own check for changes off."""

    tensor: Tensor
    version: int

    def is_unchanged(self) -> bool:
        return self.tensor._version == self.version

    def get(self) -> Tensor:
        if not self.is_unchanged():
            raise RuntimeError(
                f"a tensor of shape {tuple(self.tensor.shape)} that backward needs has been "
                "modified by an inplace operation; modify a clone of it"
            )
        return self.tensor


def keep(tensor: Tensor) -> SavedTensor:
    return SavedTensor(tensor.detach(), tensor._version)


class Stash:
    """It moves the whole storage as bytes, once for all the views of it that were saved.

    Autograd's saved tensors own it, so it ends with the last node that needs it.
    """

    _lease: Lease | None = None

    def __init__(self, storage: torch.UntypedStorage, copier: HostCopier, pool: PinnedPool) -> None:
        self.size, self._address = storage.nbytes(), storage.data_ptr()
        self.storage: torch.UntypedStorage | None = storage  # None while it is away
        self._copier, self._pool = copier, pool
        self._views: list[SavedTensor] = []  # until it is released
        self._shapes: list[tuple[torch.dtype, int, torch.Size, tuple[int, ...]]] = []
        self._transfer: Transfer | None = None
        self._home: torch.cuda.Stream | None = None  # the stream that it was reloaded for

    @property
    def is_copied(self) -> bool:
        return self._lease is not None

    def add(self, tensor: Tensor) -> int:
        self._views.append(keep(tensor))
        self._shapes.append(
            (tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())
        )
        return len(self._views) - 1

    def would_free_memory(self) -> bool:
        """Nobody else holds it, and nobody has changed it or taken its memory away."""
        storage = self.storage
        assert storage is not None
        return (
            torch._C._storage_Use_Count(storage._cdata) == len(self._views) + 1
            and (storage.nbytes(), storage.data_ptr()) == (self.size, self._address)
            and all(view.is_unchanged() for view in self._views)
        )

    def start_offload(self) -> None:
        self._lease = self._pool.take(self.size, self._copier.is_capturing())
        self._transfer = self._copier.copy(self._bytes(), self._lease.parts, to_host=True)

    def release(self) -> None:
        self._copier.wait(self._transfer)
        self.storage, self._views, self._transfer = None, [], None

    def start_reload(self) -> None:
        if self.storage is None:
            assert self._lease is not None
            memory = torch.empty(self.size, dtype=torch.uint8, device=self._copier.device)
            self.storage = memory.untyped_storage()
            self._transfer = self._copier.copy(memory, self._lease.parts, to_host=False)
            self._home = self._transfer.stream if self._transfer else None

    def get(self, index: int) -> Tensor:
        if self._views:
            return self._views[index].get()
        self.start_reload()
        self.drop_copy()
        dtype, offset, shape, stride = self._shapes[index]
        assert self.storage is not None
        tensor = torch.empty(0, dtype=dtype, device=self._copier.device)
        tensor.set_(self.storage, offset, shape, stride)
        if self._home and self._home != (stream := torch.cuda.current_stream(tensor.device)):
            stream.wait_stream(self._home)
            tensor.record_stream(stream)
        return tensor

    def drop_copy(self) -> None:
        """Returns the host's memory. The next copy can reach it only after this one has ended."""
        if self._lease is not None:
            self._copier.wait(self._transfer)
            self._pool.give_back(self._lease)
            self._lease = self._transfer = None

    __del__ = drop_copy

    def _bytes(self) -> Tensor:
        assert self.storage is not None
        return torch.empty(0, dtype=torch.uint8, device=self._copier.device).set_(self.storage)
