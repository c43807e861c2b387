"""Context parallelism in two levels, and in groups that change from microbatch to microbatch."""

import json
from unittest import mock

import pytest
import torch.distributed as dist
from support.attention import share
from support.jobs import TINY, losses, preloaded_python, pretrain
from support.models import FP32, LLAMA, SEQUENCE, make_model, start_megatron, train
from support.numerics import error
from support.ranks import run_ranks
from support.sequences import packed_losses, shared_losses

SLOTS = [16, 8, 0, 8, 32]  # Four ranks cut each into eight chunks.


def train_shared(levels):
    from support import sequences

    start_megatron(cp=dist.get_world_size(), cp_levels=levels)
    fields = dict(LLAMA, **FP32, num_layers=1, init_method_std=0.15, log_max_attention_logit=True)
    fields |= dict(cp_comm_type="a2a+p2p", hierarchical_context_parallel_sizes=levels)
    found = []
    for forward in (shared_losses, packed_losses):
        model = make_model(**fields, softmax_type="learnable")
        with mock.patch.object(sequences, "SLOTS", SLOTS):
            results = train(model, forward=forward)
        logits = model.decoder.layers[0].self_attention.core_attention.current_max_attn_logits
        dist.all_reduce(logits, dist.ReduceOp.MAX)
        found.append((*results, logits))
    return found


def test_a2a_within_pairs_and_p2p_between_them_match_one_rank(one_rank):
    expected = train_shared(None)
    for rank, results in enumerate(run_ranks(4, train_shared, [2, 2])):
        for found, wanted, slots in zip(results, expected, ([SEQUENCE], SLOTS), strict=True):
            assert error(found[0], share(wanted[0].t(), slots, 4, rank).t()) < 1e-4
            assert error(found[1], wanted[1]) < 1e-4 and error(found[2], wanted[2]) < 1e-4


LENGTHS = dict(min_seq_len=6, max_seq_len=64, mean_seq_len=24, lognormal_sigma=1.1)
DATA = json.dumps(dict(mode="distribution", type="lognormal", **LENGTHS), separators=",:")
JOB = (
    "--num-layers 1 --swiglu --position-embedding-type rope --hidden-dropout 0 --lr 1e-3 "
    "--attention-dropout 0 --micro-batch-size 1 --global-batch-size 4 --seq-length 64 "
    "--max-position-embeddings 64 --mock-data --eval-iters 0"
)
PACKED = (
    f"{JOB} --use-varlen-dataset --calculate-per-token-loss "
    f"--varlen-mock-dataset-config-json {DATA}"
)
DYNAMIC = f"{PACKED} --dynamic-context-parallel --max-seqlen-per-dp-cp-rank 32"
TWO_LEVELS = (
    f"{JOB} --context-parallel-size 4 --cp-comm-type a2a+p2p "
    "--hierarchical-context-parallel-sizes 2 2"
)


def test_dynamic_groups_give_the_losses_of_one_rank():
    one = losses(pretrain(f"{PACKED} --max-seqlen-per-dp-cp-rank 64"))
    assert len(one) == 6 and losses(pretrain(DYNAMIC, ranks=2)) == pytest.approx(one, rel=1e-5)


def test_megatrons_spelling_of_all_gather_gives_the_same_losses():
    job = f"{JOB} --train-iters 2 --context-parallel-size 2 --cp-comm-type"
    found, expected = (losses(pretrain(f"{job} {x}", ranks=2)) for x in ("allgather", "all_gather"))
    assert len(found) == 2 and found == expected


# Megatron refuses its own deterministic mode with dynamic groups.
IN_ORDER = """
import torch
from megatron_plugin.cli import main

torch.use_deterministic_algorithms(True, warn_only=True)
main()
"""


@pytest.mark.parametrize(("flags", "ranks"), [(DYNAMIC, 2), (TWO_LEVELS, 4)], ids=["2", "4"])
def test_a_job_in_fp8_resumes_exactly(tmp_path, flags, ranks):
    flags += f" --bf16 --fp8-format hybrid --train-iters 4 --save {tmp_path} --save-interval 2"
    job = "-c", IN_ORDER, "pretrain", *f"{TINY} {flags}".split()
    whole, resumed = (
        preloaded_python(*job, *more, ranks=ranks, NCCL_ALGO="Ring")
        for more in ([], ["--load", str(tmp_path), "--ckpt-step", "2"])
    )
    assert "compute in FP8" in whole
    assert losses(resumed) == {step: losses(whole)[step] for step in (3, 4)}
