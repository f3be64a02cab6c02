"""Arithmetic on free dimensions: one library, at many sizes."""

import itertools

import numpy as np
import pytest
from models import build, check, normal, parse
from onnx.helper import make_node

import burnish

END = np.iinfo(np.int64).max


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_every_form_of_slice(step):
    bounds = list(itertools.product([-9, -2, 0, 1, 7], [-END, -3, 0, 4, END if step > 0 else 99]))
    nodes = [make_node("Slice", ["x", f"s{n}", f"e{n}", "axis", "step"], [f"y{n}"]) for n in range(len(bounds))]
    weights = {
        f"{side}{n}": np.int64([value]) for n, pair in enumerate(bounds) for side, value in zip("se", pair, strict=True)
    }
    weights |= {"axis": np.int64([0]), "step": np.int64([step])}
    model = build(nodes, {"x": ("float32", ["n"])}, [node.output[0] for node in nodes], weights)
    check(model, *({"x": normal(n)} for n in (0, 1, 2, 3, 8, 12)))


def test_a_chain_of_crops_keeps_a_short_formula():
    nodes = [make_node("Slice", [f"t{n}", "start", "end"], [f"t{n + 1}"]) for n in range(30)]
    model = build(nodes, {"t0": ("float32", ["n"])}, ["t30"], {"start": np.int64([1]), "end": np.int64([-1])})
    assert check(model, {"t0": normal(70)}, {"t0": normal(3)}).outputs[0].shape == ("max(0, n - 60)",)


@pytest.mark.parametrize(("start", "end"), [(0, 1), (-1, END)])
def test_one_element_sliced_from_a_free_axis_broadcasts(start, end):
    text = """g (float[b, n, 4] x) => (y, z, w) <int64[1] axis = {1}, int64[3] wide = {1, 3, 4}> {
        s = Slice(x, start, end, axis)  y = Sub(x, s)  z = Mul(s, c)  w = Expand(s, wide) }"""
    model = parse(text, start=np.int64([start]), end=np.int64([end]), c=normal(3, 4))
    session = check(model, *({"x": normal(2, n, 4)} for n in (1, 2, 7))).session()
    with pytest.raises(burnish.InputError, match="do not broadcast"):
        session.run(None, {"x": normal(2, 0, 4)})


@pytest.mark.parametrize(
    ("code", "dtype", "factor"), [(12, "uint32", 2654435761), (6, "int32", 1103515245), (7, "int64", 2**39 + 7)]
)
def test_arithmetic_on_positions_and_sizes_wraps_around(code, dtype, factor):
    text = f"""g (float[n] x) => (y, z) <int64 zero = {{0}}, int64 one = {{1}}> {{
        n = Size(x)  r = Range(zero, n, one)
        a = Cast<to={code}>(r)  b = Mul(a, k)  c = Mul(b, k)  y = Div(c, d)
        e = Cast<to={code}>(n)  f = Mul(e, k)  h = Mul(f, k)  z = Div(h, d) }}"""
    check(parse(text, k=np.array(factor, dtype), d=np.array(1000, dtype)), {"x": normal(19)})


def test_a_dimension_divides_towards_zero():
    text = """g (float[n] x) => (q, r) <int64 five = {5}, int64 two = {2}, int64 low = {-9}, int64 one = {1}> {
        n = Size(x)  less = Sub(n, five)  q = Div(less, two)  r = Range(low, q, one) }"""
    check(parse(text), *({"x": normal(n)} for n in (0, 2, 4, 5, 8)))


@pytest.mark.parametrize(
    "size",
    [
        "m = Cast<to=7>(f)",
        "h = Mul(f, part)  r = Floor(h)  m = Cast<to=7>(r)",
        "h = Div(f, third)  r = Ceil(h)  m = Cast<to=7>(r)",
        "h = Sub(f, third)  g = Mul(h, part)  r = Cast<to=7>(g)  m = Add(r, four)",
        "h = Neg(n)  m = Mod(h, four)",
        "h = Neg(four)  m = Mod(h, n)",
        "c = Less(n, four)  m = Where(c, n, four)",
        "h = Sub(n, four)  c = Equal(h, four)  d = Not(c)  m = Where(d, n, four)",
    ],
)
def test_sizes_computed_through_floats_remainders_and_comparisons(size):
    text = f"""g (float[n] x) => (y) <int64[1] four = {{4}}, float part = {{0.75}}, float third = {{3}}> {{
        n = Shape(x)  f = Cast<to=1>(n)  {size}  y = ConstantOfShape(m) }}"""
    check(parse(text), *({"x": normal(n)} for n in range(1, 14)))


def test_a_size_that_floats_round_is_late_or_checked():
    text = """g (float[n] x) => (y) {
        n = Shape(x)  f = Cast<to=1>(n)  h = Mul(f, k)  m = Cast<to=7>(h)  y = ConstantOfShape(m) }"""
    check(parse(text, k=np.float32(0.6)), *({"x": normal(n)} for n in range(12)))
    with pytest.raises(burnish.InputError, match="would overflow, round"):
        burnish.compile(parse(text, k=np.float32(0.5))).session().run(None, {"x": np.zeros(2**24 + 3, np.float32)})


def test_a_range_of_floats_up_to_a_dimension():
    text = """g (float[n] x) => (y) <float start = {0.5}, float step = {1.5}> {
        n = Size(x)  f = Cast<to=1>(n)  y = Range(start, f, step) }"""
    check(parse(text), *({"x": normal(n)} for n in range(9)))


def test_a_shape_that_is_edited_by_a_scatter():
    text = """g (float[n, 6] x) => (y) <int64[1, 1] at = {1}, int64[1] rest = {-1}> {
        shape = Shape(x)  target = ScatterND(shape, at, rest)  y = Reshape(x, target) }"""
    check(parse(text), {"x": normal(2, 6)}, {"x": normal(5, 6)})
    check(parse(text), {"x": normal(2, 6)}, dims={"n": 2})


def test_an_integer_mean_does_not_overflow():
    check(parse("g (int32[n, 3] x) => (y) { y = ReduceMean(x) }"), {"x": np.full((4, 3), 2**30, np.int32)})
