"""Statistics, dumps, TensorBoard and W&B only observe training, so a failed write never ends it."""

import contextlib
import io
import re
import resource
import shutil
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support.jobs import losses, pretrain, search_path
from support.models import FP8, LLAMA, Trainer, make_model, start_megatron
from support.ranks import run_ranks
from support.statistics import records

from megatron_plugin.cli.report import reading

FC1 = "decoder.layers.0.mlp.linear_fc1"
STEPS = range(1, 5)


@contextlib.contextmanager
def size_limit(size):
    """As on a full disk, a write past the limit lands in part, and then fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        # A module that is first imported now would leave its bytecode cut short, for all to read.
        with mock.patch.object(sys, "dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def full(folder):
    return size_limit(100)


def room_for_half_a_line(folder):
    return size_limit(max(path.stat().st_size for path in folder.glob("*.jsonl")) + 50)


def removed(folder):
    shutil.rmtree(folder)
    return contextlib.nullcontext()


@contextlib.contextmanager
def out_of_reach(folder):
    """Root ignores permissions, so a link to nowhere stands for a folder that refuses writes."""
    aside = folder.rename(folder.with_name("aside"))
    folder.symlink_to(folder.with_name("unmounted") / "folder")
    yield
    folder.unlink()
    aside.rename(folder)


def train(folder=None, fault=None, failing=(), **sizes):
    """The weights after four steps, and the warnings. `fault` acts in the `failing` steps."""
    rules = dict(statistics=[{}], dumps=[dict(layers=FC1, every=1)], statistics_folder=folder)
    start_megatron(**sizes, **rules if folder else {})
    split = dict(sequence_parallel=True) if sizes else {}
    trainer = Trainer(make_model(**LLAMA, **FP8["tensorwise"], **split))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for step in STEPS:
            with fault(folder) if step in failing else contextlib.nullcontext():
                trainer.step()
    weights = torch.cat([p.detach().flatten().cpu() for p in trainer.model.parameters()])
    return weights, re.findall(".*cannot write.*", printed.getvalue())


def whole_steps(folder):
    """Those in the log, and those with dumps. Whatever lies in the folder must be readable."""
    reading.read(folder, pytest.fail)
    assert not [path for path in folder.glob("*.jsonl") if not path.read_text().endswith("}\n")]
    dumps = [path for path in (folder / "dumps").rglob("*") if path.is_file()]
    assert all(load_file(path)["values"].numel() for path in dumps)
    logged = [record["step"] for record in records(folder) if record["layer"] == FC1]
    return logged, sorted({int(path.parts[-3].removeprefix("step-")) for path in dumps})


@pytest.mark.parametrize(
    ("fault", "failing", "logged", "dumped"),
    [
        (full, [1, 2], [3, 4], [3, 4]),
        (full, [2, 4], [1, 3], [1, 3]),
        (room_for_half_a_line, [3], [1, 2, 3, 4], [1, 2, 4]),
        (removed, [2, 3], [3, 4], [3, 4]),
        (out_of_reach, [2, 3], [1, 4], [1, 4]),
    ],
    ids=["at-first", "now-and-then", "half-a-line", "removed", "out-of-reach"],
)
def test_training_goes_on_and_writing_resumes(megatron, tmp_path, fault, failing, logged, dumped):
    folder = tmp_path / "statistics"
    expected, _ = train()
    weights, [warning] = train(folder, fault, failing)
    assert torch.equal(weights, expected)
    assert f"rank 0 cannot write statistics or dumps to {folder}: " in warning
    assert whole_steps(folder) == (logged, dumped)


def one_rank_fails(folder):
    expected, _ = train(tp=2)
    found = []
    for rank in range(2):
        failing = [1, 3] if rank == dist.get_rank() else []
        weights, warnings = train(folder / str(rank), full, failing, tp=2)
        found.append((torch.equal(weights, expected), warnings))
    return found


def test_the_other_ranks_do_not_wait_for_one_that_cannot_write(tmp_path):
    for rank, runs in enumerate(run_ranks(2, one_rank_fails, tmp_path)):
        for failing, (is_same, warnings) in enumerate(runs):
            assert is_same and len(warnings) == (rank == failing)
            assert all(f"rank {rank} cannot write" in warning for warning in warnings)
    assert [whole_steps(tmp_path / rank)[0] for rank in "01"] == [[1, 2, 3, 4], [2, 4]]


# W&B fails from the second step on, and TensorBoard's folder is out of reach in the third.
WANDB = """
import os, pathlib
board = pathlib.Path(os.environ["BOARD"])
config = type("Config", (), {"update": lambda *args, **kwargs: None})()
def init(**settings): pass
def finish(): pass
def log(values, step=None):
    from megatron.training import get_tensorboard_writer
    get_tensorboard_writer().flush()
    if step == 3 and not board.is_symlink():
        board.rename(board.with_name("aside"))
        board.symlink_to(board.with_name("unmounted") / "folder")
    if step == 4 and board.is_symlink():
        board.unlink()
    if step > 1:
        raise BrokenPipeError(32, "Broken pipe")
"""


def test_pretrain_outlasts_tensorboard_and_wandb(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    (tmp_path / "wandb.py").write_text(WANDB)
    options, board = tmp_path / "options.yaml", tmp_path / "board"
    options.write_text(f"statistics_folder: log\nstatistics: [{{layers: {FC1}, stats: max}}]")
    log = pretrain(
        f"--mock-data --bf16 --tensorboard-dir {board} --wandb-project p --wandb-exp-name e "
        f"--wandb-save-dir {tmp_path / 'runs'} --num-layers 2 --global-batch-size 4",
        TE_BACKEND_CONFIG=str(options),
        PYTHONPATH=f"{tmp_path}:{search_path(False)}",
        BOARD=str(board),
    )
    assert list(losses(log)) == [1, 2, 3, 4, 5, 6] and "Traceback" not in log
    assert re.findall("cannot write to (.*?):", log) == ["W&B", "TensorBoard"]
    for folder, steps in ((tmp_path / "aside", [1, 2, 3]), (board, [5, 6])):
        read = events.EventAccumulator(str(folder)).Reload()
        assert [point.step for point in read.Scalars(f"fp8/{FC1}/weight/max")] == steps
    assert [point.step for point in read.Scalars("lm loss")] == [4, 5, 6]
