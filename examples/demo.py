#!/usr/bin/env python3
"""Trains a small Llama-style model in FP8 on real text, through `te-backend pretrain`.

Usage: demo.py [FILE_OR_FOLDER ...] [Megatron flags, which override the demo's]

Without files, the text is Python's standard library. Each byte of UTF-8 is one token.
"""

import codecs
import itertools
import os
import re
import shlex
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

import numpy
import torch

END_OF_DOCUMENT = 255  # UTF-8 never uses this byte
DOCUMENT_BYTES = 8192  # Megatron splits by document, so one long file still gives validation text
FEWEST_DOCUMENTS = 20
MOST_BYTES = 1 << 30  # the text is held in memory, and the demo trains on a hundredth of this
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
MODEL = """
    --normalization RMSNorm --swiglu --disable-bias-linear --position-embedding-type rope
    --group-query-attention --num-query-groups 2 --hidden-dropout 0 --attention-dropout 0
    --bf16 --cross-entropy-loss-fusion --cross-entropy-fusion-impl te
    --tokenizer-type NullTokenizer --vocab-size 256 --split 95,5,0
    --lr-decay-style cosine --lr-warmup-fraction 0.1 --min-lr 1e-4 --adam-beta2 0.95
    --eval-iters 4 --eval-interval 100000
"""
FP8 = """
    --fp8-format hybrid --fp8-recipe delayed --fp8-amax-history-len 16 --fp8-amax-compute-algo max
"""
ON_CPU = """
    --num-layers 2 --hidden-size 128 --ffn-hidden-size 384 --num-attention-heads 4
    --seq-length 128 --max-position-embeddings 128 --micro-batch-size 8
    --train-iters 150 --log-interval 10 --lr 3e-3 --num-workers 0
"""
ON_GPU = """
    --num-layers 8 --hidden-size 512 --ffn-hidden-size 1536 --num-attention-heads 8
    --seq-length 1024 --max-position-embeddings 1024 --micro-batch-size 32
    --train-iters 300 --log-interval 20 --lr 1e-3
"""
LINE_END = re.compile(r"\r\n?")
STEP = re.compile(r"iteration +(\d+)/ *(\d+) .*\(ms\): ([\d.]+) .*size: +(\d+) .*lm loss: (\S+)")
VALIDATION = re.compile(r"on validation set \| lm loss value: (\S+)")


def standard_library() -> Iterator[str]:
    root = Path(sysconfig.get_path("stdlib"))
    for path in sorted(root.rglob("*.py")):
        if not {"site-packages", "dist-packages", "test", "tests"} & {
            *path.relative_to(root).parts
        }:
            with tokenize.open(path) as source:
                yield source.read()


def users_text(paths: list[Path]) -> Iterator[str]:
    try:
        files = {file.resolve(): file for path in paths for file in files_under(path)}.values()
        if sum(file.stat().st_size for file in files) > MOST_BYTES:
            sys.exit(f"{shlex.join(map(str, paths))}: this is more than 1 GiB. Give a part of it.")
        yield from map(read_text, files)
    except OSError as error:
        sys.exit(
            f"cannot read {error.filename}: {error.strerror}. "
            "DATA takes text files, or folders of them."
        )


def files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = (p for p in path.rglob("*") if not any(s[0] == "." for s in p.relative_to(path).parts))
    files = {file: holds_text(file) for file in sorted(found) if file.is_file()}
    if not any(files.values()):
        sys.exit(f"{path} holds no text files.")
    if others := [file for file, is_text in files.items() if not is_text]:
        print(f"left out as empty or binary: {len(others)} of the files, such as {others[0]}")
    return [file for file, is_text in files.items() if is_text]


def holds_text(path: Path) -> bool:
    """Text in an old encoding passes, so that it is refused by name and not left out."""
    with path.open("rb") as file:
        start, goes_on = file.read(8192), bool(file.read(1))
    text = start.decode(encoding_of(start), "replace")
    return "\0" not in text and (goes_on or bool(text.strip()))


def encoding_of(content: bytes) -> str:
    return "utf-16" if content.startswith(UTF16_MARKS) else "utf-8-sig"


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MOST_BYTES)
        if file.read(1):  # a pipe has no size to check beforehand
            sys.exit(f"{path}: this is more than 1 GiB. Give a part of it.")
    try:
        text = content.decode(encoding_of(content))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding_of(content))
        refuse(path, before, "this is not UTF-8 text")
    if "\0" in text:
        refuse(path, text.partition("\0")[0], "there is a NUL character")
    if not text.strip():
        sys.exit(f"{path} is empty. Give it some text, or leave it out.")
    return LINE_END.sub("\n", text)


def refuse(path: Path, before: str, cause: str) -> NoReturn:
    line = LINE_END.sub("\n", before).count("\n") + 1
    sys.exit(f"{path}, line {line}: {cause}. Save the file as plain UTF-8 text, or leave it out.")


def write_dataset(texts: Iterable[str], prefix: Path) -> None:
    encoded = [text.encode() for text in texts]
    total = sum(map(len, encoded))
    if total < 1000:
        sys.exit(f"there are only {total} bytes of text. Give at least 1000.")
    size = min(DOCUMENT_BYTES, total // FEWEST_DOCUMENTS)
    documents = [text[at : at + size] for text in encoded for at in range(0, len(text), size)]
    numpy.random.default_rng(0).shuffle(documents)

    with warnings.catch_warnings(action="ignore"):  # that Transformer Engine is not installed
        from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=numpy.uint8)
    for document in documents:
        tokens = numpy.frombuffer(document + bytes([END_OF_DOCUMENT]), numpy.uint8)
        builder.add_document(tokens, [len(tokens)])
    builder.finalize(f"{prefix}.idx")
    print(f"{total:,} bytes of text from {len(encoded)} files", flush=True)


def train(flags: list[str]) -> None:
    """Shows the lines of Megatron's log that matter, and the end of it if the job fails."""
    print(f"te-backend pretrain {shlex.join(flags)}\n", flush=True)
    length = int(dict(itertools.pairwise(flags))["--seq-length"])
    command = [sys.executable, "-u", "-m", "megatron_plugin", "pretrain", *flags]
    # The CPU path makes many temporaries. Keeping freed memory spares it most of its page faults.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(32 << 20))
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(1 << 30))
    log, rates = [], []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        assert job.stdout is not None
        for line in job.stdout:
            log.append(line)
            if line.startswith("te-backend:"):
                print(line, end="", flush=True)
            elif match := STEP.search(line):
                step, steps, milliseconds, batch, loss = map(float, match.groups())
                rates.append(batch * length / milliseconds * 1e3)
                progress = f"step {step:4.0f}/{steps:.0f}  loss {loss:.3f}"
                print(f"{progress}  {rates[-1]:,.0f} tokens/s", flush=True)
            elif match := VALIDATION.search(line):
                print(f"validation loss {float(match[1]):.4f}")
    if job.returncode:
        sys.exit("".join(log[-40:]))
    if rates:
        print(f"median {statistics.median(rates):,.0f} tokens/s")


def main() -> None:
    if {"-h", "--help"} & {*sys.argv}:
        return print(__doc__)
    names = itertools.takewhile(lambda word: word[:2] != "--", sys.argv[1:])
    paths = [Path(os.path.expanduser(name)) for name in names]
    size = ON_GPU if torch.cuda.is_available() else ON_CPU
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder, "text")
        write_dataset(users_text(paths) if paths else standard_library(), prefix)
        return train(
            [*(MODEL + FP8 + size).split(), "--data-path", str(prefix), *sys.argv[1 + len(paths) :]]
        )


if __name__ == "__main__":
    main()
