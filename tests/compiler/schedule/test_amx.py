"""Products on AMX, under guard pages and random schedules. A CPU that lacks AMX runs its instructions as loops.

numpy is the reference, in float64.
"""

import contextlib
import random
from unittest import mock

import guarded
import ml_dtypes
import numpy as np
import pytest
from amx import WITH_AMX, emulated_amx
from guarded import guarded_session, run_with_guarded_ports
from models import assert_same, build, normal, parse
from onnx.helper import make_node
from products import convolved, random_convolution, random_product

import burnish
from burnish.compiler.pipeline import plan
from burnish.compiler.schedule.plans import make_plan
from burnish.options import Options
from burnish.target import find_target, runs_here, variants_of

SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))]
HAS_AMX = runs_here(find_target(WITH_AMX))


def amx_session(model, choose=None, *, target=WITH_AMX, precision="float32", is_emulated=not HAS_AMX):
    """Every product that can run on AMX does. `choose` picks the other decisions at random."""
    taken = []

    def pick(name, default, options):
        if name.endswith(".amx"):
            taken.append(name)
            return 1
        return choose([default, choose(options)]) if choose and name not in ("winograd", "strassen") else default

    def scheduler(kernel, _):
        return make_plan(kernel, variants_of(find_target(target, 3))[0], pick)

    machine = find_target("native", 3)
    if is_emulated and HAS_AMX:
        machine = find_target("native,-amx-tile", 3)
    options = Options(target=target, precision=precision)
    planned = mock.patch.object(guarded, "_planned", lambda model: plan(model, options))
    with planned, emulated_amx() if is_emulated else contextlib.nullcontext():
        session = guarded_session(model, scheduler, machine)
    assert taken
    return session


def product_session(rows, w, **options):
    return amx_session(parse(f"g (float[{rows}, {len(w)}] x) => (y) {{ y = MatMul(x, w) }}", w=w), **options)


def random_case(operator, choose, channels, depth):
    is_convolution = operator.startswith("Conv")
    shape, attributes, shapes = (
        random_convolution(choose, channels) if is_convolution else random_product(choose, depth)
    )
    return shape, attributes, shapes, (lambda x, w: convolved(x, w, **attributes)) if is_convolution else np.matmul


def random_target(choose):
    """With a second variant, the weights lie in strips."""
    return choose([WITH_AMX, [WITH_AMX, "x86-64-v3"]])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("operator", ["Conv", "MatMul"])
def test_floats(operator, seed):
    choose = random.Random(f"{operator} {seed}").choice
    shape, attributes, (declared, *fed), product = random_case(
        operator, choose, choose([3, 17, 32, 64]), choose([7, 144, 530, 1100, 4112])
    )
    w = normal(*shape)
    feeds = {"w": w} if operator == "MatMul" and choose([False, False, True]) else {}
    node = make_node(operator, ["x", "w"], ["y"], **attributes)
    model = build([node], {"x": ("f", declared), **feeds}, ["y"], {} if feeds else {"w": w})
    session = amx_session(model, choose, target=random_target(choose))
    for x in (normal(*shape) for shape in fed):
        want = product(np.float64(x), w)
        assert_same(run_with_guarded_ports(session, {"x": x, **feeds}), [np.float32(want)], tolerance=2e-6)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("operator", ["ConvInteger", "MatMulInteger"])
def test_integers(operator, seed):
    choose, numbers = random.Random(f"{operator} {seed}").choice, np.random.default_rng(seed)
    shape, attributes, (declared, *fed), product = random_case(
        operator, choose, choose([3, 6, 33, 64]), choose([7, 128, 130, 1030])
    )
    w = numbers.integers(-128, 128, shape).astype(np.int8)
    feeds = {"w": w} if operator == "MatMulInteger" and choose([False, False, True]) else {}
    node = make_node(operator, ["x", "w"], ["y"], **attributes)
    model = build([node], {"x": (np.uint8, declared), **feeds}, ["y"], {} if feeds else {"w": w})
    session = amx_session(model, choose, target=random_target(choose))
    for x in (numbers.integers(0, 256, shape).astype(np.uint8) for shape in fed):
        assert_same(run_with_guarded_ports(session, {"x": x, **feeds}), [np.int32(product(np.float64(x), w))])


@pytest.mark.parametrize("depth", [70, 256, 8300])
def test_bfloat16(depth):
    x, w = normal(45, depth), normal(depth, 50)
    a, b = (each.astype(ml_dtypes.bfloat16).astype(np.float64) for each in (x, w))
    got = run_with_guarded_ports(product_session("m", w, precision="bf16"), {"x": x})
    assert_same(got, [np.float32(a @ b)], tolerance=2e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_weights_need_fewer_pieces(dtype):
    x, w = normal(104, 300), normal(300, 260).astype(dtype)
    model = parse("g (float[104, 300] x) => (y) { wide = Cast<to=1>(w)  y = MatMul(x, wide) }", w=w)
    want = np.float64(x) @ np.float64(w)
    assert_same(run_with_guarded_ports(amx_session(model), {"x": x}), [np.float32(want)], tolerance=1e-6)
    loops = burnish.compile(model, target=WITH_AMX).get_lib().get_source("loops")
    assert loops.count("tdpbf16ps") == (4 + 2) * (5 if dtype is np.float16 else 3)  # a tall tile and a low one


def test_attention_with_a_free_length():
    text = """g (float[2, n, 32] q, float[2, n, 32] k, float[2, n, 32] v) => (y) {
        t = Transpose<perm=[0, 2, 1]>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v) }"""
    session = amx_session(parse(text))
    for length in (1, 23, 24, 70, 1100):
        q, k, v = (normal(2, length, 32, seed=seed) / 2 for seed in range(3))
        weights = np.exp(np.float64(q) @ k.mT)
        want = weights / weights.sum(-1, keepdims=True) @ v
        assert_same(run_with_guarded_ports(session, {"q": q, "k": k, "v": v}), [np.float32(want)], tolerance=2e-6)


@pytest.mark.parametrize("is_emulated", sorted({True, not HAS_AMX}))
def test_a_product_keeps_all_but_the_last_bits_at_any_scale(is_emulated):
    """With a diagonal matrix each result is one product. Two pieces would leave an error of 2**-15."""
    scales = 2.0 ** np.random.default_rng(0).integers(-40, 40, (2, 64, 64))
    x, diagonal = np.float32(normal(64, 64) * scales[0]), np.float32(normal(64) * scales[1, 0])
    (y,) = product_session(64, np.diag(diagonal), is_emulated=is_emulated).run(None, {"x": x})
    np.testing.assert_allclose(y, np.float64(x) * diagonal, rtol=2.0**-21 + 2.0**-22, atol=0)


def test_what_float32_holds_exactly_comes_out_exactly():
    x, order = normal(40, 64), np.random.default_rng(0).permutation(64)
    assert np.array_equal(product_session(40, np.eye(64, dtype="f")[:, order]).run(None, {"x": x})[0], x[:, order])
    x, w = (np.random.default_rng(rows).integers(-511, 512, (rows, 64)) for rows in (40, 64))
    assert np.array_equal(product_session(40, np.float32(w)).run(None, {"x": np.float32(x)})[0], x @ w)


@pytest.mark.parametrize("depth", [40, 1100])
def test_infinities_and_nans_spread_as_in_a_direct_sum(depth):
    x, w = normal(40, depth), normal(depth, 40)
    x[3, 5], x[20, -1], x[39, 0], w[7, 33], w[5, 2] = np.inf, -np.inf, np.nan, np.inf, 0
    x[30, 9] = np.finfo(np.float32).max / 8
    (y,) = product_session(40, w).run(None, {"x": x})
    with np.errstate(invalid="ignore"):
        want = (np.float64(x)[:, :, None] * w).sum(1)
    assert np.isinf(want).sum() > 100
    np.testing.assert_allclose(y, want, rtol=1e-5, atol=1e-4)


def test_exact_and_small_products_stay_on_the_vector_units():
    def uses_amx(rows, **options):
        model = parse(f"g (float[{rows}, 256] x) => (y) {{ y = MatMul(x, w) }}", w=normal(256, 256))
        return "tdpbf16ps" in burnish.compile(model, target=WITH_AMX, **options).get_lib().get_source("asm")

    assert (uses_amx(128), uses_amx(128, exact=True), uses_amx(4)) == (True, False, False)


def test_amx_for_bfloat16_is_enough_for_that_precision():
    x, w = normal(128, 256), normal(256, 256)
    model = parse("g (float[128, 256] x) => (y) { y = MatMul(x, w) }", w=w)
    compiled = burnish.compile(model, target=WITH_AMX, precision="bf16")
    assert "tdpbf16ps" in compiled.get_lib().get_source("asm")
    if HAS_AMX:
        a, b = (each.astype(ml_dtypes.bfloat16).astype(np.float64) for each in (x, w))
        assert_same(compiled.session().run(None, {"x": x}), [np.float32(a @ b)], tolerance=2e-6)
