"""Counts the functional-test recipes of a Megatron-LM checkout that `te-backend preflight` accepts.

A recipe is judged on the installed Megatron. If that one stops it itself, as over a flag that it
has changed, it is judged on the checkout's own. "Accepted" means that the model and the optimizer
are built on every pipeline stage. No step is run.
"""

import argparse
import collections
import dataclasses
import functools
import json
import math
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from unittest import mock

import yaml

import megatron_plugin
from megatron_plugin.cli.preflight.command import examine
from megatron_plugin.cli.preflight.findings import Plan

MODELS = {"bert": "bert", "t5": "t5"}  # Of a multimodal recipe, only the language model is built.
# A recipe may leave these to its tokenizer or its checkpoint, or have no use for them.
VOCABULARY = {"--vocab-size": 131072}
SHAPE = {
    "--hidden-size": 1024,
    "--num-attention-heads": 16,
    "--max-position-embeddings": 4096,
    "--seq-length": 4096,
}
TRAINING = {"--train-iters": 1, "--lr": 1e-4, "--micro-batch-size": 1, "--eval-interval": 1}
NAMES_TE = re.compile(r"(?i:(?<!')transformer.?engine|\bapex\b)|\bTE\b|\bTE[A-Z]\w+|MagicMock")
NAMES_PACKAGE = re.compile(r"not installed|No module named|pip install|cannot be imported", re.I)
JUDGED = ("accepted", "refused", "needs a package")
STOPPED_BY_MEGATRON = ("is rejected by Megatron", "needs a package")


@dataclasses.dataclass
class Row:
    name: str
    mode: str
    status: str
    is_fp8: bool = False
    problems: tuple[str, ...] = ()
    megatron: str = "installed"


def words_of(flag, value):
    """As the checkout's `_run_training.sh` spells an entry of MODEL_ARGS."""
    text = "" if value is None else str(value).strip()
    text = re.sub(r"\$\{(\w+)\}", lambda name: "1" if name[1] == "REPEAT" else f"/{name[1]}", text)
    if value is False:
        return []
    if text in ("True", "true", ""):
        return shlex.split(flag)
    if re.fullmatch(r"\[[^]]+\]", text):
        return [flag, *shlex.split(text[1:-1])]
    if flag == "--spec" or re.fullmatch(r"[\d ]+", text):
        return [flag, *text.split()]
    return [flag, text.strip("'\"").replace("\\", "") if "layout" in flag else text]


@functools.cache
def megatrons_flags():
    from megatron.training.arguments import add_megatron_arguments

    return set(add_megatron_arguments(argparse.ArgumentParser())._option_string_actions)


@functools.cache
def scripts_flags(checkout):
    """Those that only an entry script adds to the parser, such as the prompts for generation."""
    folders = ("examples", *(f"megatron/{x}" for x in ("inference", "post_training", "rl")))
    folders += ("megatron/elastification",)
    files = [*checkout.glob("*.py"), *(f for x in folders for f in (checkout / x).rglob("*.py"))]
    named = {flag for file in files for flag in re.findall(r"[\"'](--[\w-]+)", file.read_text())}
    return named - megatrons_flags()


@functools.cache
def launches(checkout):
    """The number of ranks of each test case that the checkout's CI runs."""
    found = {}
    for file in sorted(checkout.glob("tests/test_utils/recipes/*/*.yaml")):
        launch = yaml.safe_load(file.read_text())
        spec = launch.get("spec", {})
        for product in launch.get("products") or ():
            for case in product.get("test_case", ()):
                found[f"{spec.get('model')}/{case}"] = spec.get("nodes", 1) * spec.get("gpus", 8)
    return found


def plan_of(checkout, name, mode, given, gpus):
    flags = VOCABULARY | given
    flags["--tokenizer-type"] = "NullTokenizer"
    if flags.pop("--use-checkpoint-args", False):
        flags = SHAPE | ({} if "--hybrid-layer-pattern" in flags else {"--num-layers": 8}) | flags
    if mode == "inference":
        flags = TRAINING | flags | {"--skip-train": True}
        if (
            "--fp8-param-gather" in flags
        ):  # Without this, only a script with gradients off takes it.
            flags["--use-distributed-optimizer"] = True
    own = scripts_flags(checkout)
    words = [w for k, v in flags.items() if k.split()[0] not in own for w in words_of(k, v)]

    def size(kind, default=1):
        return int(flags.get(f"--{kind}-parallel-size", default))

    tensor = size("tensor-model")
    experts = size("expert-model") * size("expert-tensor", tensor)
    least = math.lcm(tensor * size("context"), experts) * size("pipeline-model")
    ranks = math.lcm(gpus or launches(checkout).get(name) or 8, least)
    return Plan(tuple(words), ranks, MODELS.get(name.split("/")[0], "gpt"), is_remote=True)


def judge(checkout, name, recipe):
    given, mode = recipe.get("MODEL_ARGS") or {}, recipe.get("MODE", "pretraining")
    if name.startswith("common/") or not any(key.startswith("--") for key in given):
        return Row(name, mode, "is no command line of Megatron's")
    impl = given.get("--transformer-impl", "transformer_engine")
    if impl != "transformer_engine" or given.get("--spec") == "local":
        return Row(name, mode, "does not use TE")
    variables = {key: str(value) for key, value in (recipe.get("ENV_VARS") or {}).items()}
    variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # Hopper's value; some recipes have Blackwell's.
    gpus = (recipe.get("MODEL_ENV_VARS") or {}).get("MODEL_ARGS", {}).get("GPUS_PER_NODE")
    with mock.patch.dict(os.environ, {"NCCL_ALGO": "Ring", **variables}), chdir(checkout):
        found = examine(plan_of(checkout, name, mode, given, gpus))
    errors = " ".join(found.errors)
    if found.refusals or NAMES_TE.search(errors):
        status = "refused"
    elif errors:
        status = "needs a package" if NAMES_PACKAGE.search(errors) else "is rejected by Megatron"
    else:
        status = "accepted"
    is_fp8 = bool({"--fp8-format", "--fp4-format"} & set(given))
    return Row(name, mode, status, is_fp8, tuple(found.problems))


def on_its_own_megatron(checkout, names):
    """A process can import only one Megatron, so this starts another."""
    paths = os.pathsep.join(filter(None, (str(checkout), os.environ.get("PYTHONPATH"))))
    only = "|".join(f"^{re.escape(name)}$" for name in names)
    with tempfile.NamedTemporaryFile("r") as verdicts:
        flags = ["--one-megatron", "--only", only, "--json", verdicts.name]
        subprocess.run(
            [sys.executable, __file__, checkout, *flags],
            env=os.environ | {"PYTHONPATH": paths},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        rows = (Row(**json.loads(line) | {"megatron": "the checkout's"}) for line in verdicts)
        return {row.name: row for row in rows}


def print_counts(title, items):
    print(f"\n{title}")
    for item, count in collections.Counter(items).most_common():
        print(f"{count:5}  {item[:180]}")


def summarize(everything):
    rows = [row for row in everything if row.status in JUDGED]
    print_counts("Recipes", (row.status for row in everything))
    for status in (*STOPPED_BY_MEGATRON, "refused"):
        problems = (one for row in everything if row.status == status for one in row.problems)
        print_counts(f"Why a recipe {'is ' * (status == 'refused')}{status}", problems)
    groups = collections.defaultdict(list)
    for row in rows:
        for group in (row.name.split("/")[0], f"for {row.mode}", *["in FP8"] * row.is_fp8):
            groups[group].append(row)
        groups[f"on Megatron: {row.megatron}"].append(row)
    print("\nAccepted")
    for group, members in [*sorted(groups.items()), ("in all", rows)]:
        print(f"{sum(row.status == 'accepted' for row in members):5} of {len(members):3}  {group}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", default="", help="a regular expression for the recipes' names")
    parser.add_argument("--json", type=Path, help="a file for each recipe's verdict, one a line")
    parser.add_argument("--one-megatron", action="store_true", help="never try the checkout's")
    chosen = parser.parse_args()
    files = sorted(chosen.checkout.glob("tests/functional_tests/test_cases/**/model_config.yaml"))
    if not files:
        parser.error(f"{chosen.checkout} has no tests/functional_tests/test_cases")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    megatron_plugin.enable()
    began, rows = time.monotonic(), []
    for file in files:
        family = file.parts[file.parts.index("test_cases") + 1]
        if re.search(chosen.only, name := f"{family}/{file.parent.name}"):
            rows.append(judge(chosen.checkout, name, yaml.safe_load(file.read_text())))
    stopped = [row.name for row in rows if row.status in STOPPED_BY_MEGATRON]
    if stopped and not chosen.one_megatron and (chosen.checkout / "megatron/core").is_dir():
        reasons = (one for row in rows if row.name in stopped for one in row.problems)
        print_counts("Judged on the checkout's Megatron, since the installed one says", reasons)
        again = on_its_own_megatron(chosen.checkout, stopped)
        rows = [again.get(row.name, row) for row in rows]
    if chosen.json:
        chosen.json.write_text("".join(f"{json.dumps(vars(row))}\n" for row in rows))
    summarize(rows)
    print(f"\nThis took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
