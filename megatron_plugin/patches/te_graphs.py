"""Runs `cuda_graph_impl="transformer_engine"` on Megatron's own per-layer graphs."""

from argparse import Namespace
from collections.abc import Sequence

from megatron.core.transformer import TransformerConfig, cuda_graphs
from megatron.core.transformer.cuda_graphs import TECudaGraphHelper
from torch import nn

from megatron_plugin.config.validation import uses_backend
from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.patching import Feature, IfMissing, Original, Patch, wrap


def _with_local_graphs(
    original: Original, args: Namespace, *others: object, **kwargs: object
) -> Namespace:
    """TE's graphs and Megatron's own both hold single layers, and take the same list of modules.
    `args` are the flags, or a config."""
    asked_for = "none" if getattr(args, "external_cuda_graph", False) else "transformer_engine"
    if uses_backend(args) and args.cuda_graph_impl == asked_for:
        args.cuda_graph_impl, args.external_cuda_graph = "local", False
        notice("cuda_graph_impl='transformer_engine' runs as 'local', on Megatron's own graphs")
    return original(args, *others, **kwargs)


def is_local(config: TransformerConfig) -> bool:
    """It also takes a framework's config of a model that knows no graphs."""
    return getattr(config, "cuda_graph_impl", None) == "local" and uses_backend(config)


def _helper_init(
    original: Original,
    helper: TECudaGraphHelper,
    model: Sequence[nn.Module],
    config: TransformerConfig,
    *args: object,
    **kwargs: object,
) -> None:
    """It gets no layers, since the schedule captures them at the end of the first step."""
    if not is_local(config):
        return original(helper, model, config, *args, **kwargs)
    helper.model, helper.config, helper.callables_per_chunk = model, config, []
    helper._capture_finished = helper._graphs_created = False
    return None


def _create(original: Original, helper: TECudaGraphHelper) -> None:
    if not is_local(helper.config):
        return original(helper)
    helper._capture_finished = helper._graphs_created = True
    return None


def _delete(original: Original, helper: TECudaGraphHelper) -> None:
    if not is_local(helper.config):
        return original(helper)
    cuda_graphs.delete_cuda_graphs()
    helper._graphs_created = False
    return None


_TE_GRAPHS = "that kind of graph is captured by TE"

FEATURE = Feature(
    "cuda_graph_impl='transformer_engine'",
    [
        Patch(
            "core.transformer.transformer_config:TransformerConfig.__post_init__",
            wrap(_with_local_graphs),
            _TE_GRAPHS,
        ),
        Patch(
            "training.arguments:validate_args",
            wrap(_with_local_graphs),
            _TE_GRAPHS,
            everywhere=True,
        ),
        *(
            Patch(
                f"core.transformer.cuda_graphs:TECudaGraphHelper.{method}",
                wrap(wrapper),
                "a training loop that was written for TE's graphs calls it",
                if_missing=IfMissing.SKIP,
            )
            for method, wrapper in (
                ("__init__", _helper_init),
                ("create_cudagraphs", _create),
                ("delete_cuda_graphs", _delete),
            )
        ),
    ],
    is_configured=lambda config: config.cuda_graph_impl != "none",
)
