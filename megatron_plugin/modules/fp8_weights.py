"""Weights that exist only in FP8, for `fp8_param`."""

import typing
from collections.abc import Sequence

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_plugin.config.recipe import are_fp8_parameters_off
from megatron_plugin.runtime import compat
from te_backend.fp8.fp8_parameter import Fp8Parameter
from te_backend.fp8.weight_cast import Fp8ParameterCast, StackCast
from te_backend.fp8.weight_store import WeightStore
from te_backend.layers.owner import CoreOwner

set_checkpoint_parameter_id = compat.find(
    "core.dist_checkpointing.mapping:set_checkpoint_parameter_id"
)


class _MegatronWeight(Fp8Parameter):
    """Megatron's optimizer starts its master weights from these two methods."""

    def get_high_precision_init_val(self) -> Tensor:
        return self.store.read() if self.store.exact is None else self.store.exact

    def clear_high_precision_init_val(self) -> None:
        self.store.exact = None
        self.store.keeps_exact = self.requires_grad  # A frozen weight has no master to load into.


def convert_to_fp8_parameters(layer: CoreOwner, names: Sequence[str]) -> None:
    """The last step of a Megatron linear layer's construction."""
    config, cast = typing.cast(TransformerConfig, layer.config), layer.core.weight_cast
    if not (config.fp8_param and cast) or are_fp8_parameters_off():
        return
    for name in names:
        plain = getattr(layer, name)
        # A model that is built under `no_grad` is for inference, and gets no master weights.
        store = WeightStore(plain, torch.is_grad_enabled(), cast.scaling.granularity)
        converted = nn.Parameter(_MegatronWeight(store))
        vars(converted).update(vars(plain))
        setattr(layer, name, converted)
    if not isinstance(cast, StackCast):  # That one takes either kind.
        layer.core.weight_cast = Fp8ParameterCast(cast)
    layer.register_state_dict_post_hook(_save_dequantized)


def parameter_behind(tensor: object) -> Tensor | None:
    """The FP8 parameter that a state dict holds this tensor for, where Megatron cannot tell."""
    return getattr(tensor, "_stands_in_for", None)


def _save_dequantized(
    layer: nn.Module, state: dict[str, object], prefix: str, metadata: object
) -> None:
    for name, parameter in layer.named_parameters(recurse=False):
        if isinstance(weight := state[prefix + name], Fp8Parameter):
            state[prefix + name] = plain = weight.store.read()
            if weight is not parameter:
                continue
            # Under `keep_vars`, the optimizer looks its parameters up in this state dict.
            if set_checkpoint_parameter_id:
                set_checkpoint_parameter_id(plain, weight)
            else:
                vars(plain)["_stands_in_for"] = weight
