"""The flags, and what can be refused before torch is imported."""

import argparse
import os
import sys
from pathlib import Path

from megatron_plugin.cli.parser import Parser
from megatron_plugin.runtime.launchers import adopt_launcher

RECIPES = ("bf16", "delayed", "tensorwise", "blockwise")


def main(arguments: list[str]) -> None:
    flags = _parser().parse_args(arguments)
    try:
        launcher = adopt_launcher()
        rank, size = _place()
        if flags.tp and size % flags.tp:
            raise ValueError(f"--tp {flags.tp} does not divide the world size, which is {size}")
        if flags.json and flags.junit and flags.json.resolve() == flags.junit.resolve():
            raise ValueError("--json and --junit name the same file; give each its own")
        for path in filter(None, (flags.json, flags.junit) if rank == 0 else ()):
            path.write_text("")  # so that no earlier report outlives a job that is killed
    except ValueError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: cannot write {error.filename}: {error.strerror}")
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # as in any Megatron job with TP
    if size > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does, and mpirun does not

    from megatron_plugin.cli.check import plan

    plan.run(flags, launcher, rank, size)


def _place() -> tuple[int, int]:
    size = int(os.environ.get("WORLD_SIZE") or 1)
    if size == 1:
        return 0, 1
    if unset := [key for key in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(key)]:
        raise ValueError(
            f"WORLD_SIZE is {size}; set {', '.join(unset)} too, or use torchrun, mpirun or srun"
        )
    return int(os.environ["RANK"]), size


def _parser() -> Parser:
    parser = Parser(
        prog="te-backend check",
        description="Checks kernels, overlap and training on every rank, and times the overlap.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--tp", type=_count, help="tensor-parallel size (the largest of 8, 4, 2 that fits a node)")
    add("--tokens", type=_count, help="in a microbatch (8192, or 256 without a GPU)")
    add("--hidden-size", type=_count, help="of the model (8192, or 64 without a GPU)")
    add("--recipe", choices=RECIPES, default="delayed", help="to train and time in (delayed)")
    add("--bootstrap", choices=("nccl", "gloo", "mpi"), default="nccl", help="of overlap (nccl)")
    add("--timeout", type=_count, default=300, metavar="SECONDS", help="for each check (300)")
    add("--no-te", action="store_true", help="do not time the model on Transformer Engine")
    add("--json", type=Path, metavar="FILE", help="rank 0 writes the report here")
    add("--junit", type=Path, metavar="FILE", help="and here, as JUnit XML")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 2**24:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {2**24}")
    return int(text)
