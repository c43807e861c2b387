"""Names a Python object by a tensor, which a compiled graph can take as an input."""

import weakref
from typing import Any

import torch
from torch import Tensor

_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Handle:
    def __init__(self, owner: object) -> None:
        _objects[id(owner)] = owner
        self._key = id(owner)
        self.tensor = torch.tensor(self._key, device="cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or unpickled owner gets a handle of its own."""
        return Handle, (_objects[self._key],)


def resolve(tensor: Tensor) -> Any:
    return _objects[int(tensor)]
