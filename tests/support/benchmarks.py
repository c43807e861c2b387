"""The scripts in benchmarks/, which import each other by their bare names."""

import importlib
import os
import sys
from unittest import mock

import torch

from support.jobs import ROOT, preloaded_python, python, search_path

FOLDER = ROOT / "benchmarks"


def load(name):
    with mock.patch.object(sys, "path", [str(FOLDER), *sys.path]):
        return importlib.import_module(name)


def rehearse(*arguments, **settings):
    """All that the program printed on the CPU, where the benchmarks take tiny shapes."""
    start = python if torch.cuda.is_available() else preloaded_python
    path = os.pathsep.join([str(FOLDER), search_path(with_te=False)])
    return start(*arguments, CUDA_VISIBLE_DEVICES="", PYTHONPATH=path, **settings)


def table(text):
    """The cells of every line of its tables."""
    lines = [line for line in text.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
