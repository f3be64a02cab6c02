"""The inline functions of float32, and operations at their edges, against float64 and Python's integers."""

import math

import numpy as np
import pytest
from models import check, normal, parse
from needs import needs

import burnish

EDGES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-30, -1e-30, 3e38, -3e38, 88.72, 88.73, -104.0]
OPERANDS = np.float32([0, 1e-45, 1e-39, 0.3, 0.5, 1, 1.5, 2, 3, 7, 2**23 + 1, 2**24, 1e20, 3e38, np.inf, np.nan])
FUNCTIONS = {  # with the largest error in units in the last place
    "Exp": (np.exp, 1.2),
    "Expm1": (np.expm1, 2),
    "Sinh": (np.sinh, 3),
    "Cosh": (np.cosh, 2),
    "Tanh": (np.tanh, 7),
    "Erf": (np.vectorize(math.erf), 8),
    "Log": (np.log, 1),
    "Log1p": (np.log1p, 1),
    "Asinh": (np.arcsinh, 2.5),
    "Acosh": (np.arccosh, 2.5),
    "Atanh": (np.arctanh, 2.5),
    "Sin": (np.sin, 2.5),
    "Cos": (np.cos, 2.5),
    "Tan": (np.tan, 5),
    "Asin": (np.arcsin, 2.5),
    "Acos": (np.arccos, 1.5),
    "Atan": (np.arctan, 2.5),
}
BUILDS = [
    pytest.param({}, id="native"),
    pytest.param({"target": "x86-64"}, id="without FMA", marks=needs("x86-64")),
    pytest.param({"backends": ["c"]}, id="C"),
]


def run(text, *arrays, **options):
    compiled = burnish.compile(parse(text, opset=29), **options)
    return compiled.session().run(None, {info.name: x for info, x in zip(compiled.inputs, arrays, strict=True)})


@pytest.mark.parametrize(
    ("op_type", "function", "reach"), [("Exp", np.exp, 89), ("Tanh", np.tanh, 12), ("Erf", np.vectorize(math.erf), 5)]
)
def test_relative_error(op_type, function, reach):
    x = np.concatenate([np.linspace(-reach, reach, 200_001), np.geomspace(1e-20, 1, 2000), EDGES]).astype(np.float32)
    (got,) = run(f"g (float[n] x) => (float[n] y) {{ y = {op_type}(x) }}", x)
    with np.errstate(all="ignore"):
        want = function(x.astype(np.float64))
        want[want > np.finfo(np.float32).max] = np.inf
    np.testing.assert_allclose(got, want, rtol=4e-7, atol=2e-38)


def test_sigmoid_and_silu():
    x = np.concatenate([np.linspace(-90, 90, 200_001), EDGES]).astype(np.float32)
    text = "g (float[n] x) => (float[n] y) {{ s = Sigmoid(x)  y = {} }}"
    with np.errstate(all="ignore"):
        sigmoid = 1 / (1 + np.exp(-x.astype(np.float64)))
        silu = x * sigmoid
    np.testing.assert_allclose(run(text.format("Identity(s)"), x)[0], sigmoid, rtol=3e-7, atol=3e-39)
    for product in ("Mul(x, s)", "Mul(s, x)"):
        np.testing.assert_allclose(run(text.format(product), x)[0], silu, rtol=3e-7, atol=3e-37)


def assert_within(got, want, ulps):
    """`want` is in float64. NaNs, infinities and the signs of zeros must be as in its nearest float32."""
    with np.errstate(all="ignore"):
        nearest = want.astype(np.float32)
        finite, signed = np.isfinite(nearest), ~np.isnan(nearest)
        unit = np.ldexp(1.0, np.frexp(np.maximum(np.abs(want[finite]), 2.0**-126))[1] - 24)
    np.testing.assert_array_equal(got[~finite], nearest[~finite])
    np.testing.assert_array_equal(np.signbit(got[signed]), np.signbit(nearest[signed]))
    assert np.max(np.abs(got[finite] - want[finite]) / unit, initial=0) <= ulps


@pytest.mark.parametrize("options", BUILDS)
def test_error_over_all_magnitudes(options):
    """Subnormal inputs and results count too."""
    spread = np.arange(0, 2**32, 19997, dtype=np.uint32).view(np.float32)
    # The float32 numbers nearest to multiples of pi/2 need the most exact reduction. The last two are the hardest.
    zeros = [*np.arange(20000) * np.pi / 2, *np.pi * 2.0 ** np.arange(126), 16367173 * 2.0**72, 10741887 * 2.0**11]
    limits = np.float32([0.5, 1, 2.0**-126, 2.0**-25, 2.0**30, 6400, 88.72284, 89.415985, 3.4028233e38])
    beside = [np.nextafter(limits, np.float32(side)) for side in (0, np.inf)]
    chosen = np.concatenate([zeros, limits, *beside, EDGES]).astype(np.float32)
    x = np.concatenate([spread, chosen, -chosen])
    nodes = " ".join(f"y{name} = {name}(x)" for name in FUNCTIONS)
    results = run(f"g (float[n] x) => ({', '.join(f'y{name}' for name in FUNCTIONS)}) {{ {nodes} }}", x, **options)
    for got, (function, ulps) in zip(results, FUNCTIONS.values(), strict=True):
        with np.errstate(all="ignore"):
            assert_within(got, function(x.astype(np.float64)), 1 if function is np.exp and not options else ulps)


@pytest.mark.parametrize("options", BUILDS)
def test_values_that_must_be_exact(options):
    text = "g (float[n] x) => (s, c, h) { s = Sin(x)  c = Cos(x)  h = Cosh(x) }"
    sines, cosines, cosh = run(text, np.float32([0, np.pi / 2, np.pi, *np.linspace(1.569, 1.573, 30000)]), **options)
    assert (sines[:2].tolist(), cosines[[0, 2]].tolist(), cosh[0], sines.max()) == ([0, 1], [1, -1], 1, 1)


@pytest.mark.parametrize("options", BUILDS)
def test_powers_and_remainders_of_any_two_numbers(options):
    random = np.random.default_rng(0)
    special = np.float32([*OPERANDS, *-OPERANDS])
    bases = random.integers(0, 2**31, 50000, dtype=np.uint32).view(np.float32)
    bases[::2] = 1 + random.standard_normal(25000) * 10 ** random.uniform(-7, -1, 25000)
    with np.errstate(all="ignore"):
        exponents = random.uniform(-155, 130, 50000) / np.log2(bases)
        x = np.concatenate([np.repeat(special, len(special)), bases, -bases])
        y = np.concatenate([np.tile(special, len(special)), exponents, np.rint(exponents)]).astype(np.float32)
        text = "g (float[n] x, float[n] y) => (p, r, m) { p = Pow(x, y)  r = Mod<fmod=1>(x, y)  m = Mod(x, y) }"
        powers, truncated, floored = run(text, x, y, **options)
        assert_within(powers, exact_power(x, y), 0.54)
        assert_within(truncated, np.fmod(x, y).astype(np.float64), 0)
        assert_within(floored, np.mod(x, y).astype(np.float64), 0)


def exact_power(x, y):
    """The exponent is written out in full, since numpy takes a square root for a single 0.5, and so -0 and NaN."""
    return np.power(x.astype(np.float64), np.broadcast_to(y, x.shape).astype(np.float64))


def test_constant_exponents():
    exponents = [
        *map(np.float32, [0, 0.5, -0.5, -1, -2, 1.5, -0.75, 5, -7, 100, 257, np.inf]),
        *np.int64([6, -3, 2**24 + 1]),
    ]
    x = np.concatenate([OPERANDS, -OPERANDS, np.arange(0, 2**32, 199999, dtype=np.uint32).view(np.float32)])
    nodes = " ".join(f"y{n} = Pow(x, e{n})" for n in range(len(exponents)))
    text = f"g (float[n] x) => ({', '.join(f'y{n}' for n in range(len(exponents)))}) {{ {nodes} }}"
    model = parse(text, **{f"e{n}": exponent for n, exponent in enumerate(exponents)})
    for got, exponent in zip(burnish.compile(model).session().run(None, {"x": x}), exponents, strict=True):
        with np.errstate(all="ignore"):
            assert_within(got, exact_power(x, exponent), 1.5 if exponent == -0.5 else 0.54)


@pytest.mark.parametrize("kind", ["float", "int64"])
def test_a_power_that_float32_can_hold_is_exact(kind):
    pairs = [(base, n) for base in range(-40, 41) for n in range(25) if abs(base**n) <= 2**24]
    x, y = np.array(pairs).T
    text = f"g (float[n] x, {kind}[n] y) => (p) {{ p = Pow(x, y) }}"
    (got,) = run(text, np.float32(x), np.float32(y) if kind == "float" else y)
    assert got.tolist() == [base**n for base, n in pairs]


def test_large_angles_in_a_product_a_window_and_a_row():
    """The longer reduction is a branch, which each family must place rightly, also in a masked tail."""
    text = """g (float[5, 21] x, float[1, 5, 21] image) => (p, w, r) {
        m = MatMul(x, eye)  p = Sin(m)  s = Cos(x)  r = Softmax(s)  t = MaxPool<kernel_shape=[3], pads=[1, 1]>(image)
        w = Sin(t) }"""
    x = normal(5, 21) * np.float32(10) ** np.random.default_rng(0).integers(0, 6, (5, 21)).astype(np.float32)
    check(parse(text, eye=np.eye(21, dtype=np.float32)), {"x": x, "image": x[None]})


@pytest.mark.parametrize(("op_type", "function"), [("Sin", np.sin), ("Asinh", np.arcsinh), ("Tanh", np.tanh)])
def test_a_long_chain_of_functions(op_type, function):
    nodes = " ".join(f"x{n + 1} = {op_type}(x{n})" for n in range(60))
    want = x = normal(16)
    for _ in range(60):
        want = function(want.astype(np.float64))
    np.testing.assert_allclose(run(f"g (float[16] x0) => (x60) {{ {nodes} }}", x)[0], want, rtol=1e-5)


def test_the_logarithm_of_a_tiny_softmax_is_finite():
    (got,) = run("g (float[4] x) => (y) { p = Softmax(x)  y = Log(p) }", np.float32([0, -88, -95, -np.inf]))
    np.testing.assert_allclose(got, [0, -88, -95, -np.inf], rtol=1e-5)


def test_gelu_of_a_large_negative_number_is_zero():
    x = np.float32([-1e30, -1e4, -6, 1e4])
    (got,) = run("g (float[4] x) => (float[4] y) { y = Gelu(x) }", x)
    assert got.tolist() == [0, 0, 0, 1e4]


def test_nan_comes_through_maxima_and_minima():
    a, b = np.float32([np.nan, 1, 3] * 5), np.float32([1, np.nan, 2] * 5)
    text = """g (float[15] a, float[15] b) => (p, q, r, s, t) {
        p = Max(a, b)  q = Min(a, b)  r = Relu(a)  s = ReduceMax(b)  t = Softmax(a) }"""
    want = [np.maximum(a, b), np.minimum(a, b), np.maximum(a, 0), [np.nan], [np.nan] * 15]
    for got, expected in zip(run(text, a, b), want, strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integer_division_rounds_to_zero_and_never_traps(dtype):
    low = np.iinfo(dtype).min
    a, b = np.array([7, -7, 7, -7, low, low], dtype), np.array([2, 2, -2, -2, -1, 1], dtype)
    quotient, rest = run(f"g ({dtype}[6] a, {dtype}[6] b) => (q, r) {{ q = Div(a, b) r = Mod(a, b) }}", a, b)
    assert quotient.tolist() == [3, -3, -3, 3, low, low]
    assert rest.tolist() == [1, 1, -1, -1, 0, 0]


@pytest.mark.parametrize("shape", ["[4000000]", "[4000000, 3]", "[n]"])
def test_a_long_sum_keeps_its_precision(shape):
    x = np.full((4_000_000, 3) if "," in shape else 4_000_000, 0.1, np.float32)
    (got,) = run(f"g (float{shape} x) => (y) <int64[1] axes = {{0}}> {{ y = ReduceMean(x, axes) }}", x)
    np.testing.assert_allclose(got, 0.1, rtol=1e-6)
