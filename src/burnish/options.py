"""What a compilation is asked for, besides the model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from numpy.typing import NDArray

Location: TypeAlias = str | os.PathLike[str]
Dims: TypeAlias = Mapping[str, int | tuple[int, int]]
Shapes: TypeAlias = Mapping[str, Sequence[int]]


@dataclass(frozen=True, slots=True)
class Options:
    """`burnish.compile` describes the fields that it shares."""

    dims: Dims = field(default_factory=dict)
    shapes: Shapes = field(default_factory=dict)
    target: str = "native"
    threads: int | None = None
    name: str = "model"
    custom_ops: Mapping[str, Any] = field(default_factory=dict)
    exact: bool = False
    db: Location | None = None
    records: Location | Sequence[Location] = ()
    hub: Location | None = None
    values: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # inputs that become constants, and leave the list
