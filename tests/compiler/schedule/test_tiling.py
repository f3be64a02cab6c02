"""Chains of stages, cut into tiles in every way, against onnxruntime and between guard pages."""

import numpy as np
import pytest
from guarded import check_working_memory, run_guarded, scheduled_as
from models import assert_same, normal, parse, reference

import burnish
from burnish.compiler.ir.index import nominal
from burnish.compiler.schedule.plans import default_plan
from burnish.model import manifest_of


def attention(shape, mask="masked = Add(scaled, mask)"):
    heads = f"float[{shape}, 3, 16]"
    text = f"""g ({heads} q, {heads} k, {heads} v, float[1, {shape.split()[1]}] mask)
        => (y) <float root = {{4}}, float low = {{-1e9}}, float zero = {{0}}> {{
        qt = Transpose<perm=[0, 2, 1, 3]>(q)  kt = Transpose<perm=[0, 2, 3, 1]>(k)  vt = Transpose<perm=[0, 2, 1, 3]>(v)
        scores = MatMul(qt, kt)  scaled = Div(scores, root)  {mask}  p = Softmax(masked)
        mixed = MatMul(p, vt)  y = Transpose<perm=[0, 2, 1, 3]>(mixed) }}"""
    return parse(text)


def attention_feeds(batch, length):
    return {name: normal(batch, length, 3, 16, seed=n) for n, name in enumerate("qkv")} | {"mask": normal(1, length)}


def bottleneck(shape, window):
    text = f"""g (float[{shape}] x) => (y) {{
        wide = Conv(x, w1)  r = Relu(wide)  d = Conv<group=24, {window}>(r, w2)  s = Relu(d)  y = Conv(s, w3) }}"""
    return parse(text, w1=normal(24, 5, 1, 1), w2=normal(24, 1, 3, 3), w3=normal(7, 24, 1, 1))


def check(model, feeds, axes, rows, stages):
    plans = []
    got = run_guarded(model, feeds, scheduled_as({"tile_axes": axes, "tile_rows": rows}, plans))
    assert_same(got, reference(model, feeds))
    assert [(len(plan.stages), plan.values["tile_axes"]) for plan in plans if plan.tiles] == [(stages, axes)]


@pytest.mark.parametrize(("axes", "rows"), [(1, 1), (2, 2), (3, 1), (3, 8)])
@pytest.mark.parametrize("shape", ["2, 19", "b, n"])
def test_attention(shape, axes, rows):
    check(attention(shape), attention_feeds(2, 19), axes, rows, 3)


@pytest.mark.parametrize(
    "mask",
    [
        "hidden = Less(mask, zero)  masked = Where(hidden, low, scaled)",
        "causal = Trilu<upper=0>(scaled)  masked = Tanh(causal)",
    ],
)
def test_attention_with_other_masks(mask):
    check(attention("2, 19", mask), attention_feeds(2, 19), 3, 4, 3)


@pytest.mark.parametrize(
    "window", ["pads=[1, 1, 1, 1]", "pads=[0, 0, 1, 1], strides=[2, 2]", "pads=[2, 2, 2, 2], dilations=[2, 2]"]
)
@pytest.mark.parametrize(("shape", "rows"), [("2, 5, 13, 11", 1), ("2, 5, 13, 11", 4), ("n, 5, h, w", 3)])
def test_expand_depthwise_and_project(shape, rows, window):
    check(bottleneck(shape, window), {"x": normal(2, 5, 13, 11)}, 2, rows, 3)


def test_convolution_and_pooling():
    text = "g (float[1, 3, 21, 17] x) => (y) { c = Conv(x, w)  y = MaxPool<kernel_shape=[3, 3], strides=[2, 2]>(c) }"
    check(parse(text, w=normal(16, 3, 2, 2)), {"x": normal(1, 3, 21, 17)}, 1, 2, 2)


@pytest.mark.parametrize("pad", [0, 1])
def test_a_window_that_slides_across_two_axes_of_the_stage_before(pad):
    """The height is split in two, as upsampling does, and a tile of the inner part would lack the rows around it."""
    text = f"""g (float[6, 4, 40] x, float[6, 1, 40] z) => (y) <int64[4] image = {{1, 1, 24, 40}}> {{
        a = Add(x, z)  t = Tanh(a)  r = Reshape(t, image)
        y = AveragePool<kernel_shape=[3, 3], pads=[{pad}, {pad}, {pad}, {pad}], count_include_pad=1>(r) }}"""
    model, feeds = parse(text), {"x": normal(6, 4, 40), "z": normal(6, 1, 40)}
    assert_same(run_guarded(model, feeds, scheduled_as({"tile_axes": 2}, [])), reference(model, feeds))


@pytest.mark.parametrize("axes", [1, 2])
def test_winograd(axes):
    model = parse("g (float[1, 64, 18, 15] x) => (y) { y = Conv(x, w) }", w=normal(64, 64, 3, 3) / 24)
    check(model, {"x": normal(1, 64, 18, 15)}, axes, 3, 3)


@pytest.mark.parametrize("axes", [0, 2])
def test_working_memory_is_not_overrun(axes):
    conv = parse("g (float[n, 19, h, w] x) => (y) { y = Conv<pads=[1, 1, 1, 1]>(x, k) }", k=normal(21, 19, 3, 3))
    product = parse("g (float[49, 258] x) => (y) { y = MatMul(x, w) }", w=normal(258, 262))
    for model, feeds in [
        (attention("b, n"), attention_feeds(2, 19)),
        (bottleneck("2, 5, 13, 11", "pads=[1, 1, 1, 1]"), {"x": normal(2, 5, 13, 11)}),
        (conv, {"x": normal(2, 19, 7, 9)}),
        (product, {"x": normal(49, 258)}),
    ]:
        decisions = {"tile_axes": axes, "tile_rows": 3, "winograd": 4, "strassen": 1}
        check_working_memory(model, feeds, scheduled_as(decisions, []))


@pytest.mark.parametrize("length", [50, 64])
def test_a_free_batch_of_one_has_work_for_every_thread(length):
    for task in burnish.tuning.extract_tasks(attention(f"b, {length}"), threads=2):
        tiles = default_plan(task.workload.kernel, task.workload.target).tiles
        assert nominal(tiles.task.extent, unknown=1) >= 6


@pytest.mark.parametrize("name", ["p0", "p1", "p2"])
def test_a_dimension_may_be_named_like_a_tiles_symbol(name):
    text = f"g (float[1, 8, h, {name}] x) => (y) {{ a = Conv<pads=[1, 2, 1, 1]>(x, w)  y = Conv(a, v) }}"
    model, feeds = parse(text, w=normal(8, 8, 2, 3), v=normal(8, 8, 1, 1)), {"x": normal(1, 8, 9, 7)}
    assert_same(burnish.compile(model).session().run(None, feeds), reference(model, feeds))


def test_attention_of_any_length_is_tiled_by_default():
    compiled = burnish.compile(attention("b, n"))
    assert [kernel.schedule["tile_axes"] for kernel in manifest_of(compiled).kernels] == [3]
    for shape in [(1, 1), (0, 5), (3, 0), (2, 150)]:
        feeds = attention_feeds(*shape)
        assert_same(
            compiled.session().run(None, feeds), reference(attention("b, n"), feeds) if all(shape) else [feeds["q"]]
        )


def test_a_bad_index_within_a_tile_is_reported():
    text = """g (float[512, 64] x, int64[512] ids) => (y) {
        p = Softmax(x)  m = MatMul(p, w)  g = Gather(t, ids)  y = Add(m, g) }"""
    model, ids = parse(text, w=normal(64, 16), t=normal(9, 16)), np.zeros(512, np.int64)
    compiled = burnish.compile(model)
    assert [kernel.schedule["tile_axes"] for kernel in manifest_of(compiled).kernels] == [1]
    ids[400] = 9
    with pytest.raises(burnish.RunError, match="9 on an axis of 9"):
        compiled.session().run(None, {"x": normal(512, 64), "ids": ids})
