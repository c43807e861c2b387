"""Adam, the gradient norm and clipping, which Megatron takes from TE or Apex."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_plugin.runtime.patching import Feature, IfMissing, Patch, replace_with
from te_backend import optimizer

TensorLists = Sequence[Sequence[Tensor]]


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor: bool
) -> tuple[Tensor, None]:
    return optimizer.l2_norm(tensor_lists[0]), None


def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, scale: float | Tensor
) -> None:
    optimizer.scale(tensor_lists[0], tensor_lists[1], scale)


_ADAM = "without TE or Apex, Adam is unfused and the distributed optimizer resumes wrongly"
_NORMS = "without TE or Apex, gradient norm and clipping go tensor by tensor"

FEATURE = Feature(
    "Megatron's optimizers",
    [
        *(
            Patch(f"core.optimizer{target}", replace_with(value), _ADAM)
            for target, value in {
                ":Adam": optimizer.FusedAdam,
                ":SGD": torch.optim.SGD,
                ":USING_PYTORCH_OPTIMIZER": False,
                ".distrib_optimizer:Adam": optimizer.FusedAdam,
                ".distrib_optimizer:HAVE_APEX_OR_TE": True,
                ".distrib_optimizer:USING_APEX_OPTIMIZER": True,
            }.items()
        ),
        *(
            Patch(target, replace_with(function), _NORMS, if_missing=IfMissing.SKIP)
            for target, function in {
                "core.optimizer.clip_grads:l2_norm_impl": multi_tensor_l2norm,
                "training.utils:multi_tensor_l2norm": multi_tensor_l2norm,
                "training.utils.common_utils:multi_tensor_l2norm": multi_tensor_l2norm,
                "core.optimizer.clip_grads:multi_tensor_scale_impl": multi_tensor_scale,
                "core.optimizer.clip_grads:multi_tensor_scale_tensor_impl": multi_tensor_scale,
                "core.optimizer.optimizer:multi_tensor_scale_impl": multi_tensor_scale,
            }.items()
        ),
    ],
)
