"""float16 and bfloat16: conversions on every CPU, and what tests see of an overflow."""

import ctypes
import subprocess

import ml_dtypes
import numpy as np
import onnx
import pytest
from models import normal, parse

import burnish
from burnish.target import PRESETS, runs_here

TARGETS = [name for name, target in PRESETS.items() if runs_here(target)]


def run(text, *arrays, **options):
    compiled = burnish.compile(parse(text), **options)
    return compiled.session().run(None, {info.name: x for info, x in zip(compiled.inputs, arrays, strict=True)})


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "code"), [(np.float16, 10), (ml_dtypes.bfloat16, 16)])
def test_conversions_round_to_nearest_even(dtype, code, target):
    bits = np.random.default_rng(0).integers(0, 2**32, 50_000, np.uint32)
    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    edges = np.float32([65504, 65519.996, 65520, 2**-24, 2**-25, 1.0001 * 2**-25, 2**-14 - 2**-25, np.inf, -0.0])
    x = np.concatenate([bits, bits & 0xFFFF8000, bits & 0xFFFFF000, edges.view(np.uint32)]).view(np.float32)
    text = f"g (float[n] x, {dtype.__name__}[m] h) => (a, b) {{ a = Cast<to={code}>(x) b = Cast<to=1>(h) }}"
    narrow, wide = run(text, x, halves, target=target)
    with np.errstate(all="ignore"):
        for got, want in ((narrow, x.astype(dtype)), (wide, halves.astype(np.float32))):
            assert got.dtype == want.dtype
            np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
            assert got[~np.isnan(got)].tobytes() == want[~np.isnan(want)].tobytes()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.sampled(every=2)
def test_kernels_call_nothing_but_the_maths_library(target, tmp_path):
    types = {"float16": 10, "bfloat16": 16, "float": 1, "double": 11, "int8": 3, "int64": 7, "uint64": 13, "bool": 9}
    casts = {f"{a}_{b}": f"Cast<to={code}>({a}_)" for a in types for b, code in types.items() if "16" in a + b}
    casts |= {"chosen": "Where(bool_, float16_, float16_)", "rounded": "Round(float16_)"}
    body = " ".join(f"{name} = {value}" for name, value in casts.items())
    model = parse(f"g ({', '.join(f'{a}[19] {a}_' for a in types)}) => ({', '.join(casts)}) {{ {body} }}")
    listed = []

    def list_undefined(output, objects):
        kernels = (path for path in objects if "kernel" in path.rpartition("/")[2])
        listed.append(subprocess.run(["nm", "-uPA", *kernels], check=True, capture_output=True, text=True).stdout)
        with open(output, "w") as file:
            file.write("done")

    burnish.compile(model, target=target).export_library(tmp_path / "model.so", list_undefined)
    called = [line.split()[1] for line in listed[0].splitlines()]
    assert [name for name in called if not hasattr(ctypes.CDLL("libm.so.6"), name)] == []


# The product of the factors is finite in float32, and rounds to infinity.
@pytest.mark.parametrize(("dtype", "factors"), [(np.float16, (300, 300)), (ml_dtypes.bfloat16, (181 << 56, 181 << 57))])
@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("y = IsInf(p)", lambda p, x: np.isinf(p)),
        ("t = Transpose(p)  h = Mul(t, small)  y = IsInf(h)", lambda p, x: np.isinf(p)),
        ("d = Sub(p, p)  y = IsNaN(d)", lambda p, x: np.isnan(p - p)),
        ("q = Add(p, p)  y = Equal(p, q)", lambda p, x: p == p + p),
        ("q = Add(p, x)  y = Greater(q, p)", lambda p, x: p + x > p),
        ("q = Add(p, p)  y = LessOrEqual(q, p)", lambda p, x: p + p <= p),
    ],
)
def test_tests_see_an_overflow(dtype, factors, test, expected):
    x, z = (np.array([1, float(factor), -2, 3], dtype) for factor in factors)
    text = (
        f"g ({dtype.__name__}[4] x, {dtype.__name__}[4] z, {dtype.__name__} small) => (y) {{ p = Mul(x, z)  {test} }}"
    )
    with np.errstate(all="ignore"):
        assert np.isinf(x * z)[1] and np.isfinite(x.astype(np.float32) * z.astype(np.float32))[1]
        np.testing.assert_array_equal(run(text, x, z, np.array(2**-10, dtype))[0], expected(x * z, x))


@pytest.mark.parametrize(
    "test",
    [
        "y = If<then_branch=a() => (t) { t = IsNaN(d) }, else_branch=b() => (e) { e = IsInf(d) }>(flag)",
        "y = Scan<num_scan_inputs=1, body=b(element) => (t) { t = IsNaN(element) }>(d)",
        "y = local.Test(d)",
    ],
)
def test_so_do_tests_in_subgraphs_and_functions(test):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 20, "local": 1]>
        g (float16[2] x, bool flag) => (y) {{ p = Mul(x, x)  d = Sub(p, p)  {test} }}
        <domain: "local", opset_import: ["": 20]> Test (v) => (w) {{ w = IsNaN(v) }}""")
    (got,) = burnish.compile(model).session().run(None, {"x": np.float16([1, 300]), "flag": np.array(True)})
    assert got.tolist() == [False, True]


def test_a_comparison_after_a_product_leaves_the_earlier_layers_in_float32():
    text = "g (float16[2, 8] x) => (m, y) { s = Mul(x, x)  r = Sqrt(s)  m = MatMul(r, w)  y = Greater(m, m) }"
    x, w = np.float16(normal(2, 8) * 1000), np.eye(8, dtype=np.float16)
    product, _ = burnish.compile(parse(text, w=w)).session().run(None, {"x": x})
    np.testing.assert_array_equal(product, np.abs(x))
