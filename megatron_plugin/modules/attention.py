"""Core attention for a Megatron spec."""

import contextlib
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.utils import (
    ensure_metadata_has_dp_cp_group,
    is_layer_window_attention,
    make_sharded_tensors_for_checkpoint,
)
from torch import Tensor, nn

import te_backend
from megatron_plugin.modules.base import parameter_settings
from megatron_plugin.notices import notice
from megatron_plugin.packed import packings_of
from te_backend.attention.choice import Choice
from te_backend.layers.attention_layouts import Exchange, Paddings

KERNELS = {"flash": ("flash",), "fused": ("cudnn",), "unfused": (), "local": ()}


class CoreAttention(te_backend.Attention):
    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
        cp_comm_type: Exchange | None = None,
        pg_collection: Any = None,
    ) -> None:
        where = parameter_settings(config)
        group = None
        if config.context_parallel_size > 1:
            group = (
                pg_collection.cp if pg_collection else parallel_state.get_context_parallel_group()
            )
        slides = is_layer_window_attention(
            config.window_size, config.window_attn_skip_freq, layer_number
        )
        super().__init__(
            causal="causal" in attn_mask_type.name,
            dropout=config.attention_dropout if attention_dropout is None else attention_dropout,
            scale=softmax_scale,
            deterministic=config.deterministic_mode,
            window=tuple(config.window_size) if slides else (-1, -1),
            group=group,
            exchange=cp_comm_type if group and cp_comm_type else "p2p",
        )
        self.config, self.attn_mask_type = config, attn_mask_type
        self.tp_group, self._is_cross = (
            getattr(pg_collection, "tp", None),
            attention_type == "cross",
        )
        self._kernels = KERNELS.get(
            getattr(config.attention_backend, "name", config.attention_backend)
        )
        offset = None
        if config.softmax_type == "learnable":
            heads = config.num_attention_heads // config.tensor_model_parallel_size
            offset = nn.Parameter(torch.zeros(heads, device=where["device"], dtype=where["dtype"]))
            tensor_parallel.set_tensor_model_parallel_attributes(offset, True, 0, 1)
        self.softmax_offset = offset

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | tuple[Tensor, Tensor] | None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """As in TE, only the padding and arbitrary types read `attention_mask`."""
        kind = (attn_mask_type or self.attn_mask_type).name
        # With a cache Megatron passes no_mask, which is right only for one new and unpadded token.
        if kind == "no_mask" and not self._is_cross and len(query) < len(key):
            kind = self.attn_mask_type.name
        packings, lacks_batch = packings_of(packed_seq_params, self._is_cross), query.dim() == 3
        if packings and lacks_batch:
            query, key, value = (x[:, None] for x in (query, key, value))
        if packings and kind == "arbitrary" and attention_mask is not None:
            raise ValueError("packed sequences take no arbitrary mask; leave one of the two out")
        mask, paddings = None, None
        if not packings and (kind == "arbitrary" or "padding" in kind):
            mask, paddings = self._read_mask(attention_mask, kind, len(query) == len(key))
        top_left = self._is_cross and kind in ("causal", "padding_causal")
        problem = self._problem(query, "causal" in kind, not top_left, mask, attention_bias)
        sinks: Tensor | None = self.softmax_offset
        if self.config.softmax_type == "off-by-one":
            sinks = query.new_zeros(query.shape[2])
        # With sequence parallelism, Megatron has already switched to this rank's own generator.
        forks = problem.dropout and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if forks else contextlib.nullcontext():
            output = self._attend(query, key, value, problem, packings, paddings, sinks)
        return output[:, 0] if lacks_batch else output

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        return make_sharded_tensors_for_checkpoint(
            *(self.state_dict(keep_vars=True), prefix, {"softmax_offset": 0}, sharded_offsets),
            tp_group=self.tp_group,
            dp_cp_group=ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"],
        )

    def _read_mask(
        self, given: Any, kind: str, is_square: bool
    ) -> tuple[Tensor | None, Paddings | None]:
        """A padding mask is [batch, 1, 1, sequence], or for cross-attention a pair of those."""
        if isinstance(given, tuple | list):
            of_queries, of_keys = (None if mask is None else mask.flatten(1) for mask in given)
            return None, (of_queries, of_keys)
        if given is None or kind == "arbitrary":
            return given, None
        if given.dim() < 2 or given.shape[1:-1].numel() != 1:
            if given.dim() != 4:  # it would broadcast over the heads
                raise ValueError(
                    f"the padding mask has shape {tuple(given.shape)}; "
                    "pass [batch, 1, 1, keys], or [batch, 1, queries, keys]"
                )
            return given, None
        padding = given.flatten(1)
        return None, (padding if is_square and not self._is_cross else None, padding)

    def _report(self, choice: Choice) -> None:
        super()._report(choice)
        if choice.passed_over and torch.cuda.is_available():
            reasons = ", and ".join(choice.passed_over)
            notice(f"attention fell back to the {choice.kernel} kernel, because {reasons}")
        else:
            notice(f"attention runs on the {choice.kernel} kernel")

    def _exchange_for(self, problem: Any) -> Exchange:
        exchange = super()._exchange_for(problem)
        if exchange != self.exchange:
            notice(f"layers with a window take {exchange} for cp_comm_type={self.exchange}")
        return exchange

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        state_dict.pop(f"{prefix}_extra_state", None)  # TE's attention stores one
        super()._load_from_state_dict(state_dict, prefix, *args)
