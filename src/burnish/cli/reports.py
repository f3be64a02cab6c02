"""Prints the commands' results, as tables or as JSON."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Any

from burnish.runtime.manifest import Manifest, ModuleInfo, NodeInfo
from burnish.target.host import can_run
from burnish.target.variants import forced_variant

if TYPE_CHECKING:
    from burnish.measuring.profiling.profile import Profile


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2, default=str, allow_nan=False))


def finite_or_none(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print cells as plain text, so that a name from a model cannot act as markup or as a terminal escape."""
    from rich.console import Console  # rich takes 20 ms to import, and `compile` prints no table.
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        texts = [str(cell) for cell in row]
        table.add_row(*(Text(text if text.isprintable() else ascii(text)) for text in texts))
    console = Console()
    if not console.is_terminal:
        console = Console(width=240)  # A file or a pipe would get 80 columns.
    console.print(table)


def library_report(manifest: Manifest) -> dict[str, Any]:
    report = asdict(manifest)
    del report["constants"]
    report["weight_bytes"] = sum(entry.bytes for entry in manifest.constants)
    if len(manifest.variants) > 1:
        report["variant_here"] = _variant_here(manifest)
    return {"format": manifest.format, **report}


def _variant_here(manifest: Manifest) -> str | None:
    """The variant that a session would run on this machine. The library's own code is not asked, and need not load."""
    usable = (each.name for each in manifest.variants if can_run(manifest.triple, each.features))
    return next((name for name in usable if forced_variant() in ("", name)), None)


def _print_variants(manifest: Manifest) -> None:
    if len(manifest.variants) == 1:
        print(f"target   {manifest.target} ({' '.join(manifest.features) or 'baseline'})")
        print(f"system   {manifest.triple}")
        return
    here = _variant_here(manifest)
    print(f"target   {manifest.triple}, in {len(manifest.variants)} variants; this machine would run {here or 'none'}")
    for each in manifest.variants:
        print(f"variant  {each.name} ({' '.join(each.features) or 'baseline'})")


def print_library(manifest: Manifest) -> None:
    _print_variants(manifest)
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
        ["kernel", "back end", "calls", "schedule from", "nodes of its first call"],
        ([k.name, k.backend, k.calls, k.source, _abbreviate(k.nodes)] for k in manifest.kernels),
    )
    if manifest.nodes:
        print()
        _print_modules(manifest.modules)
        print()
        print_table(["node", "type", "back end", "region", "pattern", "declined"], map(_node_row, manifest.nodes))


def _print_modules(modules: Sequence[ModuleInfo]) -> None:
    """Print the module tree, root first."""
    rows = [
        [number, each.kind, _abbreviate(each.functions), len(each.constants), ", ".join(map(str, each.imports))]
        for number, each in enumerate(modules)
    ]
    print_table(["module", "kind", "functions", "constants", "imports"], reversed(rows))


def _node_row(node: NodeInfo) -> list[object]:
    declined = "; ".join(f"{backend}: {reason}" for backend, reason in node.declined.items())
    return [node.name, node.op_type, node.backend, "" if node.region is None else node.region, node.pattern, declined]


def schedule_sources(manifest: Manifest) -> str:
    """Say where the kernels' schedules came from and, if several back ends were listed, how many nodes each took."""
    counts = Counter(kernel.source for kernel in manifest.kernels)
    adapted = sum(count for source, count in counts.items() if source.startswith("adapted"))
    parts = [f"{counts['database']} from the database"]
    if counts["records"]:
        parts.append(f"{counts['records']} from record files")
    parts.append(f"{counts['hub']} from the hub")
    if adapted:
        parts.append(f"{adapted} adapted from similar work")
    parts.append(f"{counts['default']} from the defaults")
    kernels = f"kernels: {', '.join(parts)}"
    if not manifest.nodes:
        return kernels
    nodes_by_backend = Counter(node.backend for node in manifest.nodes)
    nodes = ", ".join(f"{count} on {backend}" for backend, count in nodes_by_backend.items())
    return f"nodes: {nodes}\n{kernels}"


def print_profile(profile: "Profile") -> None:
    roof = profile.roofline
    time = f"{profile.regime}: {profile.ms:.3f} ms".removeprefix(": ")
    print(f"{time} on {profile.cpu} with {profile.threads} threads; inputs: {profile.described_inputs!a}")
    rates = (
        f"{roof.weight_bytes_per_s / 1e9:.0f} GB/s for weights, {roof.cache_bytes_per_s / 1e9:.0f} GB/s from the cache"
    )
    print(f"roofline: {roof.flop_per_s / 1e9:.0f} GFLOP/s, {rates}\n")
    rows = []
    for kernel in profile.kernels:
        times = [kernel.calls, f"{kernel.ms:.3f}", f"{kernel.share:.1%}"]
        speed = [f"{kernel.gflops:.1f}", f"{kernel.of_roofline:.0%} ({kernel.limit})"] if kernel.limit else ["", ""]
        schedule = f"{kernel.source}: {_format_schedule(kernel.schedule)}".removesuffix(": ")
        rows.append([kernel.name, *times, *speed, schedule, _abbreviate(kernel.nodes)])
    print_table(["kernel", "calls", "ms", "share", "GFLOP/s", "of roofline", "schedule", "nodes"], rows)


def _format_schedule(schedule: Mapping[str, int]) -> str:
    """Group the decisions by stage: {"0.a": 1, "0.b": 2, "1.a": 3} gives "a=1 b=2; a=3"."""
    stages = groupby(schedule, key=lambda name: name.rpartition(".")[0])
    return "; ".join(" ".join(f"{name.split('.')[-1]}={schedule[name]}" for name in names) for _, names in stages)


def _abbreviate(names: Sequence[str]) -> str:
    if len(names) <= 2:
        return ", ".join(names)
    return f"{names[0]}, {names[1]} and {len(names) - 2} more"


def print_timings(timings: Mapping[str, Mapping[str, float]]) -> None:
    ours = timings["burnish"]["median_ms"]
    print_table(
        ["engine", "median ms", "fastest ms", "runs", "time / burnish's"],
        (
            [engine, f"{t['median_ms']:.3f}", f"{t['fastest_ms']:.3f}", t["runs"], f"{t['median_ms'] / ours:.2f}"]
            for engine, t in timings.items()
        ),
    )
