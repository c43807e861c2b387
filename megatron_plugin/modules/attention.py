"""Core attention, under the name and constructor that Megatron has for TE's."""

import contextlib
from typing import cast

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import (
    ensure_metadata_has_dp_cp_group,
    is_layer_window_attention,
    make_sharded_tensors_for_checkpoint,
)
from torch import Tensor, nn
from torch.distributed import ProcessGroup

import te_backend
from megatron_plugin.config.validation import EXCHANGE_ALIASES
from megatron_plugin.modules.config_recipe import ConfigRecipe
from megatron_plugin.modules.layer_kwargs import parameter_kwargs
from megatron_plugin.modules.masks import (
    MaskClassifier,
    MaskKind,
    is_full,
    labelled_kind,
    may_be_dummy,
    without_dummy,
)
from megatron_plugin.modules.packed_sequences import cp_group_of, packings_of
from megatron_plugin.modules.parameters import Offsets
from megatron_plugin.modules.te_attributes import alias, cannot_set, fixed
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.refusal import Refusal
from te_backend.attention import traced
from te_backend.attention.choice import Choice
from te_backend.attention.problem import Problem
from te_backend.layers.attention.layouts import CpCommType, Paddings
from te_backend.layers.attention.module import EXCHANGES, Packings
from te_backend.ops import batch_invariance
from te_backend.parallel.collectives import group_size
from te_backend.parallel.context.zigzag import Zigzag

KERNELS = {
    "auto": ("flash4", "cudnn", "flash"),
    "flash": ("flash4", "flash"),
    "fused": ("cudnn",),
    "unfused": (),
    "local": (),
}


def _kernels(config: TransformerConfig) -> tuple[str, ...]:
    names = KERNELS.get(compat.enum_name(config.attention_backend), KERNELS["auto"])
    is_pinned = getattr(config, "flash_attention_version", None) == 2
    return tuple(name for name in names if not (is_pinned and name == "flash4"))


def _window(size: object) -> tuple[int, int]:
    match size:
        case None:
            return -1, -1
        case (int(left), int(right)) if min(left, right) >= -1:
            return left, right
    raise Refusal(f"window_size is {size!r}; give the keys before and after a query, or -1 for all")


def _exchange(name: str) -> CpCommType:
    return cast(CpCommType, EXCHANGE_ALIASES.get(name, name))


def report_kernel(choice: Choice) -> None:
    if choice.passed_over and torch.cuda.is_available():
        reasons = ", and ".join(choice.passed_over)
        notice(f"attention fell back to the {choice.kernel} kernel, because {reasons}")
    else:
        notice(f"attention runs on the {choice.kernel} kernel")


class TEDotProductAttention(te_backend.Attention):
    attention_dropout = alias("dropout")
    softmax_scale = alias("scale")
    cp_group = alias("group")
    attention_type = fixed("attention_type", lambda core: "cross" if core._is_cross else "self")
    bottom_right_diagonal = fixed("bottom_right_diagonal", lambda core: None)
    fp8 = fixed("fp8", lambda core: core.recipe_source.has_fp8_attention())
    load_balancing_strategy = fixed("load_balancing_strategy", lambda core: None)
    qkv_format = fixed("qkv_format", lambda core: "sbhd")
    return_max_logit = fixed(
        "return_max_logit", lambda core: core.config.qk_clip or core.config.log_max_attention_logit
    )
    softmax_type = fixed("softmax_type", lambda core: core.config.softmax_type)
    tp_size = fixed("tp_size", lambda core: core.config.tensor_model_parallel_size)

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        attn_mask_type: AttnMaskType,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
        num_splits: int | None = None,
        cp_comm_type: CpCommType | None = "p2p",
        pg_collection: ProcessGroupCollection | None = None,
    ) -> None:
        """`num_splits` only tunes FlashAttention-3, which is not among our kernels."""
        where = parameter_kwargs(config)
        group, is_dynamic = None, getattr(config, "dynamic_context_parallel", False)
        levels: tuple[ProcessGroup, ProcessGroup] | None = None
        if config.context_parallel_size > 1:
            group = (
                pg_collection.cp if pg_collection else parallel_state.get_context_parallel_group()
            )
            found = getattr(pg_collection, "hcp", None)
            found = found or parallel_state.get_hierarchical_context_parallel_groups(False)
            levels = tuple(found) if found else None
        skipped = cast(int | list[int], config.window_attn_skip_freq)  # It takes None too.
        slides = is_layer_window_attention(config.window_size, skipped, layer_number)
        self.recipe_source = ConfigRecipe(config)
        super().__init__(
            causal="causal" in attn_mask_type.name,
            dropout=config.attention_dropout if attention_dropout is None else attention_dropout,
            scale=softmax_scale,
            deterministic=config.deterministic_mode,
            window=_window(config.window_size if slides else None),
            group=group,
            exchange=_exchange(cp_comm_type) if (group or is_dynamic) and cp_comm_type else "p2p",
            subgroups=levels,
            softcap=getattr(config, "attn_logit_softcapping", None),
            fp8=self.fp8,
        )
        self._top_logits: Tensor | None = None
        self.config, self.attn_mask_type = config, attn_mask_type
        self.layer_number, self._is_cross = layer_number, attention_type == "cross"
        self.tp_group = getattr(pg_collection, "tp", None)
        self._kernels = _kernels(config)
        self.mask_classifier = MaskClassifier()
        offset = None
        if config.softmax_type == "learnable":
            heads = config.num_attention_heads // config.tensor_model_parallel_size
            offset = nn.Parameter(torch.zeros(heads, device=where["device"], dtype=where["dtype"]))
            tensor_parallel.set_tensor_model_parallel_attributes(
                offset, is_parallel=True, dim=0, stride=1
            )
        self.softmax_offset = offset

    def reset_parameters(self) -> None:
        """Megatron's FSDP calls it on a layer that was built on the meta device."""
        if self.softmax_offset is not None:
            nn.init.zeros_(self.softmax_offset)

    @property
    def window_size(self) -> tuple[int, int]:
        """As in TE, a causal layer that has no window shows (-1, 0)."""
        return (-1, 0) if self.causal and self.window == (-1, -1) else self.window

    @window_size.setter
    def window_size(self, value: tuple[int, int] | None) -> None:
        # A call may name another mask type, which must not inherit the causal rule as a window.
        window = _window(value)
        self.window = (-1, -1) if self.causal and window == (-1, 0) else window

    @property
    def cp_comm_type(self) -> CpCommType:
        return self.exchange

    @cp_comm_type.setter
    def cp_comm_type(self, value: CpCommType) -> None:
        if _exchange(value) not in EXCHANGES:
            raise cannot_set(self, "cp_comm_type", value)
        self.exchange = _exchange(value)

    def set_context_parallel_group(
        self,
        cp_group: ProcessGroup | None,
        cp_global_ranks: object = None,
        cp_stream: object = None,
        cp_comm_type: CpCommType = "p2p",
    ) -> None:
        self.cp_comm_type, self.cp_group = cp_comm_type, cp_group

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | tuple[Tensor, Tensor] | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
        num_splits: int | None = None,
        bf16_backward: bool | None = None,
    ) -> Tensor:
        """As in Megatron's local attention, a full `attention_mask` takes the place of the causal
        rule. A padding mask, or any mask of the `padding_causal` type, adds to that rule.

        Megatron passes `bf16_backward` only under settings that are refused.
        """
        kind = compat.enum_name(attn_mask_type or self.attn_mask_type)
        # With a cache Megatron passes no_mask, which is right only for one new and unpadded token.
        if kind == "no_mask" and not self._is_cross and len(query) < len(key):
            kind = compat.enum_name(self.attn_mask_type)
        packings, lacks_batch = packings_of(packed_seq_params, self._is_cross), query.dim() == 3
        if packings and lacks_batch:
            query, key, value = (x[:, None] for x in (query, key, value))
        if packings and kind == "arbitrary" and attention_mask is not None:
            raise ValueError("packed sequences take no arbitrary mask; leave one of the two out")
        sinks = self._sinks(query)
        mask, paddings = self._read_mask(attention_mask, kind, query, key, bool(packings))
        causal, top_left = "causal" in kind, self._is_cross and kind in ("causal", "padding_causal")
        if mask is not None and causal:
            may_replace = is_full(mask) and kind != "padding_causal"
            has_extras = packings is not None or sinks is not None or attention_bias is not None
            if self._takes_dummy_masks(kind) and may_be_dummy(mask):
                mask = without_dummy(mask, self.group)
            found = self._classify(mask, query, key, has_extras)
            causal = found != MaskKind.ARBITRARY or not may_replace
            mask = None if found == MaskKind.CAUSAL else mask
            if mask is not None and batch_invariance.enabled:
                raise ValueError(
                    "under batch_invariant_mode a causal layer takes no other mask, since one "
                    "row's would choose the kernel for all; pack the sequences, or pass None"
                )
        if mask is not None:
            mask = self._own_rows(mask, query)
        problem = self._problem(query, causal, not top_left, mask, attention_bias)
        if self.training and (self.config.qk_clip or self.config.log_max_attention_logit):
            problem = problem._replace(max_logits=self._max_logits(query))
        group = cp_group_of(packed_seq_params, self.group)
        # With sequence parallelism, Megatron has already switched to this rank's own generator.
        forks = problem.dropout and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if forks else contextlib.nullcontext():
            output = self._attend(query, key, value, problem, group, packings, paddings, sinks)
        return output[:, 0] if lacks_batch else output

    def attend_to_cache(self, q: Tensor, k: Tensor, v: Tensor, packings: Packings) -> Tensor:
        """For packed requests whose queries are their last tokens."""
        problem = self._problem(q, causal=True, bottom_right=True, mask=None, bias=None)
        problem = problem._replace(fp8=False)  # It would cast the whole cache in each step.
        return self._attend(q, k, v, problem, self.group, packings, None, self._sinks(q))

    def _sinks(self, query: Tensor) -> Tensor | None:
        is_off_by_one = self.config.softmax_type == "off-by-one"
        return query.new_zeros(query.shape[2]) if is_off_by_one else self.softmax_offset

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: Offsets = (),
        metadata: dict[str, object] | None = None,
    ) -> ShardedStateDict:
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            {"softmax_offset": 0},
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"],
        )

    def snapshot_mask(self, mask: Tensor) -> Tensor:
        """A copy for all layers of one pass, labelled with its kind if they will ask for that."""
        if mask.dtype != torch.bool or mask.dim() < 2 or not mask.numel():
            return mask
        kind = compat.enum_name(self.attn_mask_type)
        copy = without_dummy(mask, self.group) if self._takes_dummy_masks(kind) else mask.clone()
        if "causal" in kind and ("padding" not in kind or is_full(mask)):
            self.mask_classifier.label(copy, self.group)
        return copy

    def _takes_dummy_masks(self, kind: str) -> bool:
        """Whether TE would not read the mask."""
        return "causal" in kind and "padding" not in kind and not self._is_cross

    @property
    def current_max_attn_logits(self) -> Tensor | None:
        """Each head's largest in the training passes since Megatron has set this to None."""
        return self._top_logits

    @current_max_attn_logits.setter
    def current_max_attn_logits(self, logits: Tensor | None) -> None:
        if self._top_logits is None or self.config.cuda_graph_impl == "none":
            self._top_logits = logits
        elif logits is None:  # Graphs go on writing to the tensor that they were captured with.
            self._top_logits.zero_()
        else:
            self._top_logits.copy_(logits)

    def _max_logits(self, query: Tensor) -> Tensor:
        """They start at zero, since Megatron's clipping would take the root of a negative one."""
        if self._top_logits is None:
            self._top_logits = query.new_zeros(query.shape[2], dtype=torch.float32)
        return self._top_logits

    def _read_mask(
        self,
        given: Tensor | tuple[Tensor | None, ...] | list[Tensor | None] | None,
        kind: str,
        query: Tensor,
        key: Tensor,
        is_packed: bool,
    ) -> tuple[Tensor | None, Paddings | None]:
        """A padding mask is [batch, 1, 1, sequence], or for cross-attention a pair of those."""
        if isinstance(given, tuple | list):
            of_queries, of_keys = (None if mask is None else mask.flatten(1) for mask in given)
            return None, (of_queries, of_keys)
        if given is None or not given.numel():
            return None, None
        if given.dtype != torch.bool:
            raise TypeError(
                f"attention_mask is {given.dtype}; pass booleans that are true for hidden keys"
            )
        if "padding" in kind and given.dim() > 1 and given.shape[1:-1].numel() == 1:
            padding = given.flatten(1)
            if is_packed:
                return padding[:, None, None], None
            is_shared = len(query) == len(key) and not self._is_cross
            return None, (padding if is_shared else None, padding)
        # With fewer dimensions, a batch could pass for the heads or the queries.
        is_matrix = given.dim() > 1 and given.shape[:-1].numel() == given.shape[-2] == len(query)
        if not (given.dim() == 4 or kind == "arbitrary" or (is_matrix and "padding" not in kind)):
            raise ValueError(
                f"the {'padding' if 'padding' in kind else 'attention'} mask has shape "
                f"{tuple(given.shape)}; pass [batch, 1, 1, keys] or [batch, 1, queries, keys], "
                "with true for hidden keys"
            )
        return given, None

    def _classify(self, mask: Tensor, query: Tensor, key: Tensor, has_extras: bool) -> MaskKind:
        if self._is_cross:  # Its causal rule may begin at the top left.
            return MaskKind.ARBITRARY
        if torch.compiler.is_compiling():
            if (kind := labelled_kind(mask)) is not None:
                return kind
            # Reading the mask back breaks the graph, so do that only if it breaks anyway.
            is_alone = not has_extras and group_size(self.group) == 1
            causal = self._problem(query, causal=True, bottom_right=True, mask=None, bias=None)
            if is_alone and traced.is_traceable(query, key, causal):
                return MaskKind.ARBITRARY
        return self.mask_classifier.classify(mask, self.group)

    def _own_rows(self, mask: Tensor, query: Tensor) -> Tensor:
        """Under context parallelism, the mask may still have every rank's queries."""
        group, ranks = self.group, group_size(self.group)
        if group is None or ranks == 1 or mask.shape[-2:-1] != (len(query) * ranks,):
            return mask
        return mask.index_select(-2, Zigzag.of(query, ranks, None).positions(group.rank())[0])

    def _report(self, choice: Choice) -> None:
        super()._report(choice)
        report_kernel(choice)

    def _exchange_for(self, problem: Problem) -> CpCommType:
        exchange = super()._exchange_for(problem)
        if exchange != self.exchange:
            cause = "window" if problem.mask is None else "mask"
            notice(f"layers with a {cause} take {exchange} for cp_comm_type={self.exchange}")
        return exchange

    def _load_from_state_dict(
        self, state_dict: dict[str, object], prefix: str, *args: object
    ) -> None:
        state_dict.pop(f"{prefix}_extra_state", None)  # TE's attention stores one
        super()._load_from_state_dict(state_dict, prefix, *args)
