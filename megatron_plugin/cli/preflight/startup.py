"""Takes a job through Megatron's own set-up, in a forked process for each pipeline stage."""

import argparse
import contextlib
import gc
import logging
import logging.handlers
import multiprocessing
import os
import re
import sys
import traceback
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NoReturn

from megatron.training import get_args

from megatron_plugin.cli.errors import reason_of
from megatron_plugin.cli.preflight import first_step
from megatron_plugin.cli.preflight.findings import REMOTE, Findings, Plan
from megatron_plugin.cli.preflight.inventory import take_stock
from megatron_plugin.cli.preflight.models import MODELS
from megatron_plugin.cli.pretrain import command
from megatron_plugin.config import validation
from megatron_plugin.patches import dry_run
from megatron_plugin.runtime import compat, log
from megatron_plugin.runtime.refusal import Refusal, refuse, together

# These notices are about the machine that runs the preflight.
LOCAL_NOTICES = ("running the plain-torch", "this install cannot", log.COMPILING)
OWN_PACKAGES = {"megatron_plugin", "te_backend"}
PLACE = re.compile(r"( when instantiating \w+)+$")  # Megatron's `build_module` appends this.


def examine(plan: Plan) -> Findings:
    compat.find("core.tokenizers.text:__name__")  # Or every process would import it.
    gc.freeze()  # A collection would copy all of Megatron's pages in every process.
    found = _in_fork(plan, rank=0)
    if found.refusals:  # Some refusals come only as a model is built.
        further = _all_stages(plan, _in_fork(plan, 0, is_cured=True), is_cured=True)
        errors = [f"with the refused settings taken back: {error}" for error in further.errors]
        return Findings([*found.refusals, *further.refusals], errors)
    return _all_stages(plan, found, is_cured=False)


def _all_stages(plan: Plan, found: Findings, is_cured: bool) -> Findings:
    for rank in found.stages[0].pipeline_ranks[1:] if found.stages else ():
        other = _in_fork(plan, rank, is_cured)
        found.refusals += other.refusals
        found.errors += other.errors
        found.stages += other.stages
    if found.stages and len(found.stages) == len(found.stages[0].pipeline_ranks):
        found.refusals += first_step.rule_problems(found.stages)
    return found


def _in_fork(plan: Plan, rank: int, is_cured: bool = False) -> Findings:
    """Megatron sets a job up only once in a process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(_examine_rank, plan, rank, is_cured).result()
        except BrokenProcessPool:
            return Findings(errors=[f"the dry run of rank {rank} crashed, or ran out of memory"])


def _examine_rank(plan: Plan, rank: int, is_cured: bool) -> Findings:
    found, notices = Findings(), logging.handlers.BufferingHandler(sys.maxsize)
    log.logger.handlers = [notices]
    log.notice.cache_clear()
    warnings.simplefilter("ignore")
    with open(os.devnull, "w") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
        with contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
            try:
                _set_up(plan, rank, is_cured)
            except dry_run.Built as built:
                found.stages.append(take_stock(built.chunks, built.optimizer))
                found.errors += first_step.problems(get_args(), built.chunks)
            except (Exception, SystemExit) as error:
                _record(error, found)
    texts = (record.getMessage() for record in notices.buffer)
    found.notices = [text for text in texts if not text.startswith(LOCAL_NOTICES)]
    return found


def _record(error: BaseException, found: Findings) -> None:
    if isinstance(error, Refusal):
        found.refusals += (PLACE.sub("", problem) for problem in error.args)
        return
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{type(error).__name__} in {Path(place.filename).name}, line {place.lineno}"
    if reason := reason_of(error):
        found.errors.append(reason)
    elif OWN_PACKAGES.intersection(Path(place.filename).parts):
        found.refusals.append(f"te-backend has failed with {where}: {error}")
    else:
        found.errors.append(f"{where}: {error}")


def _set_up(plan: Plan, rank: int, is_cured: bool) -> None:
    edit_flags = partial(_edit_flags, plan, is_cured)
    dry_run.install(rank, plan.world_size, edit_flags, _model_config(plan.model), plan.is_remote)
    argparse.ArgumentParser.error = _reject_flags  # type: ignore[method-assign, assignment]
    sys.argv = ["te-backend preflight", *plan.flags]
    with together():
        args = command.parse_flags()
        refuse(command.position_problems(args) if plan.model == "gpt" else ())
        if not (plan.is_remote or is_cured):
            refuse(
                f"{problem}. {REMOTE}" if "data file" in problem else problem
                for problem in command.data_problems(args)
            )
        job = command.job_from(args)
    provider = {} if plan.model == "gpt" else {"model_provider": MODELS[plan.model][1]}
    job.pretrain(forward_step_func=None, **provider)


def _reject_flags(parser: argparse.ArgumentParser, message: str) -> NoReturn:
    raise ValueError(message)


def _edit_flags(plan: Plan, is_cured: bool, flags: argparse.Namespace) -> None:
    if is_cured:
        validation.cure(flags)
    if plan.is_remote:
        if not (size := getattr(flags, "padded_vocab_size", None) or flags.vocab_size):
            raise Refusal("--remote does not read the tokenizer; give its size in --vocab-size")
        vars(flags).update(tokenizer_type="NullTokenizer", vocab_size=size, metadata_path=None)
        flags.async_save = False  # It takes a package, and changes nothing that is built.


def _model_config(name: str) -> type | None:
    if name == "gpt":
        return None
    if (kind := compat.find(MODELS[name][0])) is None:
        raise Refusal(f"the trainer of megatron-core {compat.VERSION} cannot build --model {name}")
    return kind
