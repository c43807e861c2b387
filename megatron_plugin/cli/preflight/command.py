"""Says, without a GPU, whether a job would start, how it would compute, and what it would hold."""

import os
import sys
import warnings
from collections.abc import Sequence

import megatron_plugin
from megatron_plugin.cli.parser import Parser
from megatron_plugin.cli.preflight import report
from megatron_plugin.cli.preflight.findings import Findings, Plan
from megatron_plugin.runtime.refusal import Refusal


def main(words: Sequence[str]) -> None:
    parser = Parser(
        prog="te-backend preflight",
        usage="%(prog)s --world-size N [--model MODEL] [--remote] <Megatron's flags>",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument("--world-size", type=int, required=True, help="the job's number of ranks")
    parser.add_argument(
        "--model",
        choices=("gpt", "bert", "t5"),
        default="gpt",
        help="gpt, the default, is for hybrid models too",
    )
    parser.add_argument(
        "--remote",
        action="store_true",
        help="the data, the tokenizer and the GPU packages are only on the job's machines",
    )
    own, flags = parser.parse_known_args(words)
    if own.world_size < 1:
        parser.error(f"--world-size is {own.world_size}; give 1 or more")
    plan = Plan(tuple(flags), own.world_size, own.model, own.remote)
    found = examine(plan)
    print(*report.lines(plan, found), sep="\n")
    sys.exit(bool(found.problems))


def examine(plan: Plan) -> Findings:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA would not survive the forks.
    try:
        with warnings.catch_warnings(action="ignore"):
            megatron_plugin.enable()
            from megatron_plugin.runtime import compat

            if not compat.has_module("training"):
                raise Refusal(
                    f"megatron-core {compat.VERSION} comes without megatron.training; put a "
                    "Megatron-LM checkout on PYTHONPATH"
                )
            from megatron_plugin.cli.preflight import startup
    except Refusal as refusal:
        return Findings(list(refusal.args))
    return startup.examine(plan)
