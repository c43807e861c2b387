"""A storage's copy-on-write mark, which it loses when anybody asks for a pointer to write through.

With no second owner, neither marking it nor losing the mark copies anything.
"""

import contextlib

import torch
from torch import Tensor

is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
# Unlike `data_ptr`, it leaves the mark on.
storage_address = torch._C._data_address  # type: ignore[attr-defined]


def mark(tensor: Tensor) -> None:
    """Memory that torch does not own alone cannot be marked, and so always counts as written."""
    with contextlib.suppress(RuntimeError), torch.no_grad():
        torch._lazy_clone(tensor)
