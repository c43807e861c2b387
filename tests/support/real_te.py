"""A program for stock Megatron on Transformer Engine. It loads the checkpoint `ours` from the
folder that it is given, and writes its losses and the checkpoint `theirs` there."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformer_engine.pytorch.module.base import TransformerEngineBaseModule

from support import models


def te_spec(config):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    return get_gpt_decoder_block_spec(config, use_transformer_engine=True)


def main(folder):
    from megatron.core import dist_checkpointing, parallel_state

    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    models.start_megatron.graphs = False  # never called, since it would enable te-backend
    job, results = torch.load(folder / "job.pt", weights_only=False), {}
    for name, overrides in (("bf16", {"fp8": None}), ("fp8", {})):
        # Fused accumulation would need Apex.
        fields = {**job["fields"], **overrides, "gradient_accumulation_fusion": False}
        model = models.make_model(te_spec, **fields)
        request = model.sharded_state_dict()
        state = dist_checkpointing.load(request, str(folder / "ours"), strict="raise_unexpected")
        model.load_state_dict(state)
        for _ in range(3):  # TE's delayed scaling starts from scales of one
            losses = models.token_losses(model, job["tokens"])
            losses.mean().backward()
        results[name] = losses.detach()

    results["scales"] = {
        name: [layer.fp8_meta[f"scaling_{way}"].scale[0].item() for way in ("fwd", "bwd")]
        for name, layer in model.named_modules()
        if isinstance(layer, TransformerEngineBaseModule) and ".linear_" in name
        if ".experts." not in name  # their histories start anew in te-backend
    }
    (folder / "theirs").mkdir()
    dist_checkpointing.save(model.sharded_state_dict(), str(folder / "theirs"))
    assert "megatron_plugin.patches" not in sys.modules
    torch.save(results, folder / "results.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
