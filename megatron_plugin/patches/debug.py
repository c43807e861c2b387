"""Statistics, dumps and interventions: gives layers their probes, and follows Megatron's steps."""

import atexit
import contextlib
import dataclasses
import weakref
from typing import Any

from megatron.core import parallel_state
from megatron.core.transformer.module import MegatronModule

from megatron_plugin.config import options
from megatron_plugin.debug import writers
from megatron_plugin.debug.layers import named_layers, sharding_role_of
from megatron_plugin.debug.run import Run
from megatron_plugin.patches.targets import BERT, GPT, HYBRID, SCHEDULES, T5
from megatron_plugin.runtime.patching import (
    Feature,
    Original,
    Patch,
    wrap,
)
from te_backend.debug.collector import connect
from te_backend.debug.probe import Probe, rank_and_count


@dataclasses.dataclass
class _Attached:
    probes: list[Probe]
    options: options.Options
    run: Run | None = None


@dataclasses.dataclass
class _State:
    any_attached: bool = False  # so that other jobs never search their models
    in_schedule: bool = False
    run: Run | None = None  # whose step a schedule is running
    step: int | None = None  # as Megatron's own loop prints it


_state = _State()


def _model_init(original: Original, model: MegatronModule, *args: object, **kwargs: object) -> None:
    original(model, *args, **kwargs)
    chosen = options.selected()
    if not options.has_debug_rules(chosen):
        return
    probes = [
        Probe(name, layer.core, sharding_role_of(layer), chosen.interventions)
        for name, layer in named_layers(model)
    ]
    for probe in probes:
        connect(probe)
    vars(model)["_debug_probes"], _state.any_attached = _Attached(probes, chosen), True


def _run_of(model: MegatronModule | list[MegatronModule]) -> Run | None:
    """Of a model or a list of its chunks. The first call is a collective."""
    chunks = (model if isinstance(model, list) else [model]) if _state.any_attached else []
    found: list[_Attached | None] = [
        next((vars(m)["_debug_probes"] for m in c.modules() if "_debug_probes" in vars(m)), None)
        for c in chunks
    ]
    if not (attached := [one for one in found if one]):
        return None
    first = attached[0]
    if first.run is None:
        first.run = Run([probe for one in attached for probe in one.probes], first.options)
        if rank_and_count()[1] == 1:
            atexit.register(_end_last_step, weakref.ref(first.run))
    return first.run


def _end_last_step(reference: "weakref.ref[Run]") -> None:
    if run := reference():
        run.end_step()


def _schedule(original: Original, *args: object, **kwargs: Any) -> object:
    run = _run_of(kwargs["model"])
    if run is None:
        return original(*args, **kwargs)
    _state.in_schedule, _state.run = True, None if kwargs.get("forward_only") else run
    try:
        if _state.run:
            run.begin_step(_state.step)
        result = original(*args, **kwargs)
    except BaseException:  # Megatron raises as soon as it sees a NaN
        with contextlib.suppress(RuntimeError):  # the device itself may have failed
            run.abandon_step()
        raise
    finally:
        _state.in_schedule, _state.run = False, None
    run.end_step()
    return result


def _train_step(original: Original, *args: object, **kwargs: Any) -> object:
    done = kwargs.get("iteration")
    _state.step = None if done is None else done + 1
    return original(*args, **kwargs)


def _forward_step(original: Original, *args: object, **kwargs: object) -> object:
    result = original(*args, **kwargs)
    # The last stage may end the job over a NaN that this one is about to send it.
    if _state.run and parallel_state.get_pipeline_model_parallel_world_size() > 1:
        _state.run.name_own_non_finite()
    return result


def _first_microbatch(original: Original, model: MegatronModule) -> None:
    original(model)
    if not _state.in_schedule and model.training and (run := _run_of(model)):
        run.begin_step()


_OBSERVES = "a writer that only observes training would end it when the disk is full"

FEATURE = Feature(
    "statistics, dumps and interventions",
    [
        *(
            Patch(f"{model}.__init__", wrap(_model_init), "layers get their probes")
            for model in (GPT, HYBRID, BERT, T5)
        ),
        *(
            Patch(
                schedule,
                wrap(_schedule, reads=["model", "forward_only"]),
                "it is a step, from its first microbatch to its last",
                everywhere=True,
            )
            for schedule in SCHEDULES
        ),
        Patch(
            "training.training:train_step",
            wrap(_train_step, reads=["iteration"]),
            "a resumed job's steps number on",
        ),
        Patch(
            "core.pipeline_parallel.schedules:forward_step",
            wrap(_forward_step),
            "a stage names its own first NaN",
        ),
        Patch(
            "core.transformer.module:MegatronModule.set_is_first_microbatch",
            wrap(_first_microbatch),
            "in a loop without Megatron's schedules, it parts one step from the next",
        ),
        Patch(
            "training.global_vars:_set_tensorboard_writer",
            wrap(writers.set_tensorboard_writer),
            _OBSERVES,
        ),
        Patch("training.global_vars:_set_wandb_writer", wrap(writers.set_wandb_writer), _OBSERVES),
    ],
    is_configured=lambda _: options.has_debug_rules(options.selected()),
)
