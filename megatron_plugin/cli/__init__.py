"""The `te-backend` command."""

import argparse
import sys
import threading

import megatron_plugin
from megatron_plugin.cli.errors import reason_of
from megatron_plugin.runtime.refusal import Refusal


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="te-backend", description="FP8 training for Megatron-core without Transformer Engine."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("pretrain", help="train a GPT or hybrid model on Megatron's flags")
    commands.add_parser("preflight", help="say whether a job would start, without a GPU")
    commands.add_parser("check", help="test and time kernels, overlap and training on every rank")
    commands.add_parser("report", help="rank the layers in a statistics log, and draw a page")
    chosen = parser.parse_args(sys.argv[1:2]).command
    if chosen == "check":
        from megatron_plugin.cli.check import command as check

        check.main(sys.argv[2:])
    elif chosen == "preflight":
        from megatron_plugin.cli.preflight import command as preflight

        preflight.main(sys.argv[2:])
    elif chosen == "report":
        from megatron_plugin.cli.report import command as report

        report.main(sys.argv[2:])
    else:
        _pretrain()


def _pretrain() -> None:
    sys.argv[:2] = ["te-backend pretrain"]  # Megatron parses the rest
    has_begun = threading.Event()
    try:
        megatron_plugin.enable()
        from megatron_plugin.runtime import compat

        if not compat.has_module("training"):
            raise Refusal(
                f"megatron-core {compat.VERSION} comes without megatron.training; run a "
                "Megatron-LM checkout's pretrain_gpt.py with TE_BACKEND=1"
            )
        from megatron_plugin.cli.pretrain import command

        command.run(command.configure(), has_begun.set)
    except BaseException as error:
        if has_begun.is_set() or not (reason := reason_of(error)):
            raise
        sys.exit(f"error: {reason}")
