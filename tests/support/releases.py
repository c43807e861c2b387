"""Which tests apply to megatron-core 0.16, and which of them CI runs there.

A pattern is `file::function[parameters]` without the `test_` prefixes. Its one wildcard is `*`.
"""

import importlib.metadata
import re

IS_OLD = importlib.metadata.version("megatron-core").startswith("0.16.")

# What that release lacks, and the tests that need it.
INAPPLICABLE = {
    "megatron.training": """
        demo::* apex::* *::pretrain_* pretrain::* selection::*selects_it* selection::enable_*
        selection::importing_* memory_savers::interleaved_* sequences::documents_reach_*
        statistics::an_interleaved_job_* settings::every_hook_* beside_te::*
        pretrain_flags::*
    """,
    "0.21's checkpoint format and key aliases": """
        checkpoints::a_version_1_* checkpoints::*_the_local_spec[experts]
    """,
    "HybridModel": "other_models::*hybrid* sequences::*hybrid* settings::*hybrid*",
    "CUDA graphs that work here": """
        graphs::* *::graphs_* *::cuda_graphs_* *::*_cuda_graph* memory_savers::refusals[*cuda_graph*
    """,
    "a working list as cp_comm_type": "sequences::shared[gpt-rows]",
    "MTP's loss weighted by the tokens of all CP ranks": "sequences::shared[mtp-rows]",
    "a config field that the test names": """
        fields::* settings::refusals_name_* settings::an_opt_in_* settings::what_is_lacking_*
        memory_savers::fraction memory_savers::the_limit_* memory_savers::refusals[*delta_offload*
    """,
}

# `-m both_releases`. It has to fit a few minutes, so it takes each difference about once.
SELECTION = """
    invisible_fusion::*[experts] invisible_fusion::*[True-tied] invisible_fusion::a_patched_*
    invisible_fusion::gathered_* invisible_fusion::*biases_apart scoring::*[moe]
    scoring::*[True-bf16-delayed]
    releases::* check::two_ranks_pass_* blocks::*
    model::one_seed_* model::fp8_follows_* model::without_ddp_* model::the_stock_te_*
    model::opt_ins_*[blockwise-all] other_models::mla* other_models::multi_token_*
    other_models::bert other_models::t5* other_models::tensor_*
    experts::against_*[llama] experts::against_*[shared-overlap] experts::against_*[other-*
    experts::fusions_*[blockwise] experts::histories_* experts::two_ranks_*
    parallelism::*[tp-sp-pp] parallelism::an_* parallelism::data_*
    overlap::the_core_api_* sequences::context_parallelism_*[cp]
    sequences::packed_equals_* memory_savers::offload_and_recompute_*[blockwise]
    memory_savers::each_named_* checkpoints::resume_is_exact[history-of-one]
    checkpoints::an_unreadable_* checkpoints::*_the_local_spec[dense]
    fp8_parameters::two_ranks_* fp8_parameters::weights_cross_*
    statistics::watching_*[moe-blockwise] statistics::dumps_*
"""


def name_of(item):
    return f"{item.path.stem.removeprefix('test_')}::{item.name.removeprefix('test_')}"


def matches(name, patterns):
    return any(re.fullmatch(re.escape(p).replace(r"\*", ".*"), name) for p in patterns.split())


def lacking(name):
    """What the installed release lacks for a test, or for a named part of one."""
    found = (what for what, patterns in INAPPLICABLE.items() if matches(name, patterns))
    return next(found, None) if IS_OLD else None
