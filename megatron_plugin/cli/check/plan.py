"""The checks, in their order."""

import contextlib
import faulthandler
import importlib
from argparse import Namespace
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.distributed as dist

from megatron_plugin.cli.check import (
    beside_te,
    kernels,
    machine,
    report,
    schedules,
    sharing,
    training,
)
from megatron_plugin.cli.check.outcome import Outcome
from megatron_plugin.cli.check.session import Session
from megatron_plugin.runtime import import_hook
from megatron_plugin.runtime.driver import why_gpu_is_unusable
from te_backend.ops.extension import runs_hopper_kernels, why_no_extension, why_reference
from te_backend.ops.gemm import EMULATION
from te_backend.ops.moe.grouped_gemm import LOOP
from te_backend.parallel.tensor.userbuffers_comm import UserbuffersKey

SIZES = {"cuda": (8192, 8192), "cpu": (256, 64)}  # tokens, and the hidden size: Llama-70B's on GPUs
NO_PEERS = Outcome("skipped", "there is one tensor-parallel rank, and so nothing to overlap")
ONE_GPU = Outcome("skipped", "TE's overlap needs a GPU for each tensor-parallel rank")
NO_REPLICAS = Outcome("skipped", "there is one data-parallel rank; a smaller --tp gives more")


def run(flags: Namespace, launcher: str, rank: int, size: int) -> None:
    settings = {"launcher": launcher, "world_size": size}
    facts: dict[str, Any] = dict(settings=settings, notes=[], ranks=[], groups=[])
    publish = partial(report.publish, facts, flags.json, flags.junit)
    session = Session(rank, size, flags.timeout, publish)
    _Plan(flags, session, facts).run()
    session.end()
    dist.destroy_process_group()
    faulthandler.cancel_dump_traceback_later()


class _Plan:
    def __init__(self, flags: Namespace, session: Session, facts: dict[str, Any]) -> None:
        self._flags, self._session, self._facts = flags, session, facts
        self._timeout = int(session.patience.total_seconds())

    def run(self) -> None:
        flags, session, check = self._flags, self._session, self._session.check
        check("devices", self._claim_device)
        device, machines = self._device, session.shared("machine")
        self._settle(machines)
        if any(session.shared("unusable GPU")):  # the other checks would run on its CPU
            session.end("failure")
        check("versions", partial(machine.compare_versions, machines, session.rank), False)
        for name in kernels.CASES:
            check(f"kernel {name}", partial(kernels.check_kernel, name, device), False)

        check("collectives", partial(self._connect, machines))
        if flags.tp == 1:
            check("overlap", lambda: NO_PEERS)
        else:
            check("transport", partial(schedules.check_transport, self._link, device))
            sizes = (self._link, device, flags.tokens, flags.hidden_size)
            for name, recipe in product(schedules.CASES, kernels.RECIPES):
                check(f"{name} {recipe}", partial(schedules.check_schedule, name, recipe, *sizes))
            for exchange in sharing.EXCHANGES:
                where = (self._link.group, device, flags.tokens)
                check(f"context {exchange}", partial(sharing.check_context, exchange, *where))

        trainer = training.Training(flags, device, self._timeout)
        check("Megatron", trainer.start)
        check("training without overlap", partial(trainer.train, training.Overlap.NONE))
        if flags.tp > 1:
            check("training with overlap", partial(trainer.train, training.Overlap.TENSOR))
            for figure in training.BOUNDS:
                check(f"same {figure.replace('_', ' ')}", partial(trainer.compare, figure))
            check("time step", trainer.time_step)
            for site in training.SITES:
                check(f"time {site}", partial(trainer.time_layer, site))
            check("experts", partial(sharing.check_experts, device, flags.tokens))
        has_replicas = session.size > flags.tp
        check("DDP overlap", trainer.overlap_ddp if has_replicas else lambda: NO_REPLICAS)
        self._time_te(trainer)

    def _time_te(self, trainer: training.Training) -> None:
        """It comes last, as TE's processes need the memory that our model has."""
        flags, session = self._flags, self._session
        if obstacle := next(filter(None, session.shared("why not TE")), None):
            session.check("time TE", lambda: Outcome("skipped", obstacle))
            return
        trainer.free_model()
        runs = {"time TE": training.Overlap.NONE, "time TE with overlap": training.Overlap.TENSOR}
        shares_a_card = any(group["shares_a_card"] for group in self._facts["groups"])
        for name, overlap in runs.items():
            if overlap is training.Overlap.TENSOR and shares_a_card:
                session.check(name, lambda: ONE_GPU)
            elif ours := trainer.runs.get(overlap):
                job = beside_te.Job(flags, session.rank, session.size, self._device, session.store)
                session.check(name, partial(job.time, overlap is training.Overlap.TENSOR, ours))

    def _claim_device(self) -> Outcome:
        self._device = machine.claim_device()
        import_hook.ignore_fallback_warnings()
        # As in a job, an installed TE loads its choice of cuDNN before torch can load another.
        with contextlib.suppress(Exception):  # The check named Megatron reports a failure.
            importlib.import_module("megatron.core")
        self._session.share("machine", own := machine.describe(self._device))
        where = "{host}, {device} ({device_name})".format(**own)
        self._session.share("why not TE", beside_te.why_not(self._flags, self._device))
        self._session.share("unusable GPU", unusable := why_gpu_is_unusable())
        if unusable:
            return Outcome("failed", f"{own['host']}: {unusable}")
        index = self._device.index if self._device.type == "cuda" else -1
        try:
            reason = why_reference(index)
        except (ImportError, RuntimeError) as error:  # this GPU needs kernels that were not built
            self._session.refuse(f"on {where}, {error}")
            raise
        problems = [why_no_extension()]
        if index >= 0 and not runs_hopper_kernels(index):
            problems += [f"no kernel runs, because {reason}"] if reason else [EMULATION, LOOP]
        found = [problem for problem in problems if problem]
        return Outcome("warning" if found else "passed", "; ".join([where, *found]))

    def _settle(self, machines: list[machine.Machine]) -> None:
        """Fills in the defaults, to the same values on every rank."""
        flags, facts = self._flags, self._facts
        on_gpus = any(each["card"] for each in machines)
        tokens, hidden_size = SIZES["cuda" if on_gpus else "cpu"]
        flags.tp = tp = flags.tp or machine.default_tp([each["host"] for each in machines])
        flags.tokens = flags.tokens or -(-tokens // tp) * tp
        flags.hidden_size = flags.hidden_size or hidden_size
        if flags.tokens % tp:
            self._session.refuse(
                f"--tokens {flags.tokens} is not a multiple of --tp, which is {tp}"
            )
        names = ("tp", "tokens", "hidden_size", "recipe", "bootstrap", "timeout")
        facts["settings"].update({name: getattr(flags, name) for name in names})
        facts["ranks"] = [{"rank": rank, **each} for rank, each in enumerate(machines)]
        for first in range(0, len(machines), tp):
            shares = machine.shares_a_card(machines[first : first + tp])
            facts["groups"].append({"ranks": [*range(first, first + tp)], "shares_a_card": shares})
        if not on_gpus or machine.shares_a_card(machines):
            why = "Ranks share a GPU" if on_gpus else "The ranks run on CPUs"
            facts["notes"].append(f"{why}, so these timings show no overlap gain, or any other.")

    def _connect(self, machines: list[machine.Machine]) -> Outcome:
        session, device, tp = self._session, self._device, self._flags.tp
        if device.type == "cpu" and any(each["card"] for each in machines):
            raise RuntimeError("this rank sees no GPU, though others do; check its driver")
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend,
            store=dist.PrefixStore("torch", session.store),
            rank=session.rank,
            world_size=session.size,
            timeout=session.patience,
        )
        group, _ = dist.new_subgroups(tp, timeout=session.patience)
        self._link = UserbuffersKey(group, self._flags.bootstrap, self._timeout)
        for each in (dist.group.WORLD, group):
            total = torch.tensor([session.rank + 1], device=device)
            dist.all_reduce(total, group=each)
            if total.item() != sum(rank + 1 for rank in dist.get_process_group_ranks(each)):
                raise RuntimeError(f"{backend}'s all-reduce gives a wrong sum")
        own = self._facts["groups"][session.rank // tp]
        card = " on a shared GPU" * own["shares_a_card"]
        return Outcome("passed", f"{backend}; group of {report.name_ranks(own['ranks'])}{card}")
