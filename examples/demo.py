#!/usr/bin/env python3
"""Trains a small Llama-style model in FP8 on real text, through `te-backend pretrain`.

Usage: demo.py [FILE_OR_FOLDER ...] [Megatron flags, which override the demo's]

Without files, the text is Python's standard library. Each byte of UTF-8 is one token.
"""

import codecs
import io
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

import numpy
import torch

END_OF_DOCUMENT = 255  # UTF-8 never uses this byte
DOCUMENT_BYTES = 8192  # Megatron splits by document, so one long file still gives validation text
FEWEST_DOCUMENTS = 20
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


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = io.TextIOWrapper(io.BytesIO(content), "utf-16" if wide else "utf-8-sig").read()
    except OSError as error:
        sys.exit(
            f"cannot read {path}: {error.strerror}. DATA takes text files, or folders of them."
        )
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        sys.exit(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
    if "\0" in text:
        sys.exit(f"{path} holds NUL characters, so it is not UTF-8 text. Save the file as UTF-8.")
    if not text.strip():
        sys.exit(f"{path} is empty. Give it some text, or leave it out.")
    return text


def files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = (p for p in path.rglob("*") if p.is_file())
    return sorted(p for p in found if not any(s[0] == "." for s in p.relative_to(path).parts))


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
    paths = [Path(p) for p in itertools.takewhile(lambda word: word[:2] != "--", sys.argv[1:])]
    texts = (read_text(file) for path in paths for file in files_under(path.expanduser()))
    size = ON_GPU if torch.cuda.is_available() else ON_CPU
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder, "text")
        write_dataset(texts if paths else standard_library(), prefix)
        return train(
            [*(MODEL + FP8 + size).split(), "--data-path", str(prefix), *sys.argv[1 + len(paths) :]]
        )


if __name__ == "__main__":
    main()
