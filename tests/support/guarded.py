"""Runs a model with every tensor, intermediates too, against a page that faults, to catch vectors that overrun."""

import ctypes
import mmap
import random
from dataclasses import replace
from itertools import accumulate
from unittest import mock

import numpy as np
from paths import C_PROGRAMS

from burnish.compiler.graph import kernels
from burnish.compiler.ir.index import ceil_div, size_at
from burnish.compiler.ir.loops import Function
from burnish.compiler.ir.steps import Place
from burnish.compiler.linking.build_functions import find_build_function
from burnish.compiler.linking.toolchain import Toolchain
from burnish.compiler.pipeline import Compilation, plan, run_passes
from burnish.compiler.schedule.contraction import ContractionSchedule
from burnish.compiler.schedule.decisions import following
from burnish.compiler.schedule.nest import NestSchedule
from burnish.compiler.schedule.plans import Plan, default_plan, lower, make_plan
from burnish.compiler.schedule.row import RowSchedule
from burnish.measuring.activity import kernel_sizes
from burnish.measuring.artifact import build_artifact
from burnish.measuring.harness import Buffer, Harness, LoadedKernel
from burnish.measuring.kernel_fixture import KernelFixture
from burnish.model import CompiledModel
from burnish.options import Options
from burnish.runtime.calls import describe_arrays
from burnish.target import find_target

CANARY = 0xFF  # as a float, NaN: reading what was never written shows too


def guarded_array(shape, dtype, at_end):
    """An array that ends, or else starts, at an inaccessible page, and the canaries on its other side."""
    size = int(np.prod(shape)) * dtype.itemsize
    inner = (size // mmap.PAGESIZE + 1) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), mmap.PAGESIZE, 0) == 0
    usable = memory[mmap.PAGESIZE : mmap.PAGESIZE + inner]
    usable[:] = CANARY
    data, canaries = (usable[inner - size :], usable[: inner - size]) if at_end else (usable[:size], usable[size:])
    return data.view(dtype).reshape(shape), canaries


def random_scheduler(seed):
    """Half the time a schedule that the tuner could try, and else one beyond its options, or of another family."""
    choose = random.Random(seed).choice

    def wild(stage, legal):
        lanes, flag = choose([1, 2, 4, 8, 8, 16]), lambda: choose([False, True])
        if stage.family == "scatter" or flag():
            return legal
        if stage.family == "contraction" and choose([True] * 4 + [False]):
            sizes = choose([1, 2, 3]), choose([1, 2, 3, 5, 6]), choose([1, 2, 7])
            return ContractionSchedule(lanes, *sizes, choose([1, 2, 9]), choose([1, 2, 4]), flag(), flag())
        if stage.inner_axes and flag():
            return RowSchedule(lanes, choose([1, 2, 3]), choose([1, 2, 5]), flag())
        return NestSchedule(
            lanes, choose([1, 2]), choose([1, 2, 3]), choose([1, 2, 99]), choose([1, 3]), choose([1, 4])
        )

    def schedule(kernel, target):
        plan = make_plan(kernel, target, lambda name, default, options: choose(options))
        return replace(plan, schedules=tuple(map(wild, plan.stages, plan.schedules)))

    return schedule


def scheduled_as(decisions, plans):
    """Follows `decisions` where a kernel has them, and adds each kernel's plan to `plans`."""

    def schedule(kernel, target):
        plans.append(make_plan(kernel, target, following(decisions)))
        return plans[-1]

    return schedule


def plain_scheduler(kernel, target):
    return Plan(kernel.stages, (NestSchedule(),) * len(kernel.stages), None, {}, {})


def _planned(model):
    with mock.patch.object(kernels, "SMALLEST_LINK_BYTES", 0):  # so that small models have chains too
        return plan(model, Options())


class _GuardedFixture(KernelFixture):
    def _memory(self, use, size):
        self._working[use] = Buffer(guarded_array((size,), np.dtype(np.uint8), at_end=True)[0], size)
        return self._working[use].block


def check_working_memory(model, feeds, scheduler):
    """Runs each kernel alone, with a guard page after each temporary and canaries after each scratch tensor."""

    def sizes_of(function):
        return [tensor.size * tensor.dtype.itemsize for tensor in function.scratch]

    def spaced(function):
        return list(accumulate((ceil_div(size, 64) * 64 + 256 for size in sizes_of(function)), initial=0))

    program, target = _planned(model), find_target("native", 3)
    link = find_build_function("default", target.triple)
    given = {n: size for p in program.graph.inputs for n, size in zip(p.tensor.shape, feeds[p.name].shape, strict=True)}
    for kernel, call in {call.kernel: call for call in reversed(program.calls)}.items():
        symbols, sizes = kernel.dimensions, kernel_sizes(call, given)
        with mock.patch.object(Function, "scratch_offsets", property(spaced)):
            lowered = lower(kernel, scheduler(kernel, target))
            fixture = _GuardedFixture(
                kernel, sizes, Harness(1, 0), LoadedKernel(build_artifact(lowered, symbols, target, link))
            )
        written = np.flatnonzero(fixture._working["scratch"].block != CANARY)
        for function in lowered.functions:
            for start, size in zip(spaced(function), sizes_of(function), strict=False):
                written = written[(written < size_at(start, sizes)) | (written >= size_at(start + size, sizes))]
        assert not written.size
        results = fixture._expected.view(kernel.parameters[0].dtype)[: size_at(kernel.parameters[0].size, sizes)]
        assert np.isfinite(results).all()  # no canary was read


def _in_own_buffers(executable):
    """Give each intermediate a buffer of its own, which the guarded runtime fits to it."""
    own = {
        tensor: Place("BUFFER", number)
        for number, (tensor, place) in enumerate(executable.places.items())
        if place.space in ("SLOT", "BUFFER")
    }
    return replace(executable, places={**executable.places, **own}, slot_bytes=())


def guarded_session(model, scheduler=default_plan, target=None):
    """A session whose intermediates and late outputs end at a guard page, and in every other run start at one."""
    target = target or find_target("native", 3)
    how = Compilation(Options(), target, scheduler=scheduler, given_variants=[target])
    variants = tuple(map(_in_own_buffers, run_passes(_planned(model), how, "schedule", "memory")))
    compiled = CompiledModel(run_passes(variants, how, "emit", "emit"))

    def runtime_object(toolchain, folder):
        return toolchain.cached_object(C_PROGRAMS / "guarded_runtime.c", folder)

    with mock.patch.object(Toolchain, "runtime_object", runtime_object):
        return compiled.session(threads=3)


def run_guarded(model, feeds, scheduler=default_plan, target=None):
    return run_with_guarded_ports(guarded_session(model, scheduler, target), feeds)


def run_with_guarded_ports(session, feeds):
    results = session.run(None, feeds)

    def described(arrays):
        return describe_arrays(arrays), len(arrays)

    for at_end in (False, True):
        given = [feeds[name] for name in session._inputs]
        inputs = [guarded_array(array.shape, array.dtype, at_end)[0] for array in given]
        for copy, array in zip(inputs, given, strict=True):
            copy[...] = array
        outputs, canaries = zip(*(guarded_array(a.shape, a.dtype, at_end) for a in results), strict=True)
        session._handle.library.call("session_run", session._handle.pointer, *described(inputs), *described(outputs))
        assert all((rest == CANARY).all() for rest in canaries)
        # Adding 0 clears the sign of a zero, which noise that is scaled away leaves to chance.
        assert [(a + False).tobytes() for a in outputs] == [(a + False).tobytes() for a in results]
    return results
