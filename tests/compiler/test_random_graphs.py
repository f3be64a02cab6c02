"""Random graphs against onnxruntime, with guard pages around every tensor."""

import re
from contextlib import suppress
from dataclasses import replace

import pytest
from guarded import guarded_session, plain_scheduler, random_scheduler, run_guarded, run_with_guarded_ports
from late_graphs import late_graph, nearby_inputs
from models import assert_same, reference
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
from random_graphs import random_graph, seeds

import burnish
from burnish.compiler.schedule.plans import default_plan
from burnish.target import find_target


def check(seed, free_dims=False, **how):
    model, feeds = random_graph(seed, free_dims)
    assert_same(run_guarded(model, feeds, **how), reference(model, feeds))


@pytest.mark.parametrize("seed", seeds(0, 22, 158))
def test_default_schedules(seed):
    check(seed)


@pytest.mark.parametrize("seed", seeds(1000, 22, 158))
def test_random_schedules(seed):
    check(seed, scheduler=random_scheduler(seed))


@pytest.mark.parametrize("seed", seeds(2000, 12, 60))
def test_free_dimensions(seed):
    check(seed, free_dims=True)


@pytest.mark.parametrize("seed", seeds(3000, 12, 60))
def test_free_dimensions_with_random_schedules(seed):
    check(seed, free_dims=True, scheduler=random_scheduler(seed))


@pytest.mark.parametrize("seed", seeds(10_000, 14, 300))
def test_late_sizes_and_control_flow(seed):
    """One library also gets other sizes, counts and conditions. If those do not suit the model, it must not crash."""
    model, feeds = late_graph(seed, free_dims=seed % 3 == 0)
    session = guarded_session(model, random_scheduler(seed) if seed % 2 else default_plan)
    assert_same(run_with_guarded_ports(session, feeds), reference(model, feeds))
    if not any(node.op_type == "Unique" for node in model.graph.node):  # onnxruntime's can abort on an empty input
        for each in nearby_inputs(feeds, seed):
            check_nearby(model, session, each)


def check_nearby(model, session, feeds):
    try:
        want = reference(model, feeds)
    except (Fail, InvalidArgument, RuntimeException):
        with suppress(burnish.RunError):
            run_with_guarded_ports(session, feeds)
        return
    try:
        got = run_with_guarded_ports(session, feeds)
    except burnish.RunError as error:
        # Against the specification, onnxruntime joins an empty tensor of any shape.
        assert re.search("cannot join|its elements differ in shape", str(error))
        return
    # It also cannot know the rank of a scan output if the loop has not run.
    assert_same([g.ravel() if w.shape == (0,) else g for g, w in zip(got, want, strict=True)], want)


@pytest.mark.parametrize("seed", seeds(4000, 5, 20))
def test_plain_loop_nest(seed):
    check(seed, scheduler=plain_scheduler)


@pytest.mark.parametrize("vector_bytes", [16, 64])
@pytest.mark.parametrize("seed", seeds(5000, 4, 20))
def test_default_schedules_of_other_vector_widths(seed, vector_bytes):
    """LLVM splits or widens the vectors, so NEON's and AVX-512's schedules run on any CPU."""
    check(seed, target=replace(find_target("native"), vector_bytes=vector_bytes, registers=32))


@pytest.mark.parametrize("seed", seeds(6000, 6, 20))
def test_results_do_not_depend_on_the_thread_count(seed):
    model, feeds = random_graph(seed)
    compiled = burnish.compile(model)
    runs = [[output.tobytes() for output in compiled.session(threads).run(None, feeds)] for threads in (1, 2, 5)]
    assert runs[0] == runs[1] == runs[2]
