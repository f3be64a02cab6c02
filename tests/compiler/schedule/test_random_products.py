"""Seeded random products and convolutions, under guard pages and random schedules.

They are large enough for segments, pairing, Winograd's method and dot-product instructions, which the random graphs
rarely are. numpy is the reference, in float64, where the integer sums are exact too.
"""

import platform
import random
from dataclasses import replace

import numpy as np
import pytest
from guarded import guarded_session, run_with_guarded_ports
from models import assert_same, build, normal
from onnx.helper import make_node
from products import convolved, random_convolution, random_product

from burnish.compiler.schedule.plans import make_plan
from burnish.target import find_target, runs_here, variants_of

SEEDS = [*range(5), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 30))]
SHARING = pytest.mark.parametrize("shares_weights", [False, True], ids=["alone", "variant"])


def random_session(model, choose, shares_weights):
    """Its schedules favour the decisions that these tests are for. Its target may be older than this CPU."""

    def pick(name, default, options):
        if name.endswith(("winograd", "segment", "pairing")):
            return choose(options[1:])
        return choose([default, choose(options)])

    targets = [find_target(name, 3) for name in ("native", "native", "x86-64-v3", "x86-64-v2")]
    if shares_weights:
        targets = variants_of(find_target(f"{platform.machine()}-any".replace("_", "-"), 3))
        targets = [replace(each, environment="gnu") for each in targets]  # which links sooner
    target = choose(list(filter(runs_here, targets)))
    return guarded_session(model, lambda kernel, target: make_plan(kernel, target, pick), target)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("operator", ["Conv", "MatMul"])
@SHARING
def test_floats(operator, seed, shares_weights):
    choose = random.Random(seed).choice
    if operator == "Conv":
        weight_shape, attributes, (declared, *fed) = random_convolution(choose, choose([16, 17, 32]))
    else:
        weight_shape, attributes, (declared, *fed) = random_product(choose, choose([144, 400, 530, 4112]))
    w = normal(*weight_shape)
    model = build([make_node(operator, ["x", "w"], ["y"], **attributes)], {"x": ("f", declared)}, ["y"], {"w": w})
    session = random_session(model, choose, shares_weights)
    for x in (normal(*shape) for shape in fed):
        want = convolved(x, w, **attributes) if attributes else np.float64(x) @ w
        assert_same(run_with_guarded_ports(session, {"x": x}), [np.float32(want)])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("operator", ["ConvInteger", "MatMulInteger"])
@SHARING
@pytest.mark.sampled(every=3)
def test_integers(operator, seed, shares_weights):
    """The zero point of the weights is single, or one for each filter or column. Any operand may be fed."""
    choose, numbers = random.Random(f"{operator} {seed}").choice, np.random.default_rng(seed)
    if operator == "ConvInteger":
        weight_shape, attributes, (declared, *fed) = random_convolution(choose, choose([1, 3, 6, 33]))
        zero_shape = weight_shape[:1]
    else:
        weight_shape, attributes, (declared, *fed) = random_product(choose, choose([3, 7, 130, 1030]))
        zero_shape = (*weight_shape[:-2], 1, weight_shape[-1])

    def made(shape, dtype):
        return numbers.integers(0, 256, shape).astype(dtype)

    x_type, w_type = choose([np.uint8, np.int8]), choose([np.uint8, np.int8])
    w, x_zero, w_zero = made(weight_shape, w_type), made((), x_type), made(choose([(), zero_shape]), w_type)
    constants = {"w": w, "x_zero": x_zero, "w_zero": w_zero}
    node = make_node(operator, ["x", *constants], ["y"], **attributes)
    feeds = {name: constants.pop(name) for name in list(constants) if choose([False, False, True])}
    model = build([node], {"x": (x_type, declared), **feeds}, ["y"], constants)
    session = random_session(model, choose, shares_weights)
    for x in (made(shape, x_type) for shape in fed):
        if attributes:
            want = convolved(np.float64(x) - x_zero, (np.float64(w).T - w_zero).T, **attributes)
        else:
            want = (np.float64(x) - x_zero) @ (np.float64(w) - w_zero)
        assert_same(run_with_guarded_ports(session, {"x": x, **feeds}), [np.int32(want)])
