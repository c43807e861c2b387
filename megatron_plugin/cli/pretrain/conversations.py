"""Checks the data of `--sft`, which would otherwise fail within a loader, and name no file."""

import importlib.util
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

LAYOUT = 'each line must be like {"messages": [{"role": "user", "content": "..."}, ...]}'


def problems(args: Namespace, paths: Sequence[str]) -> Iterator[str]:
    for flag in ("reset_attention_mask", "reset_position_ids"):
        if getattr(args, flag):
            yield f"--sft keeps conversations apart itself; leave out --{flag.replace('_', '-')}"
    if not paths:
        return
    if args.tokenizer_type != "SFTTokenizer":
        yield "--sft needs --tokenizer-type SFTTokenizer, which applies the chat template"
    if missing := [x for x in ("datasets", "transformers") if not importlib.util.find_spec(x)]:
        yield f"Megatron reads --sft data with other packages; pip install {' '.join(missing)}"
        return
    for path in paths:
        if problem := _file_problem(path):
            yield f"the data file {path} {problem}; {LAYOUT}"


def _file_problem(path: str) -> str | None:
    """Megatron's own read of the file then comes from the cache that this one fills."""
    import datasets

    if not Path(path).is_file() or Path(path).stat().st_size == 0:
        return "is empty" if Path(path).is_file() else "is missing"
    try:
        rows = datasets.load_dataset("json", data_files=path, split="all")
    except (datasets.exceptions.DatasetsError, ValueError) as error:
        return f"is not JSON Lines in UTF-8 ({error.__cause__ or error})"
    if "messages" not in rows.column_names:
        return f'has no "messages", only {", ".join(rows.column_names)}'
    for number, row in enumerate(rows.select_columns("messages"), start=1):
        if not _is_conversation(row["messages"]):
            return f'lacks a message, a "role" or a "content" in record {number}'
    return None


def _is_conversation(messages: object) -> bool:
    return (
        isinstance(messages, list)
        and bool(messages)
        and all(isinstance(one, dict) and one.get("role") and "content" in one for one in messages)
    )
