"""Quantised operators, exactly, against numpy's 64-bit integers. onnxruntime's 8-bit kernels may saturate."""

import numpy as np
import pytest
from guarded import random_scheduler, run_guarded
from models import assert_same, build, check, normal, parse, reference
from onnx.helper import make_node

import burnish

TYPES = [("uint8", "int8"), ("uint8", "uint8"), ("int8", "int8")]


def integers(dtype, *shape):
    """A third of them are extremes."""
    random, info = np.random.default_rng([len(dtype), *shape]), np.iinfo(dtype)
    return np.asarray(np.clip(random.integers(info.min - 64, info.max + 64, shape), info.min, info.max), dtype)


def run(op_type, arguments, fed=("x",), scheduler=None, **attributes):
    feeds = {name: arguments[name] for name in fed}
    weights = {name: array for name, array in arguments.items() if name not in fed}
    model = build([make_node(op_type, list(arguments), ["y"], **attributes)], feeds, ["y"], weights, opset=21)
    return run_guarded(model, feeds, **({"scheduler": scheduler} if scheduler else {}))[0]


def convolved(x, w, groups):
    """With one pixel of padding and a stride of 2."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), w.shape[2:], (2, 3))
    parts = zip(np.split(windows[:, :, ::2, ::2], groups, axis=1), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("nchwij,ocij->nohw", a, b) for a, b in parts], axis=1)


def requantised(sums, scale, zero):
    info = np.iinfo(zero.dtype)
    return np.clip(np.rint(sums.astype(np.float32) * scale) + zero, info.min, info.max).astype(zero.dtype)


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.sampled(every=3)
def test_integer_products_are_exact(seed):
    (a, b), (m, k, n) = TYPES[seed % 3], [(1, 1, 1), (7, 33, 19), (13, 512, 40)][seed // 3]
    arguments = {"x": integers(a, 2, m, k), "w": integers(b, k, n), "xz": integers(a, m), "wz": integers(b, n)}
    want = (arguments["x"] - np.int64(arguments["xz"])[:, None]) @ (arguments["w"] - np.int64(arguments["wz"]))
    assert_same([run("MatMulInteger", arguments)], [want.astype(np.int32)])
    assert_same([run("MatMulInteger", arguments, ("x", "w", "xz"), random_scheduler(seed))], [want.astype(np.int32)])


@pytest.mark.parametrize(("types", "channels", "groups"), [(TYPES[0], 3, 1), (TYPES[1], 12, 2), (TYPES[2], 6, 6)])
def test_quantised_convolutions_are_exact(types, channels, groups):
    a, b = types
    x, w, x_zero, w_zero = (
        integers(a, 1, channels, 7, 9),
        integers(b, 18, channels // groups, 3, 3),
        integers(a),
        integers(b, 18),
    )
    sums = convolved(x - np.int64(x_zero), w - np.int64(w_zero)[:, None, None, None], groups)
    window = {"pads": [1] * 4, "strides": [2, 2], "group": groups}
    assert_same([run("ConvInteger", {"x": x, "w": w, "xz": x_zero, "wz": w_zero}, **window)], [sums.astype(np.int32)])

    scales, bias = np.float32(2.0) ** -(np.arange(18, dtype=np.float32) % 3 + 7), np.arange(18, dtype=np.int32) * 99
    arguments = {"x": x, "xs": np.float32(0.5), "xz": x_zero, "w": w, "ws": scales, "wz": w_zero}
    arguments |= {"ys": np.float32(2), "yz": x_zero, "b": bias}
    want = requantised(sums + bias[:, None, None], scales[:, None, None] / 4, x_zero)
    assert_same([run("QLinearConv", arguments, **window)], [want])


def test_the_linear_product_is_exact():
    x, w, zero = integers("uint8", 5, 31), integers("int8", 31, 9), np.array(120, np.uint8)
    arguments = {"x": x, "xs": np.float32(0.25), "xz": zero, "w": w, "ws": np.float32(0.125), "wz": np.int8(3)}
    want = requantised((x - np.int64(120)) @ (w - np.int64(3)), np.float32(1 / 1024), zero)
    assert_same([run("QLinearMatMul", arguments | {"ys": np.float32(32), "yz": zero})], [want])


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
@pytest.mark.parametrize(
    ("shape", "attributes"), [((), {}), ((11,), {"axis": -1}), ((5, 3), {"axis": 1, "block_size": 4})]
)
def test_quantising_and_back_matches_onnxruntime(dtype, shape, attributes):
    nodes = [
        make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"], **attributes),
        make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"], **attributes),
    ]
    feeds = {"x": np.rint(normal(5, 11) * 200) / 4}  # many ties, and some values that saturate
    weights = {
        "scale": np.float32(2.0 ** -(integers("uint8", *shape) % 3).astype(int)),
        "zero": integers(dtype, *shape),
    }
    model = build(nodes, feeds, ["q", "y"], weights, opset=21)
    assert_same(run_guarded(model, feeds), reference(model, feeds), tolerance=0)


@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 0), ("uint8", 142), ("int8", -128), ("int8", 5)])
def test_requantising_in_one_kernel_gives_the_bits_of_the_definition(dtype, zero):
    text = """g (float[n] x) => (y, r) {
        q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)  h = Neg(x)  r = QuantizeLinear(h, s, z) }"""
    x = np.float32([*np.arange(-1100, 1100) / 16, -0.0, -1e-30, np.inf, -np.inf])  # with ties, and beyond both ends
    info, scale = np.iinfo(dtype), np.float32(0.25)
    q, r = (np.clip(np.rint(each / scale) + zero, info.min, info.max).astype(dtype) for each in (x, -x))
    y, got_r = burnish.compile(parse(text, s=scale, z=np.array(zero, dtype))).session().run(None, {"x": x})
    assert y.tobytes() == (np.float32(np.int16(q) - zero) * scale).tobytes() and got_r.tobytes() == r.tobytes()


@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 131), ("int16", -7)])
def test_quantising_rounds_as_a_division_does_around_every_step(dtype, zero):
    """A product with the reciprocal would not. The hardest scales for that have all or none of their bits set."""
    ends = np.nextafter(np.float32([1, 2, 2.0**-60, 2.0**60]), np.float32(1.5))
    scales = np.float32([*ends, 3e-39, 1e33, *np.exp(normal(24) * 4)])
    info = np.iinfo(dtype)
    ties = np.float32((np.arange(info.min - 2, info.max + 2) - zero + 0.5) * np.float64(scales)[:, None])
    near = (ties.view(np.int32)[..., None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32).reshape(len(scales), -1)
    x = np.concatenate([near, np.tile(np.float32([np.inf, -np.inf, 3e38, -3e38]), (len(scales), 1))], axis=1)
    nodes = [make_node("QuantizeLinear", [f"x{n}", f"s{n}", "zero"], [f"y{n}"]) for n in range(len(scales))]
    feeds = {f"x{n}": row for n, row in enumerate(x)}
    weights = {f"s{n}": scale for n, scale in enumerate(scales)} | {"zero": np.array(zero, dtype)}
    model = build(nodes, feeds, [node.output[0] for node in nodes], weights, opset=21)
    with np.errstate(over="ignore"):
        want = np.clip(np.rint(x / scales[:, None]) + zero, info.min, info.max).astype(dtype)
    assert_same(burnish.compile(model).session().run(None, feeds), list(want))


def test_dynamic_quantisation_matches_onnxruntime():
    session = burnish.compile(
        model := parse("g (float[n, 37] x) => (y, s, z) { y, s, z = DynamicQuantizeLinear(x) }")
    ).session()
    for x in (normal(9, 37), np.abs(normal(1, 37)), -np.abs(normal(2, 37)), np.zeros((3, 37), np.float32)):
        assert_same(session.run(None, {"x": x}), reference(model, {"x": x}), tolerance=0)


@pytest.mark.parametrize(
    ("node", "x", "w", "axis"),
    [
        ("MatMul(a, b)", (2, 5, 32), (32, 24), 1),
        ("Gemm<transB=1>(a, b, bias)", (5, 32), (24, 32), 0),
        ("Conv<pads=[1, 1, 1, 1]>(a, b, bias)", (1, 8, 5, 6), (24, 8, 3, 3), 0),
        ("MatMul(a, b)", (5, 24), (24, 8), 0),  # a scale for each step of the sum: not an integer product
    ],
)
def test_the_qdq_form_contracts_integers(node, x, w, axis):
    text = f"""g (float{list(x)} x) => (y) <float s = {{0.03125}}, uint8 z = {{128}}> {{
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  b = DequantizeLinear<axis={axis}>(w, scales)
        y = {node} }}"""
    model = parse(text, w=integers("int8", *w), scales=np.abs(normal(24)) / 99, bias=normal(24))
    assert ("dot_" in check(model, {"x": normal(*x)}).get_lib().get_source()) == (w != (24, 8))
