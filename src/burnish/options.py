"""The options of a compilation."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeAlias

from numpy.typing import NDArray

from burnish.errors import OptionError, suggest

Location: TypeAlias = str | os.PathLike[str]
Dims: TypeAlias = Mapping[str, int | tuple[int, int]]
Shapes: TypeAlias = Mapping[str, Sequence[int]]


@dataclass(frozen=True, slots=True)
class Options:
    """The keywords of `burnish.compile`, which documents them, and `values`, which only `InferenceSession` sets."""

    dims: Dims = field(default_factory=dict)
    shapes: Shapes = field(default_factory=dict)
    target: str | Sequence[str] = "native"
    threads: int | None = None
    name: str = "model"
    custom_ops: Mapping[str, Any] = field(default_factory=dict)
    exact: bool = False
    db: Location | None = None
    records: Sequence[Location] = ()
    hub: Location | None = None
    backends: object = "native"
    precision: str = "float32"
    values: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # inputs to compile in as constants

    @classmethod
    def of(cls, **given: Any) -> Self:
        """Check a user's keywords and make options of them. None stands for the default."""
        known = [each.name for each in fields(cls) if each.name != "values"]
        for name in given:
            if name not in known:
                raise OptionError(f"there is no option {name!r}", fix=suggest(name, known))
        if isinstance(given.get("records"), str | os.PathLike):
            given["records"] = [given["records"]]
        records = given.get("records") or ()
        record_files = records if isinstance(records, Sequence) else [records]
        for place in (given.get("db"), given.get("hub"), *record_files):
            if not isinstance(place, str | os.PathLike | None):
                raise OptionError(f"`db`, `hub` and `records` take paths, not {place!r}")
        return cls(**{name: value for name, value in given.items() if value is not None})
