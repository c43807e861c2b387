"""How a microbatch of `te-backend pretrain` reaches every rank that needs it."""

from collections.abc import Iterator
from typing import Any

from megatron.core import parallel_state, utils
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.training import get_args
from megatron.training.datasets.providers import is_dataset_built_on_rank
from torch import Tensor

KEYS = ("tokens", "labels", "loss_mask", "position_ids", "attention_mask", "cu_seqlens")


def reads_data(vp_stage: int | None, is_packed_sequence: bool) -> bool:
    return is_dataset_built_on_rank(vp_stage, is_packed_sequence or _every_stage_reads())


def _every_stage_reads() -> bool:
    """Whether attention needs something of the batch: where documents end, or the positions."""
    args = get_args()
    hides_documents = args.dataloader_inter_document_masking or args.reset_attention_mask
    return hides_documents or args.position_embedding_type == "mrope"


def next_batch(
    data: Iterator[dict[str, Tensor]] | None, model: Any
) -> tuple[dict[str, Any], PackedSeqParams | None]:
    """This rank's part of each sequence. One tensor-parallel rank reads for its whole group."""
    args = get_args()
    first, last, predicts = (
        utils.get_attr_wrapped_model(model, name)
        for name in ("pre_process", "post_process", "mtp_process")
    )
    batch: dict[str, Any] = dict.fromkeys(KEYS)
    needs_all = predicts or _every_stage_reads()
    if not (first or last or needs_all):
        return batch, None
    group = parallel_state.get_tensor_model_parallel_group()
    if group.rank() == 0:
        assert data is not None
        batch.update({key: value.cuda(non_blocking=True) for key, value in next(data).items()})
    if group.size() > 1:
        batch = utils.get_batch_on_this_tp_rank(
            batch,
            has_cu_seqlens=args.dataloader_inter_document_masking,
            dynamic_cp=False,
            create_attention_mask_in_dataloader=args.create_attention_mask_in_dataloader,
            broadcast_src_rank=parallel_state.get_tensor_model_parallel_src_rank(),
            broadcast_group=group,
            cp_size=args.context_parallel_size,
            tp_rank=group.rank(),
            micro_batch_size=args.micro_batch_size,
            seq_length=args.seq_length,
            mtp_on_this_rank=needs_all,  # it then sends every key, whatever the stage
            pipeline_model_parallel_size=args.pipeline_model_parallel_size,
            is_pipeline_first_stage=first,
            is_pipeline_last_stage=last,
        )
    packed = None
    if batch["cu_seqlens"] is not None:
        batch = utils.flatten_batch_for_packed_sequences(batch)
        packed = _packing(batch["cu_seqlens"][0], int(batch["max_seqlen"]))
    positions = batch["position_ids"]
    if args.context_parallel_size > 1:
        shared = parallel_state.get_context_parallel_group()
        batch = utils.get_batch_on_this_cp_rank(batch, dynamic_cp=False, cp_group=shared)
    if args.position_embedding_type == "mrope":
        # Text has one position for time, height and width. The model takes this rank's part itself.
        batch["position_ids"] = positions.expand(3, -1, -1)
    return batch, packed


def _packing(sums: Tensor, longest: int) -> PackedSeqParams:
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=sums,
        cu_seqlens_kv=sums,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
        tokens_per_sample=get_args().seq_length,
    )
