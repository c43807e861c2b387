"""`tp_comm_overlap`: tensor-parallel communication beside the GEMMs."""

from typing import Any

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlock

from megatron_plugin.config import overlap_settings
from megatron_plugin.patches.targets import BLOCKS
from megatron_plugin.runtime.patching import Feature, IfMissing, Original, Patch, replace_with, wrap
from te_backend.parallel.tensor.bootstrap import prepare_bootstrap


def _initialize_tp_communicators(config: TransformerConfig | None = None, **given: Any) -> None:
    if config is None:  # It is given no arguments, and reads the flags.
        from megatron.training import get_args

        given = vars(get_args())
    overlap_settings.select(given.get("tp_comm_overlap_cfg"))


def _block_init(
    original: Original, block: TransformerBlock, *args: object, **kwargs: object
) -> None:
    original(block, *args, **kwargs)
    if block.config.tp_comm_overlap:
        prepare_bootstrap(block.config.tp_comm_bootstrap_backend)


def _without_overlap(required: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in required.items() if name != "tp_comm_overlap"}


FEATURE = Feature(
    "tp_comm_overlap",
    [
        Patch(
            "training.initialize:_initialize_tp_communicators",
            replace_with(_initialize_tp_communicators),
            "it would set up TE's buffers; ours are registered at first use",
        ),
        *(
            Patch(f"{block}.__init__", wrap(_block_init), "all ranks must start MPI together")
            for block in BLOCKS
        ),
        Patch(
            "training.determinism:ARG_VALUES_REQUIRED_FOR_DETERMINISM",
            _without_overlap,
            "our overlap sums in a fixed order",
            if_missing=IfMissing.SKIP,
        ),
    ],
    is_configured=lambda config: config.tp_comm_overlap,
)
