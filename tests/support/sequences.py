"""Forward passes for `Trainer` over packed sequences, and over those shared among ranks."""

import torch

from support.attention import sums
from support.models import DEVICE

LENGTHS, SLOTS = [9, 1, 0, 8, 30], [12, 4, 4, 12, 32]  # the 64 tokens of a batch


def own_part(batch):
    from megatron.core import parallel_state, utils

    group = parallel_state.get_context_parallel_group()
    if not hasattr(utils, "get_thd_batch_on_this_cp_rank"):
        return utils.get_batch_on_this_cp_rank(batch, False, group)
    if "cu_seqlens" not in batch:
        return utils.get_batch_on_this_cp_rank(batch, group)
    sizes = batch["cu_seqlens"][0], batch["cu_seqlens_padded"][0], torch.tensor([max(SLOTS)])
    return utils.get_thd_batch_on_this_cp_rank(batch, *sizes)[0]


def shared_losses(model, tokens):
    positions = torch.arange(tokens.shape[1] - 1, device=DEVICE).repeat(len(tokens), 1)
    own = dict(tokens=tokens[:, :-1], labels=tokens[:, 1:], position_ids=positions)
    own = own_part({key: value.contiguous() for key, value in own.items()})
    return model(own["tokens"], own["position_ids"], None, labels=own["labels"])


def packed_losses(model, tokens):
    """Padding has a loss of zero."""
    from megatron.core.packed_seq_params import PackedSeqParams

    lengths, slots = sums(LENGTHS, DEVICE), sums(SLOTS, DEVICE)
    positions = torch.cat([torch.arange(slot, device=DEVICE) for slot in SLOTS])
    is_real = positions < torch.tensor(LENGTHS).repeat_interleave(torch.tensor(SLOTS)).to(DEVICE)
    own = dict(tokens=tokens[:, :-1], labels=tokens[:, 1:], position_ids=positions)
    own |= dict(loss_mask=is_real.float(), cu_seqlens=lengths, cu_seqlens_padded=slots)
    own = own_part({key: value.reshape(1, -1) for key, value in own.items()})
    params = PackedSeqParams("thd", lengths, lengths, slots, slots, max(SLOTS), max(SLOTS))
    keywords = dict(labels=own["labels"], packed_seq_params=params)
    if model.config.mtp_num_layers:
        keywords["loss_mask"] = own["loss_mask"]
    return model(own["tokens"], own["position_ids"], None, **keywords) * own["loss_mask"]


def one_by_one(model, tokens):
    """What `packed_losses` should give, from a pass for each sequence."""
    inputs, labels = (x.reshape(1, -1).split(SLOTS, 1) for x in (tokens[:, :-1], tokens[:, 1:]))
    found = []
    for length, own, wanted in zip(LENGTHS, inputs, labels, strict=True):
        losses = torch.zeros(own.shape, device=DEVICE)
        if length:
            positions = torch.arange(length, device=DEVICE)[None]
            losses[:, :length] = model(own[:, :length], positions, None, labels=wanted[:, :length])
        found.append(losses)
    return torch.cat(found, 1)
