"""Finds what a fork, or a newer Megatron, has changed in the code that our fast paths skip.

`known_code.txt` has a hash of each such function in each tested release. Run this module to print
the lines that the installed Megatron would add.
"""

import ast
import functools
import hashlib
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from megatron import core


class Skipped(NamedTuple):
    """These functions of a file, by default under `megatron/core`, and all that they call in it."""

    file: str
    functions: tuple[str, ...] = ("forward",)
    other_classes: tuple[str, ...] = ()  # those in the file that no fast path stands in for
    only_classes: tuple[str, ...] = ()  # if given, all the rest are such


_DISPATCHER_STEPS = (
    *("dispatch_preprocess", "token_dispatch", "dispatch_postprocess"),
    *("combine_preprocess", "token_combine", "combine_postprocess"),
)
PARTS = {
    "layer": [
        Skipped("transformer/transformer_layer.py", other_classes=("MoETransformerLayer",)),
        Skipped("transformer/attention.py", other_classes=("CrossAttention",)),
        Skipped("models/common/embeddings/rope_utils.py", ("apply_rotary_pos_emb",)),
        Skipped("fusions/fused_bias_dropout.py", ("get_bias_dropout_add",)),
    ],
    "latent attention": [
        Skipped(
            "transformer/multi_latent_attention.py",
            ("get_query_key_value_tensors",),
            ("FusedMLASelfAttention",),
        )
    ],
    "MLP": [Skipped("transformer/mlp.py")],
    "LoRA adapter": [
        Skipped(
            "tensor_parallel/layers.py", only_classes=("ColumnParallelLinear", "RowParallelLinear")
        )
    ],
    "experts": [
        Skipped(
            "transformer/moe/experts.py",
            other_classes=("GroupedMLP", "InferenceGroupedMLP", "SequentialMLP"),
        )
    ],
    "MoE layer": [Skipped("transformer/moe/moe_layer.py")],
    "router's gating": [
        Skipped(
            "transformer/moe/moe_utils.py",
            ("forward", "backward"),
            only_classes=("RouterGatingLinearFunction",),
        )
    ],
    "auxiliary loss": [
        Skipped("transformer/moe/moe_utils.py", ("switch_load_balancing_loss_func",))
    ],
    "dispatcher": [
        Skipped("transformer/moe/moe_layer.py", ("routed_experts_compute",)),
        Skipped(
            "transformer/moe/token_dispatcher.py", _DISPATCHER_STEPS, ("MoEFlexTokenDispatcher",)
        ),
    ],
    "all-to-all": [
        Skipped(
            "tensor_parallel/mappings.py",
            ("all_to_all", "forward", "backward"),
            only_classes=("_AllToAll",),
        )
    ],
    "DeepEP dispatcher": [
        Skipped(
            "transformer/moe/token_dispatcher.py",
            (
                *("dispatch_postprocess", "combine_preprocess", "_indices_to_multihot"),
                *("get_permuted_hidden_states_by_experts", "get_restored_hidden_states_by_experts"),
                "get_number_of_tokens_per_expert",
            ),
            (
                *("MoEAllGatherTokenDispatcher", "MoEAlltoAllTokenDispatcher"),
                *("_DispatchManager", "_HybridEPManager", "_NCCLEPManager"),
            ),
        )
    ],
    "optimizer's step": [
        Skipped(
            "optimizer/optimizer.py",
            ("step", "_copy_model_grads_to_main_grads", "_copy_main_params_to_model_params"),
            ("FP32Optimizer",),
        ),
        Skipped(
            "optimizer/distrib_optimizer.py",
            (
                *("step", "prepare_grads", "step_with_ready_grads", "_post_optimizer_step"),
                *("_copy_model_grads_to_main_grads", "_copy_main_params_to_model_params"),
            ),
        ),
        Skipped("optimizer/clip_grads.py", ("get_grad_norm_fp32", "clip_grad_by_total_norm_fp32")),
    ],
    "head": [
        Skipped("models/gpt/gpt_model.py", ("_postprocess",)),
        Skipped(
            "models/common/language_module/language_module.py", ("compute_language_model_loss",)
        ),
    ],
}


def _hashes(folder: Path, skipped: Skipped) -> Iterator[tuple[str, str]]:
    """Goes by the file, since patches made at run time are noticed on every pass instead."""
    path = folder / skipped.file
    if not path.exists():
        yield skipped.file, "missing"
        return
    source = path.read_bytes()
    lines, tree = source.splitlines(), ast.parse(source)
    classes = [
        node
        for node in tree.body
        if isinstance(node, ast.ClassDef)
        and node.name not in skipped.other_classes
        and (not skipped.only_classes or node.name in skipped.only_classes)
    ]
    defined = [*tree.body, *(node for kind in classes for node in kind.body)]
    functions = [node for node in defined if isinstance(node, ast.FunctionDef)]
    names = list(skipped.functions)
    for name in names:  # The list grows as calls are found.
        for function in (one for one in functions if one.name == name):
            text = b"\n".join(lines[function.lineno - 1 : function.end_lineno])
            yield f"{path.stem}.{name}", hashlib.sha256(text).hexdigest()[:12]
            names += sorted({*map(_own_name, ast.walk(function))} - {"", *names})


def _own_name(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute) and _own_name(node.value) == "self":
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


@functools.cache
def _known() -> set[tuple[str, ...]]:
    text = resources.files(__package__).joinpath("known_code.txt").read_text()
    return {tuple(line.split()) for line in text.splitlines()}


def unknown_functions(folder: Path, files: list[Skipped]) -> list[tuple[str, str]]:
    """The names and hashes of those that no tested release has."""
    return [entry for one in files for entry in _hashes(folder, one) if entry not in _known()]


def _edited() -> dict[str, list[tuple[str, str]]]:
    folder = Path(core.__file__).parent
    unknown = {part: unknown_functions(folder, files) for part, files in PARTS.items()}
    return {part: entries for part, entries in unknown.items() if entries}


EDITED = _edited()  # for each part that must run as Megatron wrote it, the functions and hashes

if __name__ == "__main__":
    for entries in EDITED.values():
        print(*map(" ".join, entries), sep="\n")
