import json
import sys

import pytest
import torch.distributed as dist
from support.jobs import python

from te_backend.parallel.tensor import bootstrap

START = """
import json, os, sys, time
from pathlib import Path
from megatron_plugin.runtime.launchers import adopt_launcher
launcher = adopt_launcher()
import torch.distributed as dist
from te_backend.parallel.tensor.bootstrap import bootstrap_for
dist.init_process_group("gloo")
rank, folder = dist.get_rank(), Path(sys.argv[1])
"""
GROUPS = """
dist.new_group([0])  # as with Megatron's embedding group, some ranks are in more groups than others
group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
seen = {"launcher": launcher}
# The two groups make different calls, so no call can lean on ranks outside its group.
for turn, backend in enumerate(["mpi", "nccl", "gloo", *["gloo", "mpi"] * (rank % 2)]):
    ranks = bootstrap_for(group, backend)
    gathered = ranks.all_gather({"from": "x" * 100 * rank})
    time.sleep(0.05 * ranks.rank)
    (folder / f"{turn}-{rank}").touch()
    ranks.barrier()
    arrived = all((folder / f"{turn}-{other}").exists() for other in ranks.ranks)
    seen[backend] = [ranks.rank, ranks.ranks, [len(each["from"]) for each in gathered], arrived]
(folder / f"{rank}.json").write_text(json.dumps(seen))
dist.barrier()
dist.destroy_process_group()
"""


def test_groups_that_interleave_under_mpirun(tmp_path):
    pytest.importorskip("mpi4py")
    python("-c", START + GROUPS, tmp_path, ranks=4, launcher="mpirun")
    for rank in range(4):
        members = [rank % 2, rank % 2 + 2]
        expected = [rank // 2, members, [100 * member for member in members], True]
        seen = json.loads((tmp_path / f"{rank}.json").read_text())
        assert seen == {"launcher": "Open MPI", **dict.fromkeys(bootstrap.BACKENDS, expected)}


@pytest.mark.parametrize("failure", ["raise ValueError('it broke')", "sys.exit('it broke')"])
def test_a_rank_that_fails_ends_the_job(failure):
    pytest.importorskip("mpi4py")
    script = f"""
import sys, time
from te_backend.parallel.tensor.bootstrap import mpi_world
if mpi_world().rank == 1:
    {failure}
time.sleep(30)
print("still", "waiting")
"""
    log = python("-c", script, ranks=2, launcher="mpirun", check=False)
    assert "it broke" in log
    assert "still waiting" not in log


@pytest.mark.usefixtures("one_rank")
def test_what_cannot_work_is_refused_with_a_way_out(monkeypatch):
    with pytest.raises(ValueError, match="'ucc'; choose nccl, gloo or mpi"):
        bootstrap.bootstrap_for(dist.group.WORLD, "ucc")

    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(RuntimeError, match=r"rank 0 .*pip install mpi4py.*nccl or gloo"):
        bootstrap.bootstrap_for(dist.group.WORLD, "mpi")
    assert bootstrap.bootstrap_for(dist.group.WORLD, "gloo").all_gather(7) == [7]

    monkeypatch.setattr(bootstrap, "mpi_world", lambda: type("World", (), dict(rank=1, size=2)))
    with pytest.raises(RuntimeError, match="rank 1 of 2 in MPI's world, but rank 0 of 1"):
        bootstrap.bootstrap_for(dist.group.WORLD, "mpi")

    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with pytest.raises(RuntimeError, match="torchrun started it"):
        bootstrap.bootstrap_for(dist.group.WORLD, "mpi")
