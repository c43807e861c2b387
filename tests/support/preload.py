"""What the fork server does once, in a real job's order, for all processes that it forks."""

import argparse
import hashlib
import importlib
import multiprocessing.util
import os
import pickle
import sys
from pathlib import Path

import numpy
import pytest  # noqa: F401  (a rank imports the module of its test)

import megatron_plugin
from megatron_plugin.config import options
from megatron_plugin.runtime import import_hook
from support import forked, gloo
from support.unstarted_cuda import unstarted_cuda

INDEX_BUILDERS = {
    "megatron.core.datasets.gpt_dataset": "_build_shuffle_index",
    "megatron.core.datasets.helpers": "build_sample_idx",
}


def read_the_flags_help_once(compat):
    """For each job's `--help`, Megatron would parse the source of all its config classes."""
    factory = compat.find("training.argument_utils:ArgumentGroupFactory")
    if read := getattr(factory, "_get_field_docstrings", None):
        known = {}

        def remembered(self, config):
            if config not in known:
                known[config] = read(self, config)
            return dict(known[config])

        factory._get_field_docstrings = remembered
        compat.find("training.arguments:add_megatron_arguments")(argparse.ArgumentParser())


def share_indices(module):
    """Mock data has millions of samples, which every rank of every job would index alike."""
    if not (name := INDEX_BUILDERS.get(module.__name__)):
        return
    build = getattr(module, name)

    def remembered(*args, **kwargs):
        digest = hashlib.sha256(pickle.dumps((args, kwargs))).hexdigest()
        path = Path(multiprocessing.util.get_temp_dir(), f"{digest}.npy")
        if not path.exists():
            numpy.save(own := path.with_stem(str(os.getpid())), build(*args, **kwargs))
            own.replace(path)
        return numpy.load(path, mmap_mode="r")

    setattr(module, name, remembered)


def preload():
    # The mixers' packages start CUDA as Megatron imports them. Ranks use `support.mixers` instead.
    sys.modules.update(dict.fromkeys(("causal_conv1d", "fla", "mamba_ssm", "tilelang")))
    megatron_plugin.enable()
    options._selected = None  # Each process reads its own TE_BACKEND_CONFIG.
    from megatron_plugin.runtime import compat

    for module in ("training.training", "core.tokenizers.text", "core.datasets.gpt_dataset"):
        compat.find(f"{module}:__name__")
    for module in os.environ.get("TESTS_PRELOAD", "").split():
        importlib.import_module(module)
    gloo.share_one_thread()
    read_the_flags_help_once(compat)
    import_hook.for_each_megatron_module(share_indices)
    forked.prepare_to_fork()


with unstarted_cuda():
    preload()
