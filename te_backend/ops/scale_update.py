"""The delayed-scaling update, for any number of tensors in one launch."""

import torch
from torch import Tensor

from te_backend.ops.checks import check_matrix, check_tensor
from te_backend.ops.extension import device_stream, kernels, runs_kernels


def update_scales(
    recorded: Tensor, history: Tensor, expected: Tensor, margin: int, most_recent: bool
) -> None:
    """Moves each `recorded` amax to the front of its row of `history`, and sets the amax that is
    `expected` next. An amax of zero, Inf or NaN is dropped, and leaves its row as it was."""
    slots, length = check_matrix("the amax history", history)
    for name, tensor in (("recorded", recorded), ("expected", expected)):
        check_tensor(f"the {name} amax", tensor, (slots,), history, torch.float32)
    check_tensor("the amax history", history, (slots, length), recorded)
    headroom = 2.0**margin
    if runs_kernels(history):
        addresses = (recorded.data_ptr(), history.data_ptr(), expected.data_ptr())
        kernels().update_scales(
            device_stream(history), slots, length, *addresses, headroom, most_recent
        )
        return
    usable = (recorded > 0) & recorded.isfinite()
    shifted = torch.cat([recorded[:, None], history[:, :-1]], dim=1)
    history.copy_(torch.where(usable[:, None], shifted, history))
    amax = history[:, 0] if most_recent else history.amax(1)
    expected.copy_(torch.where(usable, amax * headroom, expected))
    recorded.zero_()
