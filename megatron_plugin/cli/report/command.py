"""The flags, the errors and the output."""

import os
import sys
from pathlib import Path

from megatron_plugin.cli.parser import Parser
from megatron_plugin.cli.report import reading
from megatron_plugin.cli.report.summary import summarize


def main(arguments: list[str]) -> None:
    flags = _parser().parse_args(arguments)
    output = flags.output or flags.folder / "report.html"
    warnings: list[str] = []
    try:
        if output.suffix == ".jsonl" or (output.exists() and not output.is_file()):
            raise ValueError(f"the page cannot replace {output}; give --output an .html file")
        run = reading.read(flags.folder, warnings.append)
    except ValueError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: cannot read {error.filename or flags.folder}: {error.strerror}")
    finally:
        for warning in warnings:
            print(f"warning: {warning}", file=sys.stderr)

    summary = summarize(run)
    _say(summary.text())  # first, so that a read-only folder gives this much

    from megatron_plugin.cli.report import page

    try:
        _replace(output.resolve(), page.render(run, summary, flags.folder.resolve().name, warnings))
    except OSError as error:
        sys.exit(f"error: cannot write {output}: {error.strerror}; give --output another file")
    _say(f"\nThe page is {output}")


def _say(text: str) -> None:
    """A reader such as `head` may have left. The page is still wanted."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _replace(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8", errors="replace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _parser() -> Parser:
    parser = Parser(
        prog="te-backend report",
        description="Ranks the layers in a statistics log, suggests a cure, and draws a page.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="holds the run's .jsonl files")
    parser.add_argument("--output", type=Path, metavar="FILE", help="the page (DIR/report.html)")
    return parser
