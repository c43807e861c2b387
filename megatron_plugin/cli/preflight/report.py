"""The text that `te-backend preflight` prints."""

from collections import Counter
from collections.abc import Iterator, Sequence

from megatron_plugin.cli.preflight.findings import Findings, Plan, Stage

GIB = 2**30


def lines(plan: Plan, found: Findings) -> Iterator[str]:
    if problems := found.problems:
        count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
        yield f"This job would not start. It has {count}:"
        yield from (f"  - {problem}" for problem in problems)
        return
    yield from _fusion(sum((stage.fused for stage in found.stages), Counter()))
    yield from _precisions(sum((stage.precisions for stage in found.stages), Counter()))
    yield from _memory(found.stages)
    if found.notices:
        yield from ("Notices", *(f"  {notice}" for notice in found.notices), "")
    unchecked = "data, tokenizer, GPU packages" if plan.is_remote else "what the data files hold"
    yield f"Not checked: {unchecked}, checkpoints, GPUs, and the memory for activations."
    yield f"This job would start on {plan.world_size} rank{'s' * (plan.world_size > 1)}."


def _fusion(counts: Counter[tuple[str, bool]]) -> Iterator[str]:
    parts = dict.fromkeys(part for part, _ in counts)
    rows = [(part, counts[part, True], counts[part, False]) for part in parts]
    yield from _table(("Fused blocks", "fused", "unfused"), rows)


def _precisions(counts: Counter[tuple[str, str]]) -> Iterator[str]:
    names = dict.fromkeys(name for name, _ in counts)
    kinds = sorted({kind for _, kind in counts}, reverse=True)
    rows = [(name, *(counts[name, kind] for kind in kinds)) for name in names]
    yield from _table(("Linear layers", *kinds), rows)


def _memory(stages: Sequence[Stage]) -> Iterator[str]:
    heads = ("parameters", "weights", "FP8 copies", "gradients", "optimizer", "in all", "on host")
    rows = []
    for number, stage in enumerate(stages):
        held = stage.memory
        sizes = (held.weights, held.fp8_copies, held.gradients, held.optimizer, held.on_gpu)
        gib = (f"{size / GIB:.2f}" for size in (*sizes, held.optimizer_on_host))
        rows.append((f"stage {number}, rank {stage.rank}", f"{stage.parameters:,}", *gib))
    yield from _table(("Memory of a rank, in GiB", *heads), rows)


def _table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [list(heads), *([f"  {name}", *map(str, values)] for name, *values in rows)]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    for name, *values in cells:
        yield "  ".join([name.ljust(first), *map(str.rjust, values, others)])
    yield ""
