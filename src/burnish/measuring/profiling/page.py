"""A profile as one HTML page that needs no other file and runs no script."""

from collections.abc import Sequence
from html import escape

from burnish.measuring.profiling.plots import anchor, curve_plot, roofline_plot
from burnish.measuring.profiling.profile import KernelProfile, Profile

_STYLE = """
:root { color-scheme: light dark; --ink: #2b6cb0; --faint: #8884; }
body { font: 14px/1.4 system-ui, sans-serif; max-width: 1200px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.5em; overflow-wrap: anywhere; }
.plots { display: flex; flex-wrap: wrap; gap: 2em; }
figure { flex: 1 1 420px; margin: 0; }
figcaption, .note { opacity: 0.75; }
svg text { fill: currentColor; font-size: 12px; }
polyline { fill: none; stroke: currentColor; stroke-width: 1.5; }
.grid { stroke: var(--faint); stroke-width: 1; }
.weights { stroke-dasharray: 5 4; }
.curve { stroke: var(--ink); stroke-width: 2.5; }
circle { fill: var(--ink); fill-opacity: 0.45; stroke: var(--ink); }
.table { overflow-x: auto; margin-top: 2em; }
table { border-collapse: collapse; width: 100%; }
th, td { padding: 0.35em 0.6em; border-bottom: 1px solid var(--faint); text-align: left; vertical-align: top; }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
tr:target { background: var(--faint); }
details { overflow-wrap: anywhere; min-width: 9em; }
details p { margin: 0.2em 0; font-size: 0.9em; }
summary { cursor: pointer; }
"""
_NUMBERS = ("Calls", "ms", "Share", "GFLOP/s", "Of roofline")


def _text(name: str) -> str:
    return escape(name if name.isprintable() else ascii(name))


def _folded(summary: str, lines: list[str]) -> str:
    """Return a table cell that shows `summary`, and expands to show `lines`."""
    return (
        f"<td><details><summary>{_text(summary)}</summary>{''.join(f'<p>{_text(x)}</p>' for x in lines)}</details></td>"
    )


def _row(profile: Profile, kernel: KernelProfile) -> str:
    numbers = (
        kernel.calls,
        f"{kernel.ms:.3f}",
        f"{kernel.share:.1%}",
        f"{kernel.gflops:.1f}" if kernel.limit else "",
        f"{kernel.of_roofline:.0%}" if kernel.limit else "",
    )
    kinds = list(dict.fromkeys(node.partition(" ")[0] for node in kernel.nodes))
    operators = ", ".join(kinds[:4])
    if len(kinds) > 4:
        operators += ", ..."
    cells = [
        _folded(kernel.name, kernel.work.split(" | ")),
        *(f'<td class="number">{number}</td>' for number in numbers),
        f"<td>{kernel.limit}</td>",
        _folded(kernel.source, [f"{name} = {value}" for name, value in kernel.schedule.items()]),
        _folded(operators, list(kernel.nodes)),
    ]
    return f'<tr id="{anchor(profile, kernel)}">{"".join(cells)}</tr>'


def render_page(title: str, profiles: Sequence[Profile]) -> str:
    sections = "".join(_section(f"{title}, {each.regime}".removesuffix(", "), each) for each in profiles)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Profile of {_text(title)}</title>
<style>{_STYLE}</style>
{sections}</html>
"""


def _section(title: str, profile: Profile) -> str:
    roof, rows = profile.roofline, "\n".join(_row(profile, kernel) for kernel in profile.kernels)
    curve = curve_plot(profile.curve) if profile.curve else "<p>The database has no trials of this model's kernels.</p>"
    return f"""<h1>{_text(title)}: {profile.ms:.3f} ms</h1>
<p class="note">{_text(profile.cpu)}, {profile.threads} threads, medians of {profile.runs} runs.
Inputs: {_text(profile.described_inputs)}.</p>
<div class="plots">
<figure><h2>Roofline</h2>{roofline_plot(profile)}
<figcaption>Measured: {roof.flop_per_s / 1e9:.0f} GFLOP/s; {roof.cache_bytes_per_s / 1e9:.0f} GB/s from the cache
(solid) and {roof.weight_bytes_per_s / 1e9:.0f} GB/s for weights (dashed). A circle's size shows its kernel's share of
the time. Operations are those of the direct sum, so Winograd's method can lie above the roof.</figcaption>
</figure>
<figure><h2>Tuning</h2>{curve}
<figcaption>The model's latency, from the speed-ups that the tuner had confirmed by each moment.</figcaption></figure>
</div>
<div class="table"><table>
<tr><th>Kernel</th>{"".join(f'<th class="number">{heading}</th>' for heading in _NUMBERS)}
<th>Limit</th><th>Schedule</th><th>ONNX nodes</th></tr>
{rows}
</table></div>
"""
