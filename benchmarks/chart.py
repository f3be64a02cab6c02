"""Draws the speed-ups of a run of the benchmark as a bar chart, in SVG. The README shows it."""

import math
from collections.abc import Mapping, Sequence

WIDTH, HEIGHT = 860, 270
LEFT, RIGHT, TOP, BOTTOM = 34, 852, 46, 196
TITLES = {"suite": "Vision and text", "applications": "Models that applications ship", "quantised": "8 bits"}
STYLE = """
text { font: 11px system-ui, sans-serif; fill: #57606a }
.title { font-size: 13px; font-weight: 600 }
.value, .title { fill: #1f2328 }
rect { fill: #2b6cb0 }
line { stroke: #8884 }
.peer { stroke: #cf222e; stroke-dasharray: 5 3 }
@media (prefers-color-scheme: dark) {
  text { fill: #9198a1 }
  .value, .title { fill: #f0f6fc }
  rect { fill: #4493f8 }
}
"""


def draw(tables: Mapping[str, Sequence[Mapping[str, str]]], machine: str) -> str:
    """One group of bars for each of the tables in TITLES. Only the rows of models count, which have a time."""
    groups = {
        title: {row["Model"]: float(row["Speed-up"]) for row in tables[name] if row.get("burnish ms")}
        for name, title in TITLES.items()
        if name in tables
    }
    highest = math.ceil(max(speedup for group in groups.values() for speedup in group.values()))
    pitch = (RIGHT - LEFT) / (sum(map(len, groups.values())) + len(groups) / 2)

    def y(speedup: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * speedup / highest, 1)

    title = f"Speed-up over the faster of ONNX Runtime and OpenVINO, untuned, on {machine}"
    parts = [f'<text class="title" x="{LEFT}" y="14">{title}</text>']
    for level in range(highest + 1):
        parts.append(f'<line x1="{LEFT}" x2="{RIGHT}" y1="{y(level)}" y2="{y(level)}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y(level) + 4}" text-anchor="end">{level}x</text>')
    x = LEFT + pitch / 4
    for heading, group in groups.items():
        parts.append(f'<text x="{x + pitch * len(group) / 2:.0f}" y="{TOP - 9}" text-anchor="middle">{heading}</text>')
        for model, speedup in group.items():
            middle, top = round(x + pitch / 2), y(speedup)
            parts += [
                f'<rect x="{x + pitch * 0.15:.0f}" y="{top}" width="{pitch * 0.7:.0f}" height="{BOTTOM - top:.1f}"/>',
                f'<text class="value" x="{middle}" y="{top - 4}" text-anchor="middle">{speedup:.2f}</text>',
                f'<text transform="translate({middle + 6} {BOTTOM + 13}) rotate(-40)" text-anchor="end">{model}</text>',
            ]
            x += pitch
        x += pitch / 2
    parts.append(f'<line class="peer" x1="{LEFT}" x2="{RIGHT}" y1="{y(1)}" y2="{y(1)}"/>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}">'
    return "\n".join([head, f"<style>{STYLE}</style>", *parts, "</svg>\n"])
