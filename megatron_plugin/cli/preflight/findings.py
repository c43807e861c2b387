"""What a dry run of a job finds. It passes between processes, so it holds plain values."""

import dataclasses
from collections import Counter

REMOTE = "If it is only on the machine that will run the job, pass --remote"


@dataclasses.dataclass(frozen=True)
class Plan:
    """A job to try.

    Attributes:
        flags: Megatron's.
        model: "gpt", which also stands for hybrid models, or another of Megatron's models.
        is_remote: Whether its files and its GPU packages are only on the machines that will run it.
    """

    flags: tuple[str, ...]
    world_size: int
    model: str = "gpt"
    is_remote: bool = False


@dataclasses.dataclass
class Memory:
    """Bytes on one rank."""

    weights: int = 0
    fp8_copies: int = 0
    gradients: int = 0
    optimizer: int = 0
    optimizer_on_host: int = 0

    @property
    def on_gpu(self) -> int:
        return self.weights + self.fp8_copies + self.gradients + self.optimizer


@dataclasses.dataclass
class Stage:
    """One rank of a pipeline stage.

    Attributes:
        fused: How many parts of each kind run in a fused block, and how many do not.
        precisions: How many linear layers of each name compute in each precision.
        layers: The names that debug rules can match.
    """

    rank: int
    pipeline_ranks: list[int]
    parameters: int
    memory: Memory
    fused: Counter[tuple[str, bool]]
    precisions: Counter[tuple[str, str]]
    layers: list[str]


@dataclasses.dataclass
class Findings:
    """`refusals` are te-backend's. `errors` are Megatron's own, or those of a missing package."""

    refusals: list[str] = dataclasses.field(default_factory=list)
    errors: list[str] = dataclasses.field(default_factory=list)
    notices: list[str] = dataclasses.field(default_factory=list)
    stages: list[Stage] = dataclasses.field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys([*self.refusals, *self.errors]))
