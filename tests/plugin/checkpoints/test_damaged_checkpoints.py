"""A checkpoint's file that is missing, empty or cut short is named in one line, on every rank."""

import contextlib
import re
import shutil

import pytest
import torch
import torch.distributed as dist
from support.jobs import (
    DATA,
    TINY,
    losses,
    preloaded_python,
    pretrain,
    search_path,
)
from support.models import FP8, LLAMA, load, make_model, save, start_megatron
from support.ranks import run_ranks

CUTS = {"missing": None, "empty": 0.0, "half": 0.5, "last byte": 1.0}


@contextlib.contextmanager
def damaged(path, cut):
    """All ranks enter, and the first does the damage."""
    whole = path.read_bytes()
    dist.barrier()
    if dist.get_rank() == 0 and cut is None:
        path.unlink()
    elif dist.get_rank() == 0:
        path.write_bytes(whole[: min(int(len(whole) * cut), len(whole) - 1)])
    dist.barrier()
    yield
    dist.barrier()
    if dist.get_rank() == 0:
        path.write_bytes(whole)
    dist.barrier()


def assert_named(path, load_it, cuts=CUTS):
    for name in cuts:
        with damaged(path, CUTS[name]), pytest.raises(ValueError) as refusal:
            load_it()
        what = name if name in ("missing", "empty") else "cut short"
        assert re.fullmatch(f"the checkpoint file {path} is {what}.*", str(refusal.value))


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def load_each_damaged_file(folder):
    from megatron.core import dist_checkpointing

    start_megatron(tp=2)
    saved = save(make_model(**LLAMA, **FP8["delayed"]), folder)
    dist.barrier()
    names = sorted(path.name for path in folder.iterdir())
    for fields in (FP8["delayed"], {}):
        model = make_model(**LLAMA, **fields, init_method_std=0.1)
        before, request = weights(model), model.sharded_state_dict()
        for name in names:
            assert_named(folder / name, lambda model=model: load(model, folder))
        assert torch.equal(weights(model), before)
    alone = dict(validate_access_integrity=False)
    assert_named(folder / names[2], lambda: dist_checkpointing.load(request, str(folder), **alone))
    assert_named(folder / ".metadata", lambda: dist_checkpointing.load_plain_tensors(str(folder)))
    assert torch.equal(weights(load(model, folder)), weights(saved))
    return names


def test_the_core_api_names_each_file(tmp_path):
    names, _ = run_ranks(2, load_each_damaged_file, tmp_path)
    assert {".metadata", "__0_0.distcp", "__1_0.distcp", "metadata.json"} <= {*names}


def test_the_common_state_of_older_checkpoints_is_named(megatron, tmp_path):
    from megatron.core.dist_checkpointing import load_common_state_dict

    model = save(make_model(), tmp_path)
    torch.save({"iteration": 3}, tmp_path / "common.pt")
    for load_it in (lambda: load(model, tmp_path), lambda: load_common_state_dict(str(tmp_path))):
        assert_named(tmp_path / "common.pt", load_it, ["empty", "half", "last byte"])


def assert_resuming_names_each_file(root, load_it):
    """Runs inside a job, in the place of its own load."""
    state, step = root / "latest_train_state.pt", root / "latest_checkpointed_iteration.txt"
    optional = {"train_state.pt", "run_config.yaml"}  # older checkpoints have neither
    files = sorted(path for path in root.glob("iter_*/**/*") if path.is_file())
    for path in (*files, state):
        is_optional = path == state or path.name in optional
        assert_named(path, load_it, [*CUTS][is_optional:])
    with damaged(state, None):
        assert_named(step, load_it, ["missing", "empty"])
    names = " ".join({path.name for path in files})
    print(f"checked: {names}\n", end="")  # One write, so that the ranks' lines do not mix.
    with damaged(step, 0.0):  # the other record serves
        return load_it()


RESUME = """
import functools, pathlib, sys
sys.path.append("tests/plugin/checkpoints")
import megatron_plugin
from megatron_plugin import cli
megatron_plugin.enable()
from megatron.training import training
from test_damaged_checkpoints import assert_resuming_names_each_file

root, load = pathlib.Path(sys.argv[-1]), training.load_checkpoint
training.load_checkpoint = lambda *args, **kwargs: assert_resuming_names_each_file(
    root, functools.partial(load, *args, **kwargs)
)
cli.main()
"""
JOB = (
    "--mock-data --bf16 --fp8-format hybrid --deterministic-mode --use-distributed-optimizer "
    "--num-layers 2 --global-batch-size 4 --pipeline-model-parallel-size 2"
)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("torch_dist", {".metadata", "__0_0.distcp", "__1_0.distcp", "metadata.json"}),
        ("torch", {"model_optim_rng.pt", "distrib_optim.pt"}),
    ],
)
def test_pretrain_names_each_file(tmp_path, kind, names):
    flags = f"{JOB} --ckpt-format {kind}"
    whole = losses(pretrain(f"{flags} --save {tmp_path} --save-interval 3", ranks=2))
    shutil.rmtree(tmp_path / "iter_0000006")
    shutil.copy(tmp_path / "iter_0000003" / "train_state.pt", tmp_path / "latest_train_state.pt")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("3")
    arguments = f"pretrain {TINY} {flags} --load {tmp_path}".split()
    log = preloaded_python("-c", RESUME, *arguments, ranks=2, PYTHONPATH=search_path(False))
    assert names <= {*re.search("checked: (.*)", log)[1].split()}
    assert "latest_checkpointed_iteration.txt is missing or does not say 3" in log
    assert losses(log) == {step: whole[step] for step in (4, 5, 6)}


def test_pretrain_ends_every_rank_with_that_line(tmp_path):
    folder = tmp_path / "iter_0000003"
    shutil.copytree(DATA / "checkpoint-v1-experts", folder)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("3")
    shard = folder / "__1_0.distcp"
    shard.write_bytes(shard.read_bytes()[:1000])
    command = f"-m megatron_plugin pretrain --load {tmp_path} {TINY} {JOB}".split()
    log = preloaded_python(*command, ranks=2, check=False)
    assert log.count(f"error: the checkpoint file {shard} is cut short, at 1,000 of ") == 2
    assert "Traceback" not in log
