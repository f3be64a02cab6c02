"""Observes how often each call runs and at which sizes, by building the model with a probe before each call.

A probe is a tiny kernel that writes in one more output, the log. So this works with any back end and on any device:

    y = kernel(x) for size0 elements    becomes    log[0] += 1;  log[1] = size0;  y = kernel(x) for size0 elements
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from burnish.compiler.ir.expr import Tensor, const, op, select, value_of
from burnish.compiler.ir.graph import RUN_NUMBER, SESSION_SEED, ControlRegion, External, Graph, Port, Stage, axes_for
from burnish.compiler.ir.index import MAX_EXTENT, Index, Symbol, is_late, size_at
from burnish.compiler.ir.node import substitute
from burnish.compiler.ir.program import Call, Kernel, Program
from burnish.compiler.ir.scalars import INT64, Array
from burnish.measuring.activity import ActiveCall, Activity, depends_on_data, estimate_activity
from burnish.measuring.regimes import Regime
from burnish.measuring.sizes import RUNTIME_VALUES, Sizes
from burnish.runtime.session import Session


def with_fixed_noise(program: Program) -> Program:
    """Make the random operators draw the same values in every run of every session, so that builds can be compared."""
    fixed = {symbol: RUNTIME_VALUES[symbol] for symbol in (RUN_NUMBER, SESSION_SEED)}
    steps = (
        replace(step, dimensions=substitute(step.dimensions, fixed)) if isinstance(step, Call) else step
        for step in program.steps
    )
    return replace(program, steps=tuple(steps))


def observe_activities(
    program: Program, regimes: Sequence[Regime], open_session: Callable[[Program], Session]
) -> list[Activity]:
    """Find the activity in each regime. If the inputs' shapes do not tell it, `open_session` must build a program.

    If a call's sizes change during a run, it gets those of one time in the later half.
    """
    all_sizes = [_sizes_in(program.graph, regime.feeds) for regime in regimes]
    if depends_on_data(program.graph):
        with open_session(_with_probes(program)) as session:
            logs = [session.run(None, regime.feeds)[-1] for regime in regimes]
        activities = [_logged(program, log, sizes) for log, sizes in zip(logs, all_sizes, strict=True)]
    else:
        activities = [estimate_activity(program, sizes) for sizes in all_sizes]
    return [regime.performed(program, activity) for regime, activity in zip(regimes, activities, strict=True)]


def _logged(program: Program, log: Array, sizes: Sizes) -> Activity:
    entries, activity = iter(log.tolist()), []
    for call in program.calls:
        times = next(entries)
        values = [next(entries) if is_late(value) else size_at(value, sizes) for value in call.dimensions]
        if times:
            activity.append(ActiveCall(call, times, dict(zip(call.kernel.dimensions, values, strict=True))))
    return activity


def _sizes_in(graph: Graph, feeds: Mapping[str, Array]) -> Sizes:
    """Read the values of the free dimensions from the inputs' shapes."""
    sizes = dict(RUNTIME_VALUES)
    for port in graph.inputs:
        for extent, size in zip(port.tensor.shape, feeds[port.name].shape, strict=True):
            if isinstance(extent, Symbol):
                sizes[extent] = size
    return sizes


def _with_probes(program: Program) -> Program:
    """For each call in turn, the log has a count, and then the value of each late dimension."""
    length = sum(1 + sum(map(is_late, call.dimensions)) for call in program.calls)
    log = Tensor("probe_log", (length,), INT64, "variable")
    clear, count, record = _probe_kernels(length)

    def probe(kernel: Kernel, region: ControlRegion | None, *dimensions: Index) -> Call:
        return Call(kernel, (log,), dimensions, (), (), region)

    steps: list[Call | External] = [probe(clear, None)]
    start = 0
    for step in program.steps:
        if isinstance(step, Call):
            late = list(filter(is_late, step.dimensions))
            steps.append(probe(count, step.region, start))
            steps += [probe(record, step.region, start, start + n, value) for n, value in enumerate(late, 1)]
            start += 1 + len(late)
        steps.append(step)
    graph = program.graph
    return Program(replace(graph, outputs=(*graph.outputs, Port(log.name, log))), tuple(steps))


def _probe_kernels(length: int) -> tuple[Kernel, Kernel, Kernel]:
    """Return the kernels that clear the log, count a call, and record a value whenever its count is a power of two."""
    log = Tensor("y", (length,), INT64, "variable")
    counter, place = (Symbol(name, 0, MAX_EXTENT) for name in ("d0", "d1"))
    value = Symbol("d2", -(2**62), 2**62)
    is_due = op("eq", log[counter] & (log[counter] - 1), 0)
    recording = Stage(log, (), (place,), select(is_due, value_of(value), log[place]), "scatter")
    return (
        Kernel((Stage(log, *axes_for(log.shape), const(0, INT64)),), (log,)),
        Kernel((Stage(log, (), (counter,), log[counter] + 1, "scatter"),), (log,), (counter,)),
        Kernel((recording,), (log,), (counter, place, value)),
    )
