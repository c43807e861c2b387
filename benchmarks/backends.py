"""Picks the backend of a process that will run `pretrain`, before it imports Megatron."""

import os
import sys

BACKENDS = ("te", "te_backend")


def select(backend: str) -> None:
    if backend == "te_backend":
        import megatron_plugin

        sys.modules["transformer_engine"] = None  # as on a machine that does not have it
        megatron_plugin.enable()
        return
    from megatron_plugin.cli.check.apex_wgrad import provide_apex_wgrad

    os.environ.pop("TE_BACKEND", None)  # or both sides would be ours
    provide_apex_wgrad()
    from megatron.core.datasets import utils
    from megatron.training import initialize, kernel_warmup

    # The wheel has the dataset helper built, and the two warm-ups only compile early.
    utils.compile_helpers = lambda: None
    initialize._warmup_jit_function = kernel_warmup._warmup_training_kernels = lambda *_, **__: None
