"""Checks the files that `megatron.training` reads for `--load`, each before it is read.

Left alone, Megatron answers some damage by exiting with status 0, and a lost record of the latest
step by starting from random weights, and then saving over the checkpoints that are there.
"""

import inspect
import os
import re
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import yaml
from megatron.core import parallel_state

from megatron_plugin.checkpoints import damage
from megatron_plugin.checkpoints.damage import DamagedFile, check_archive, on_all_ranks
from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.patching import Original

LATEST_STATE, LATEST_STEP = "latest_train_state.pt", "latest_checkpointed_iteration.txt"
_CHECKPOINTING = "megatron.training.checkpointing"


def resolve_iteration(original: Original, load_dir: str | None, **kwargs: Any) -> Any:
    """Megatron goes by the first of the two records that exists. Every rank sees the same ones."""
    if load_dir is None or not os.path.isdir(load_dir):
        return original(load_dir, **kwargs)
    state, step = Path(load_dir, LATEST_STATE), Path(load_dir, LATEST_STEP)
    if state.exists():
        check_archive(state, "copy train_state.pt from the checkpoint to load over it")
    elif step.exists():
        damage.read(step, _check_step, "write the number of the step to load into it")
    elif not kwargs.get("ckpt_step"):
        _refuse_fresh_start(Path(load_dir))
    iteration, release, _ = found = original(load_dir, **kwargs)
    if state.exists() and not kwargs.get("ckpt_step"):
        latest = "release" if release else str(iteration)
        if not step.is_file() or step.read_bytes().strip() != latest.encode():
            notice(f"{step} is missing or does not say {latest}; going by {LATEST_STATE}")
    return found


def resolve_folder(original: Original, checkpoint: Any, **kwargs: Any) -> Any:
    _, starts_from_pretrained = found = original(checkpoint, **kwargs)
    if starts_from_pretrained and (load_dir := kwargs.get("load_dir", checkpoint.load)):
        _refuse_fresh_start(Path(load_dir))
    return found


def _check_step(path: Path) -> None:
    if (text := path.read_text().strip()) != "release" and not text.isdecimal():
        raise ValueError(text)


def _refuse_fresh_start(root: Path) -> None:
    """A first save that was cut off leaves nothing to resume from, and none of these files."""
    names = ("metadata.json", "run_config.yaml")
    whole = [path.parent.name for name in names for path in root.glob(f"iter_*/{name}")]
    if steps := [int(name[5:]) for name in whole if name[5:].isdecimal()]:
        way_out = f"write {max(steps)} into it to resume from that step, or name another folder"
        raise DamagedFile(root / LATEST_STEP, "is missing", way_out)


def get_format(original: Original, checkpoint_name: str, **kwargs: Any) -> Any:
    if "://" not in str(checkpoint_name):
        on_all_ranks(lambda: _check_folder(Path(checkpoint_name)))
    return original(checkpoint_name, **kwargs)


def load_non_persistent(original: Original, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    root, step = given["non_persistent_global_dir"], given["non_persistent_iteration"]
    if given["checkpoint"].non_persistent_ckpt_type == "global" and "://" not in str(root):
        folder = sys.modules[_CHECKPOINTING].get_checkpoint_name(root, step, return_base_dir=True)
        on_all_ranks(lambda: _check_folder(Path(folder)))
    return original(*args, **kwargs)


def _check_folder(folder: Path) -> None:
    if not folder.is_dir():
        record = LATEST_STATE if (folder.parent / LATEST_STATE).exists() else LATEST_STEP
        raise ValueError(
            f"the checkpoint {folder} is missing, though {folder.parent / record} or --ckpt-step "
            "names it; pass --ckpt-step with a step that was saved"
        )
    if (folder / "metadata.json").exists():
        damage.check_distributed(folder, damage.own_share())
    elif part := next(folder.glob("mp_rank_*"), None):
        _check_torch_format(folder, part)
    elif damage.contents(folder)[1] or (folder / "common.pt").exists():  # else it is torch's own
        raise DamagedFile(folder / "metadata.json", "is missing")
    if (folder / "train_state.pt").exists():  # older checkpoints lack these two
        check_archive(folder / "train_state.pt")
    if (folder / "run_config.yaml").exists():
        damage.read(folder / "run_config.yaml", _check_run_config)


def _check_torch_format(folder: Path, any_part: Path) -> None:
    """Every rank reads the first part for its flags, and then its own."""
    if parallel_state.model_parallel_is_initialized():
        name = Path(sys.modules[_CHECKPOINTING].get_checkpoint_name("", 0))
        own = folder / name.parent.name / name.name
        other_sizes = "copy it again, or load with the parallel sizes that saved the checkpoint"
        check_archive(own, damage.WAY_OUT if own.parent.exists() else other_sizes)
    check_archive(folder / re.sub(r"\d", "0", any_part.name) / "model_optim_rng.pt")


def _check_run_config(path: Path) -> None:
    """Half of it may well parse. Its sections are sorted, and a load reads none after `train`."""
    text = path.read_text()
    config: Any = yaml.compose(text, yaml.SafeLoader)
    sections = {key.value for key, _ in config.value}
    if "_target_" in sections and not ("train" in sections and text.endswith("\n")):
        raise EOFError


def load_checkpoint(
    original: Original, ddp_model: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """In the `torch` format, only the course of the load tells if it needs `distrib_optim.pt`."""
    module, name = sys.modules[_CHECKPOINTING], "get_distributed_optimizer_checkpoint_name"
    name_file = getattr(module, name)

    def name_checked_file(model_file: str) -> str:
        path = name_file(model_file)
        on_all_ranks(lambda: check_archive(Path(path)) if _reads_shards(optimizer) else None)
        return path

    with mock.patch.object(module, name, name_checked_file):
        return original(ddp_model, optimizer, *args, **kwargs)


def _reads_shards(optimizer: Any) -> bool:
    return any(
        hasattr(part, "load_parameter_state_from_dp_zero")
        and not part.is_stub_optimizer
        and part.data_parallel_group.rank() == 0
        for part in getattr(optimizer, "chained_optimizers", [optimizer])
    )
