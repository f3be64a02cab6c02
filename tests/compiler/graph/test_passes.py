"""What the passes are for: the kernels that come out, and the memory that they need."""

from collections import Counter

import numpy as np
import pytest
from models import build, check, convnet, encoder, normal, parse, tokens
from onnx.helper import make_node

import burnish
from burnish.compiler.graph.families import contraction_operands, unconverted
from burnish.compiler.ir.index import nominal, stride
from burnish.compiler.pipeline import Compilation, plan, run_passes
from burnish.options import Options


def planned(model, **options):
    return plan(model, Options(**options))


def slot_bytes(model):
    return run_passes(model, Compilation(Options()), "import", "memory")[0].slot_bytes


def families(model, **options):
    return [stage.family for call in planned(model, **options).calls for stage in call.kernel.stages]


@pytest.mark.parametrize("dims", [{}, {"batch": 2, "length": 9}])
def test_views_and_shape_arithmetic_cost_no_kernel(dims):
    assert Counter(families(encoder(), dims=dims)) == {"map": 2, "contraction": 6, "row": 2}


def test_equal_work_is_one_kernel():
    program = planned(encoder())
    assert len(program.calls) - len(program.kernels) == 2  # the three projections


def test_convolutions_take_their_epilogues_and_run_channels_last():
    program = planned(convnet())
    assert families(convnet()) == ["map", "contraction", "window", "window", "contraction", "window", "contraction"]
    for stage in [stage for call in program.calls for stage in call.kernel.stages][1:5]:
        assert (stage.axes[-1].extent, stride(stage.index[0], stage.axes[-1])) == (16, 1)


def test_a_norm_spelt_out_is_one_row_kernel():
    text = """g (float[5, 33] x) => (y) <float two = {2}, float small = {1e-5}> {
        mean = ReduceMean<axes=[-1]>(x)  d = Sub(x, mean)  square = Pow(d, two)  var = ReduceMean<axes=[-1]>(square)
        safe = Add(var, small)  deviation = Sqrt(safe)  y = Div(d, deviation) }"""
    assert families(parse(text, opset=11)) == ["row"]
    check(parse(text, opset=11), {"x": normal(5, 33) + 10})


def test_a_norm_of_gathered_rows_runs_along_them():
    text = "g (int64[9] ids) => (y) { x = Gather(table, ids) y = LayerNormalization(x, gain) }"
    assert families(parse(text, table=normal(50, 32), gain=normal(32))) == ["row"]


def test_producers_write_straight_into_a_concat():
    text = "g (float[9, 8] x) => (y) { a = MatMul(x, u) b = MatMul(x, v) r = Relu(b) y = Concat<axis=1>(a, r) }"
    model = parse(text, u=normal(8, 5), v=normal(8, 20))
    assert families(model) == ["contraction", "contraction"]
    assert not slot_bytes(model)
    check(model, {"x": normal(9, 8)})


def test_a_map_is_not_recomputed_at_each_step_of_a_reduction():
    model = parse("g (float[9, 8] x) => (y) { e = Erf(x) y = MatMul(e, w) }", w=normal(8, 20))
    assert families(model) == ["map", "contraction"]


def test_constants_fold_but_a_broadcast_does_not_swell_the_library():
    text = """g (float[1000, 1000] x) => (y) <int64[2] shape = {1000, 1000}> {
        t = Transpose(w)  e = Exp(t)  wide = Expand(e, shape)  y = Add(x, wide) }"""
    compiled = check(parse(text, w=normal(1000, 1)), {"x": normal(1000, 1000)})
    (stored,) = compiled.get_params().values()
    np.testing.assert_allclose(stored.ravel(), np.exp(normal(1000, 1)).ravel(), rtol=1e-6)


def test_the_arena_reuses_memory():
    nodes = [make_node("MatMul", [f"t{n}", "w"], [f"t{n + 1}"]) for n in range(20)]
    sizes = slot_bytes(build(nodes, {"t0": normal(8, 16)}, ["t20"], {"w": normal(16, 16)}))
    assert list(sizes) == [8 * 16 * 4] * 2


def test_a_long_chain_needs_no_deep_recursion():
    nodes = [make_node("Sub" if n % 2 else "Add", [f"t{n}", f"c{n % 2}"], [f"t{n + 1}"]) for n in range(3000)]
    x = np.arange(11, dtype=np.float32)
    model = build(nodes, {"t0": x}, ["t3000"], {"c0": np.float32(3), "c1": np.float32(2)})
    np.testing.assert_array_equal(burnish.compile(model).session().run(None, {"t0": x})[0], x + 1500)


def test_views_that_never_simplify_do_not_grow_without_bound():
    x, nodes, weights = normal(6, 35), [], {"a": np.int64([10, 21]), "b": np.int64([14, 15]), "c": np.int64([6, 35])}
    for n in range(45):
        nodes += [
            make_node("Reshape", [f"t{n}", "abc"[n % 3]], [f"r{n}"]),
            make_node("Transpose", [f"r{n}"], [f"t{n + 1}"]),
        ]
    check(build(nodes, {"t0": x}, ["t45"], weights), {"t0": x})


def test_one_library_serves_every_batch_and_length():
    check(encoder(), *(tokens(b, n) for b, n in [(1, 1), (3, 7), (1, 64), (2, 37), (5, 2), (1, 16), (1, 5)]))


def test_one_library_serves_every_image_size():
    sizes = [(1, 3, 1, 1), (2, 3, 19, 8), (1, 3, 32, 33), (3, 3, 5, 2)]
    check(convnet("n, 3, height, width"), *({"x": normal(*size)} for size in sizes))


def stages_of(model):
    return [stage for call in planned(model).calls for stage in call.kernel.stages]


def depth_stride(stage):
    """Of a contraction's first operand."""
    a = unconverted(contraction_operands(stage)[0])
    return stride(a.indices[0], stage.inner_axes[-1])


@pytest.mark.parametrize("factor", [2, 8])
def test_a_bilinear_resize_keeps_channels_innermost(factor):
    text = """g (float[1, 4, 6, 7] x) => (y) {
        c = Conv(x, v)  r = Resize<mode="linear">(c, "", scales)  y = Conv(r, w) }"""
    model = parse(text, v=normal(24, 4, 1, 1), w=normal(8, 24, 1, 1), scales=np.float32([1, 1, factor, factor]))
    assert depth_stride(stages_of(model)[-1]) == 1
    check(model, {"x": normal(1, 4, 6, 7)})


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize("sides", ["9, 12", "h, w"])
def test_a_convolution_reads_a_copy_of_its_padded_input_and_not_of_every_window(mode, sides):
    text = f"""g (float[1, 40, {sides}] x) => (y) <int64[8] pads = {{0, 0, 1, 2, 0, 0, 1, 2}}> {{
        p = Pad<mode="{mode}">(x, pads)  y = Conv(p, w) }}"""
    model = parse(text, w=normal(16, 40, 3, 3))
    padding, convolution = stages_of(model)
    assert (len(padding.axes), len(convolution.inner_axes)) == (3, 3)
    check(model, {"x": normal(1, 40, 9, 12)})


def test_a_map_stores_the_depth_of_its_product_innermost_if_its_steps_would_conflict():
    text = """g (float[n, 72, 256] x) => (y) { r = Relu(x)  t = Transpose<perm=[0, 2, 1]>(r)  y = MatMul(t, w) }"""
    model = parse(text, w=normal(72, 70))
    _, product = stages_of(model)
    assert depth_stride(product) == 1
    check(model, {"x": normal(2, 72, 256)})


def test_a_transposed_copy_of_bytes_stays_bytes():
    model = parse("g (uint8[1, 64, 32, 32] x) => (y) { y = ConvInteger(x, w) }", w=np.int8(normal(64, 64, 1, 1) * 9))
    copy, product = stages_of(model)
    assert (copy.output.dtype, depth_stride(product)) == (np.uint8, 1)
    check(model, {"x": np.uint8(abs(normal(1, 64, 32, 32)) * 40)})


@pytest.mark.parametrize("length", [1000, "t"])
def test_values_for_each_channel_are_not_repeated_along_long_rows(length):
    assert families(parse(f"g (float[n, 64, {length}] x) => (y) {{ y = Mul(x, s) }}", s=normal(64, 1))) == ["map"]


@pytest.mark.parametrize(("side", "expected"), [(16, 1), (15, 225)])
def test_an_input_is_transposed_for_its_product_if_its_steps_would_conflict(side, expected):
    model = parse(f"g (float[1, 64, {side}, {side}] x) => (y) {{ y = Conv(x, w) }}", w=normal(64, 64, 1, 1))
    assert depth_stride(stages_of(model)[-1]) == expected
    check(model, {"x": normal(1, 64, side, side)})


@pytest.mark.parametrize("operation", ["MatMul", "MatMulInteger"])
def test_a_large_product_of_constants_is_folded(operation):
    a, b = normal(2, 256, 300), normal(300, 256)
    if operation == "MatMulInteger":
        a, b = np.uint8(abs(a) * 40), np.int8(b * 20)
    text = f"g (float[2, 256, 256] x) => (y) {{ p = {operation}(a, b)  f = Cast<to=1>(p)  y = Add(x, f) }}"
    model = parse(text, a=a, b=b)
    assert families(model) == ["map"]
    (got,) = burnish.compile(model).session().run(None, {"x": np.zeros((2, 256, 256), np.float32)})
    np.testing.assert_allclose(got, np.float64(a) @ np.float64(b), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    ("sides", "attributes", "products"),
    [
        ("10, 10", "dilations=[12, 12], pads=[12, 12, 12, 12]", 1),
        ("13, 9", "dilations=[8, 9], pads=[8, 9, 8, 9]", 3),
        ("14, 20", "dilations=[9, 12], pads=[20, 3, 1, 14]", 4),
    ],
)
def test_a_widely_dilated_convolution_leaves_out_the_padding(sides, attributes, products):
    text = f"g (float[2, 5, {sides}] x) => (y) {{ y = Conv<{attributes}>(x, w, b) }}"
    model = parse(text, w=normal(7, 5, 3, 3), b=normal(7))
    assert [len(stage.inner_axes) for stage in stages_of(model) if stage.family == "contraction"] == [1] * products
    check(model, {"x": normal(2, 5, *map(int, sides.split(",")))})


@pytest.mark.parametrize(("dilation", "products"), [(12, 1), (24, 9)])
def test_a_free_image_is_taken_to_be_large_for_a_dilated_convolution(dilation, products):
    text = f"""g (float[1, 5, h, w] x) => (y) {{
        p = MaxPool<kernel_shape=[1, 1], strides=[16, 16]>(x)
        y = Conv<dilations={[dilation] * 2}, pads={[dilation] * 4}>(p, w) }}"""
    model = parse(text, w=normal(7, 5, 3, 3))
    assert families(model).count("contraction") == products
    check(model, *({"x": normal(1, 5, *size)} for size in [(1, 1), (384, 400), (800, 500)]))


@pytest.mark.parametrize("sides", ["9, 11", "h, w"])
def test_a_group_norm_runs_along_all_channels_and_stores_no_differences(sides):
    text = f"""g (float[1, 3, {sides}] x) => (y) <int64[3] groups = {{0, 8, -1}}> {{
        c = Conv(x, v)  shape = Shape(c)  g = Reshape(c, groups)  n = InstanceNormalization(g, ones, zeros)
        r = Reshape(n, shape)  s = Mul(r, scale)  a = Relu(s)  y = Conv(a, w) }}"""
    weights = {"v": normal(40, 3, 1, 1), "w": normal(8, 40, 1, 1), "scale": normal(40, 1, 1)}
    model = parse(text, ones=np.ones(8, np.float32), zeros=np.zeros(8, np.float32), **weights)
    large_maps = [each for each in stages_of(model) if each.family == "map" and nominal(each.output.size) > 40]
    assert [each.axes[-1].extent for each in large_maps] == [40]
    check(model, {"x": normal(1, 3, 9, 11)})


@pytest.mark.parametrize(("taps", "columns"), [(1, 12), (3, 48)])
def test_a_pixel_shuffle_leaves_its_convolution_long_vectors(taps, columns):
    text = 'g (float[1, 16, 9, 9] x) => (y) { c = Conv(x, w)  y = DepthToSpace<blocksize=2, mode="CRD">(c) }'
    model = parse(text, w=normal(48, 16, taps, taps))
    assert [each.axes[-1].extent for each in stages_of(model) if each.family == "contraction"] == [columns]
    check(model, {"x": normal(1, 16, 9, 9)})
