"""One measurement of one schedule."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

Decisions: TypeAlias = Mapping[str, int]
Failure: TypeAlias = Literal["build", "build timeout", "load", "run", "run timeout", "wrong answer"]


@dataclass(frozen=True, slots=True)
class Work:
    """A kernel, in terms that outlive the compiler's IR."""

    text: str  # all that bears on its speed
    form: str  # what it shares with similar work, whose schedules have the same decisions
    sizes: tuple[int, ...]  # what tells works of one form apart; as many in each


@dataclass(frozen=True, slots=True)
class Record:
    """A trial; or, if it has a `default`, a choice: the tuner's verdict on the work, which `compile` follows."""

    cpu: str  # a target and the CPU's own name, as in "x86-64-v3/znver3"
    threads: int
    work: Work
    schedule: Decisions
    revision: int  # of the code generator
    created: float  # seconds since 1970
    seconds: float | None = None
    speedup: float | None = None  # over the default schedule, timed side by side
    failure: Failure | None = None
    default: Decisions | None = None  # the default schedule, which a choice was measured against

    @property
    def key(self) -> tuple[str, int, str]:
        return self.cpu, self.threads, self.work.text
