"""The profile's two plots, as SVG."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import pairwise

from burnish.measuring.profiling.profile import KernelProfile, Profile

WIDTH, HEIGHT = 560, 340
LEFT, RIGHT, TOP, BOTTOM = 62, 545, 14, 294


@dataclass(frozen=True, slots=True)
class _PlotAxis:
    title: str
    ticks: Sequence[float]  # the first and the last are its ends
    is_log: bool

    def place(self, value: float, start: float, end: float) -> float:
        """Return the coordinate of `value` on this axis, drawn from `start` to `end`."""
        scale = math.log if self.is_log else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        at = scale(max(value, self.ticks[0]))
        return round(start + (end - start) * (at - low) / (high - low), 1)


def _log_axis(title: str, low: float, high: float) -> _PlotAxis:
    first = math.floor(math.log10(low))
    steps = [step * 10.0**power for power in range(first, math.ceil(math.log10(high)) + 2) for step in (1, 3)]
    return _PlotAxis(title, [step for step in steps if low / 3.4 < step < high * 3.4], is_log=True)


def _linear_axis(title: str, low: float, high: float) -> _PlotAxis:
    rough = max(high - low, abs(high) / 100, 1e-9) / 6
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return _PlotAxis(
        title, [n * step for n in range(math.floor(low / step), math.floor(high / step) + 2)], is_log=False
    )


@dataclass(frozen=True, slots=True)
class _Plot:
    x: _PlotAxis
    y: _PlotAxis

    def at(self, x: float, y: float) -> tuple[float, float]:
        return self.x.place(x, LEFT, RIGHT), self.y.place(y, BOTTOM, TOP)

    def line(self, kind: str, points: Sequence[tuple[float, float]]) -> str:
        return f'<polyline class="{kind}" points="{" ".join("{},{}".format(*self.at(*point)) for point in points)}"/>'

    def svg(self, label: str, marks: Sequence[str]) -> str:
        parts = "\n".join([*self._frame(), *marks])
        return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{label}">\n{parts}\n</svg>'

    def _frame(self) -> Iterator[str]:
        for tick in self.x.ticks:
            yield self.line("grid", [(tick, self.y.ticks[0]), (tick, self.y.ticks[-1])])
            yield f'<text x="{self.x.place(tick, LEFT, RIGHT)}" y="{BOTTOM + 17}" text-anchor="middle">{tick:g}</text>'
        for tick in self.y.ticks:
            yield self.line("grid", [(self.x.ticks[0], tick), (self.x.ticks[-1], tick)])
            yield f'<text x="{LEFT - 7}" y="{self.y.place(tick, BOTTOM, TOP) + 4}" text-anchor="end">{tick:g}</text>'
        yield f'<text x="{(LEFT + RIGHT) / 2}" y="{HEIGHT - 6}" text-anchor="middle">{self.x.title}</text>'
        upright = f"translate(13 {(TOP + BOTTOM) / 2}) rotate(-90)"
        yield f'<text transform="{upright}" text-anchor="middle">{self.y.title}</text>'


def anchor(profile: Profile, kernel: KernelProfile) -> str:
    """The id of a kernel's row in the page, which may hold a profile for each regime."""
    return f"{profile.regime}-{kernel.name}".removeprefix("-")


def roofline_plot(profile: Profile) -> str:
    roof, kernels = profile.roofline, [kernel for kernel in profile.kernels if kernel.gflops > 0]
    peak = roof.flop_per_s / 1e9
    slopes = {"roof": roof.cache_bytes_per_s / 1e9, "roof weights": roof.weight_bytes_per_s / 1e9}  # by CSS class
    across = [*(kernel.flop_per_byte for kernel in kernels), *(peak / slope for slope in slopes.values())]
    rates = [peak, *(kernel.gflops for kernel in kernels)]
    plot = _Plot(_log_axis("FLOP per byte", min(across), max(across)), _log_axis("GFLOP/s", min(rates), max(rates)))
    marks = []
    for kind, slope in slopes.items():
        first = max(plot.x.ticks[0], plot.y.ticks[0] / slope)
        marks.append(plot.line(kind, [(first, first * slope), (peak / slope, peak), (plot.x.ticks[-1], peak)]))
    for kernel in kernels:
        (x, y), radius = plot.at(kernel.flop_per_byte, kernel.gflops), 2.5 + 16 * kernel.share**0.5
        tip = escape(f"{kernel.name}: {kernel.ms:.3f} ms, {kernel.gflops:.0f} GFLOP/s")
        circle = f'<circle cx="{x}" cy="{y}" r="{radius:.1f}"><title>{tip}</title></circle>'
        marks.append(f'<a href="#{anchor(profile, kernel)}">{circle}</a>')
    return plot.svg("Roofline", marks)


def curve_plot(curve: Sequence[tuple[float, float]]) -> str:
    seconds, latencies = zip(*curve, strict=True)
    plot = _Plot(_linear_axis("seconds of tuning", 0, seconds[-1]), _linear_axis("ms", min(latencies), max(latencies)))
    steps = [(x, y) for (start, y), (end, _) in pairwise(curve) for x in (start, end)]
    return plot.svg("Tuning curve", [plot.line("curve", [*steps, curve[-1]])])
