"""The only code that changes Megatron. Each file holds the patches of one feature."""

import functools
import warnings

import torch

from megatron_plugin.patches import (
    attention,
    audio,
    backward_thread,
    batch_invariance,
    checkpoints,
    cpu_emulation,
    cuda_graphs,
    datasets,
    debug,
    deferred_wgrad,
    expert_overlap,
    fp8_params,
    fp8_state,
    frameworks,
    fsdp,
    fusion,
    generation,
    graph_rng,
    installed_te,
    local_norm,
    loss,
    mla,
    modelopt,
    models,
    moe,
    moe_graphs,
    multimodal,
    offload,
    optimizer,
    optimizer_offload,
    optimizer_state,
    optimizer_step,
    overlap,
    param_buffers,
    params_norm,
    qk_clip,
    ragged_gemms,
    recompute,
    router,
    te_fusions,
    te_graphs,
    te_names,
    trainer,
    validation,
    wgrad,
)
from megatron_plugin.runtime import compat, patching

# Where features patch one target, a later one wraps an earlier one.
FEATURES = (
    te_names.FEATURE,
    validation.FEATURE,
    te_fusions.FEATURE,
    fp8_state.FEATURE,
    param_buffers.FEATURE,
    overlap.FEATURE,
    optimizer.FEATURE,
    optimizer_state.FEATURE,
    optimizer_offload.FEATURE,
    optimizer_step.FEATURE,
    te_graphs.FEATURE,
    cuda_graphs.FEATURE,
    graph_rng.FEATURE,
    *attention.FEATURES,
    mla.FEATURE,
    qk_clip.FEATURE,
    recompute.FEATURE,
    checkpoints.FEATURE,
    fp8_params.FEATURE,
    *fsdp.FEATURES,
    wgrad.FEATURE,
    deferred_wgrad.FEATURE,
    expert_overlap.FEATURE,
    expert_overlap.OVERLAP_FEATURE,
    *loss.FEATURES,
    *models.FEATURES,
    *multimodal.FEATURES,
    audio.FEATURE,
    local_norm.FEATURE,
    modelopt.FEATURE,
    fusion.FEATURE,
    moe.FEATURE,
    moe_graphs.FEATURE,
    router.FEATURE,
    ragged_gemms.FEATURE,
    batch_invariance.FEATURE,
    offload.FEATURE,
    offload.OVERLAP_FEATURE,
    trainer.FEATURE,
    params_norm.FEATURE,
    datasets.FEATURE,
    backward_thread.FEATURE,
    debug.FEATURE,
    *generation.FEATURES,
)


@functools.cache
def install() -> None:
    if not compat.IS_TESTED:
        oldest, *_, newest = compat.TESTED_RELEASES
        warnings.warn(
            f"te-backend is tested on megatron-core {oldest} to {newest}, and will try "
            f"{compat.VERSION}. A feature that it cannot patch there is refused by name",
            stacklevel=1,
        )
    # These three rebind a module's names, so they come before the patches that wrap them.
    installed_te.install()
    te_names.install()
    if torch.cuda.is_available():
        patching.install(FEATURES)
    else:
        cpu_emulation.install()
        patching.install((*FEATURES, cpu_emulation.FEATURE))
    frameworks.install()
