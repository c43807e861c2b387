"""`defer_embedding_wgrad_compute`, against the same job without it."""

import re

import pytest
from support.jobs import losses, pretrain

JOB = "--pipeline-model-parallel-size 2 --num-layers 2 --mock-data --train-iters 3 --eval-iters 0"
OVERLAP = "--use-distributed-optimizer --overlap-grad-reduce"
UNTIED = "--untie-embeddings-and-output-weights"


@pytest.mark.parametrize(
    ("ranks", "flags", "limit"),
    [
        (2, "--mtp-num-layers 1 --position-embedding-type rope", 0),
        (4, f"{OVERLAP} {UNTIED} --num-layers 4 --num-layers-per-virtual-pipeline-stage 1", 1),
        (4, f"{OVERLAP} --no-align-grad-reduce", 0),
        (4, "--tensor-model-parallel-size 2 --sequence-parallel", 3),
    ],
    ids=["mtp", "interleaved", "tied", "sequence-parallel"],
)
def test_it_changes_neither_losses_nor_gradients(ranks, flags, limit):
    plain, deferred = (
        pretrain(f"{JOB} {flags} {more}", ranks=ranks)
        for more in ("", f"--defer-embedding-wgrad-compute --wgrad-deferral-limit {limit}")
    )
    assert len(losses(plain)) == 3 and losses(deferred) == pytest.approx(losses(plain), abs=1e-5)
    norms = [[*map(float, re.findall(r"grad norm: (\S+)", log))] for log in (plain, deferred)]
    assert len(norms[0]) == 3 and norms[1] == pytest.approx(norms[0], abs=1.5e-3)
