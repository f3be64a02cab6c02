"""Reports, as tables or as JSON."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from burnish.runtime.manifest import FORMAT_VERSION, Manifest


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2, default=str, allow_nan=False))


def finite_or_none(number: float) -> float | None:
    return number if math.isfinite(number) else None


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are plain text: a name from a model is neither markup nor a command to the terminal."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(text if (text := str(cell)).isprintable() else ascii(text)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=240)).print(table)


def library_report(manifest: Manifest) -> dict[str, Any]:
    report = asdict(manifest)
    del report["constants"]
    return {"format": FORMAT_VERSION, **report, "weight_bytes": sum(entry.bytes for entry in manifest.constants)}


def print_library(manifest: Manifest) -> None:
    print(f"target   {manifest.target} ({' '.join(manifest.features) or 'baseline'})")
    print(f"threads  {manifest.threads or 'the usable cores'}")
    print(f"weights  {library_report(manifest)['weight_bytes'] / 1e6:.1f} MB")
    print(f"symbols  {manifest.name}_*, from burnish {manifest.compiler}\n")
    ports = [("input", manifest.inputs), ("output", manifest.outputs)]
    print_table(["", "name", "type"], ([side, info.name, info.describe()] for side, infos in ports for info in infos))
    if manifest.dims:
        print()
        print_table(["dimension", "from", "to"], ([name, *bounds] for name, bounds in manifest.dims.items()))
    print()
    print_table(
        ["kernel", "calls", "nodes of its first call"],
        ([kernel.name, kernel.calls, _shortened(kernel.nodes)] for kernel in manifest.kernels),
    )


def _shortened(nodes: Sequence[str]) -> str:
    return ", ".join(nodes[:2]) + (f" and {len(nodes) - 2} more" if nodes[2:] else "")


def print_timings(timings: Mapping[str, Mapping[str, float]]) -> None:
    ours = timings["burnish"]["median_ms"]
    print_table(
        ["engine", "median ms", "fastest ms", "runs", "time / burnish's"],
        (
            [engine, f"{t['median_ms']:.3f}", f"{t['fastest_ms']:.3f}", t["runs"], f"{t['median_ms'] / ours:.2f}"]
            for engine, t in timings.items()
        ),
    )
