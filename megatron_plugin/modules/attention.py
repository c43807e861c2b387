"""Core attention and fused RoPE for a Megatron spec."""

from typing import Any

from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from torch import Tensor

import te_backend
from megatron_plugin.notices import notice
from megatron_plugin.settings import check_config
from te_backend.layers.attention import Kernel
from te_backend.layers.functions import RopeFunction
from te_backend.ops.rope import Rotation

KERNELS: dict[str, tuple[Kernel, ...]] = {
    "flash": ("flash",),
    "fused": ("cudnn",),
    "unfused": (),
    "local": (),
}


class CoreAttention(te_backend.Attention):
    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        cp_comm_type: str | None = None,
        pg_collection: Any = None,
    ) -> None:
        check_config(config)
        super().__init__(
            causal="causal" in attn_mask_type.name,
            dropout=config.attention_dropout if attention_dropout is None else attention_dropout,
            scale=softmax_scale,
            deterministic=config.deterministic_mode,
        )
        self.config, self.attn_mask_type = config, attn_mask_type
        backend = getattr(config.attention_backend, "name", config.attention_backend)
        self._kernels = KERNELS.get(backend, self._kernels)

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """As in TE, the mask types `causal` and `no_mask` do not read `attention_mask`."""
        mask_type = (attn_mask_type or self.attn_mask_type).name
        if attention_bias is not None or packed_seq_params is not None:
            name = "packed_seq_params" if attention_bias is None else "attention_bias"
            raise ValueError(f"te-backend's attention does not support {name}; leave it out")
        if mask_type == "causal_bottom_right" or (
            attention_mask is not None and mask_type not in ("causal", "no_mask")
        ):
            raise ValueError(
                f"te-backend's attention does not support attn_mask_type={mask_type}; "
                "use causal or no_mask"
            )
        causal = "causal" in mask_type
        # With sequence parallelism, Megatron has already switched to this rank's own generator.
        if self.training and self.dropout and not self.config.sequence_parallel:
            with get_cuda_rng_tracker().fork():
                return self._attend(query, key, value, causal)
        return self._attend(query, key, value, causal)

    def _report(self, kernel: Kernel, repeatable: bool) -> None:
        if not self._kernels or kernel == self._kernels[0]:
            notice(f"attention runs on the {kernel} kernel")
        else:
            why = "is not deterministic" if repeatable else "does not take this dtype or shape"
            notice(f"attention fell back to the {kernel} kernel, because {self._kernels[0]} {why}")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        state_dict.pop(f"{prefix}_extra_state", None)  # TE's attention stores one
        super()._load_from_state_dict(state_dict, prefix, *args)


def apply_rope(
    t: Tensor, freqs: Tensor, transpose_output_memory: bool = False, interleaved: bool = False
) -> Tensor:
    return RopeFunction.apply(Rotation(freqs.float().contiguous(), interleaved), t)
