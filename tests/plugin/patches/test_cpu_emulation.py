"""Settings for which Megatron's own code calls CUDA, NCCL or Triton. They run on the CPU too."""

import pytest
import torch
from support.models import DEVICE, LLAMA, Trainer, make_model

pytestmark = pytest.mark.usefixtures("megatron")


def test_a_gather_may_stack_its_pieces():
    from megatron.core.tensor_parallel import mappings

    piece = torch.randn(2, 3, device=DEVICE)
    stack = piece.new_empty(1, 2, 3)
    mappings.torch.distributed.all_gather_into_tensor(stack, piece)
    assert torch.equal(stack[0], piece)


def test_mixing_mtps_hidden_states_draws_from_the_seed():
    def train(**fields):
        return Trainer(make_model(**LLAMA, mtp_num_layers=2, **fields)).train(2)

    mixed = train(mtp_hsm=True)
    assert torch.equal(mixed, train(mtp_hsm=True))
    assert not torch.equal(mixed, train())


@pytest.mark.every_release
def test_the_routing_map_is_padded_for_quantization():
    from megatron.core.transformer.moe.token_dispatcher import fused_pad_routing_map

    chosen = torch.arange(16, device=DEVICE)[:, None] < torch.tensor([3, 4, 9], device=DEVICE)
    padded = fused_pad_routing_map(chosen, 4).bool()
    assert padded.sum(0).tolist() == [4, 4, 12] and padded[chosen].all()
    assert chosen.sum(0).tolist() == [3, 4, 9]
