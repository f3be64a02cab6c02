"""Weights of a few bits, and narrow weights in general: their results, and that they stay narrow."""

import ml_dtypes
import numpy as np
import pytest
from contrib_nodes import contrib_model
from cross import CROSS_GCC, QEMU, build_example, emulated, printed, run_example
from guarded import random_scheduler, run_guarded, scheduled_as
from models import assert_same, check, normal, parse, reference
from onnx.helper import make_node
from onnx.numpy_helper import from_array

import burnish
from burnish.compiler.pipeline import plan
from burnish.options import Options
from burnish.target import find_target, runs_here


def integers(below, *shape):
    return np.random.default_rng([below, *shape]).integers(0, below, shape).astype(np.uint8)


def packed(codes, bits):
    fields = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % (8 // bits))])
    fields = fields.reshape(*codes.shape[:-1], -1, 8 // bits)
    return (fields << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)


def low_bit_product(rows, depth, columns, bits=4, block=32, zeros=None, level=0, **more):
    """A model of one MatMulNBits with a bias, and the float weights and the bias that it stands for."""
    blocks = -(-depth // block)
    codes, points = integers(2**bits, columns, blocks, block), np.full((columns, blocks), 2 ** (bits - 1))
    weights = {"b": packed(codes, bits), "scales": normal(columns, blocks) / 2**bits, "bias": normal(columns), **more}
    if zeros:
        points = integers(2**bits, columns, blocks) if zeros == "packed" else normal(columns, blocks) + 2 ** (bits - 1)
        weights["zeros"] = packed(points, bits) if zeros == "packed" else points
    names = ["x", *(name if name in weights else "" for name in ("b", "scales", "zeros", "groups", "bias"))]
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    node = make_node("MatMulNBits", names, ["y"], domain="com.microsoft", **attributes)
    of_step = more.get("groups", np.arange(depth) // block)
    matrix = (np.float64(codes.reshape(columns, -1)[:, :depth]) - points[:, of_step]) * weights["scales"][:, of_step]
    return contrib_model([node], {"x": ("float32", [*rows, depth])}, weights), matrix.T, weights["bias"]


def quantised_runs(x, run):
    """What is left of each run of activations as int8 with a scale."""
    runs = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % run)]).reshape(*x.shape[:-1], -1, run)
    largest = np.abs(runs).max(-1, keepdims=True)
    with np.errstate(all="ignore"):
        kept = np.nan_to_num(np.rint(runs * (np.float32(127) / largest))) * np.float64(largest) / 127
    return kept.reshape(*x.shape[:-1], -1)[..., : x.shape[-1]]


FORMATS = [
    (4, 32, None, 96, 32),
    (4, 16, "packed", 40, 19),
    (4, 128, "float", 300, 48),
    (2, 32, "packed", 160, 16),
    (2, 16, None, 16, 1),
    (8, 32, None, 64, 35),
    (8, 256, "packed", 257, 16),
]


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(("bits", "block", "zeros", "depth", "columns"), FORMATS)
@pytest.mark.sampled(every=3)
def test_low_bit_products(bits, block, zeros, depth, columns, level):
    model, matrix, bias = low_bit_product([2, "m"], depth, columns, bits, block, zeros, level)
    x = normal(2, 7, depth)
    x[0, 3] = 0
    want = np.float32((quantised_runs(x, min(block, 32)) if level else x) @ matrix + bias)
    assert_same(run_guarded(model, {"x": x}), [want], tolerance=3e-6)
    if bits == 4 or zeros is None:  # the definition above is onnxruntime's, but for its own quantising of `x`
        assert_same([want], reference(model, {"x": x}), tolerance=2e-2 if level else 3e-6)


@pytest.mark.parametrize("streams", [1, 2, 3, 4])
def test_streams_of_strips_cover_every_column(streams):
    """Seven strips leave the last stream short. The rows make two tiles and a row alone, or only a row."""
    model, matrix, bias = low_bit_product(["m"], 64, 7 * 16, level=4)
    plans = []
    for x in (normal(9, 64), normal(1, 64)):
        got = run_guarded(model, {"x": x}, scheduled_as({"strips.streams": streams, "strips.rows": 4}, plans))
        assert_same(got, [np.float32(quantised_runs(x, 32) @ matrix + bias)], tolerance=3e-6)
    assert streams in [each.values.get("strips.streams") for each in plans]


@pytest.mark.parametrize(("dtype", "factor"), [(ml_dtypes.bfloat16, 1e30), (np.float16, 1), (np.float32, 1)])
def test_scales_are_stored_in_16_bits_if_that_changes_none(dtype, factor):
    scales = np.float32((normal(48, 3) * factor).astype(dtype))
    model, matrix, bias = low_bit_product([2], 96, 48, scales=scales)
    compiled, x = burnish.compile(model), normal(2, 96)
    assert_same(compiled.session().run(None, {"x": x}), [np.float32(x @ matrix + bias)], tolerance=3e-6)
    stored = [array for array in plan(model, Options()).graph.constants.values() if array.size == scales.size]
    assert [array.dtype for array in stored] == [dtype]


@pytest.mark.parametrize("target", ["x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4", "c"])
def test_extreme_codes_do_not_saturate_on_any_target(target):
    """The sums of 16 bits that x86 without VNNI takes are at their largest here."""
    model, _, bias = low_bit_product([9], 64, 32, level=4, b=np.full((32, 2, 16), 255, np.uint8))
    scales = next(each for each in model.graph.initializer if each.name == "scales")
    x = np.float32([1, -1, 1, 1, -1, 1, -1, 1, 1])[:, None] * np.ones(64, np.float32)
    want = x @ (7 * np.repeat(np.frombuffer(scales.raw_data, np.float32).reshape(32, 2), 32, 1).T) + bias
    options = {"backends": "c"} if target == "c" else {"target": target if runs_here(find_target(target)) else "native"}
    assert_same(burnish.compile(model, **options).session().run(None, {"x": x}), [want])


@emulated
@pytest.mark.parametrize(("bits", "level"), [(4, 4), (2, 4), (8, 4), (4, 0)])
@pytest.mark.parametrize(
    ("target", "cpu"),
    [("raspberry-pi-4", "cortex-a72"), ("graviton2,+dotprod", "cortex-a76"), ("graviton3,+i8mm", "max")],
)
@pytest.mark.sampled(every=3)
def test_low_bit_products_on_arm(tmp_path, monkeypatch, target, cpu, bits, level):
    """The example feeds ones and prints four results, so every element of the product is mixed into those."""
    monkeypatch.setenv("CC", CROSS_GCC)
    model, matrix, bias = low_bit_product([9], 96, 40, bits, zeros="packed", level=level)
    graph, x, mix = model.graph, normal(9, 96), normal(9 * 40, 4) / 20
    graph.input[0].name, graph.output[0].name = "ones", "mixed"
    graph.initializer.extend([from_array(x, "values"), from_array(mix, "mix")])
    graph.node.insert(0, make_node("Mul", ["ones", "values"], ["x"]))
    graph.node.extend([make_node("Flatten", ["y"], ["row"], axis=0), make_node("MatMul", ["row", "mix"], ["mixed"])])
    burnish.compile(model, target=target).export_library(tmp_path / "model.so")
    build_example(tmp_path, [CROSS_GCC])
    want = ((quantised_runs(x, 32) if level else x) @ matrix + bias).ravel() @ mix
    assert_same(printed(run_example(tmp_path, *QEMU, "-cpu", cpu)), [np.float32(want)])


@pytest.mark.parametrize("seed", range(3))
def test_random_schedules_and_a_nan(seed):
    model, matrix, bias = low_bit_product([11], 96, 40, zeros="packed", level=4)
    x = normal(11, 96)
    want = np.float32(quantised_runs(x, 32) @ matrix + bias)
    x[4, 50] = want[4] = np.nan
    assert_same(run_guarded(model, {"x": x}, random_scheduler(seed)), [want], tolerance=3e-6)


def test_blocks_that_are_assigned_out_of_order():
    groups = np.random.default_rng(0).permutation(np.arange(64) // 16).astype(np.int32)
    model, matrix, bias = low_bit_product([3], 64, 16, block=16, zeros="packed", groups=groups)
    x = normal(3, 64)
    assert_same(run_guarded(model, {"x": x}), [np.float32(x @ matrix + bias)])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"block": 24}, "block_size must be a power of two"),
        ({"scales": normal(16, 3)}, r"scales must have shape \[16, 2\]"),
        ({"groups": np.zeros(48, np.int32)}, "g_idx must give each block 32 steps"),
    ],
)
def test_a_malformed_product_is_refused(change, cause):
    with pytest.raises(burnish.ModelError, match=cause):
        burnish.compile(low_bit_product([3], 48, 16, **change)[0])


@pytest.mark.parametrize("kind", [0, 1])
@pytest.mark.parametrize(("depth", "block", "transposed"), [(128, 64, 1), (96, 64, 1), (22, 16, 1), (32, 32, 0)])
def test_bitsandbytes(kind, depth, block, transposed):
    """The weights are read back from onnxruntime, whose CPU kernel follows its documentation only for transB=1."""

    def product(x, transposed):
        attributes = {"K": depth, "N": 19, "block_size": block, "quant_type": kind, "transB": transposed}
        node = make_node("MatMulBnb4", ["x", "b", "largest"], ["y"], domain="com.microsoft", **attributes)
        weights = {"b": integers(256, depth * 19 // 2), "largest": normal(-(-depth * 19 // block))}
        return contrib_model([node], {"x": x}, weights), {"x": x}

    (matrix,) = reference(*product(np.eye(depth, dtype=np.float32), 1))
    x = normal(5, depth if transposed else 19)
    assert_same(run_guarded(*product(x, transposed)), [x @ (matrix if transposed else matrix.T)])


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "shape", "axis", "along"),
    [
        ("uint8", 4, (21, 48), 0, 1),
        ("uint8", 2, (5, 3, 64), 0, 2),
        ("uint8", 8, (9, 40), 0, 1),
        ("int4", 4, (21, 40), 0, 1),
        ("uint4", 4, (3, 33, 9), 2, 1),
    ],
)
def test_gathering_from_blocks(dtype, bits, shape, axis, along, has_zeros):
    def stored(codes):
        return packed(codes, bits) if dtype == "uint8" else codes.view(getattr(ml_dtypes, dtype))

    blocks = [-(-size // 16) if number == along else size for number, size in enumerate(shape)]
    weights = {"data": stored(integers(2**bits, *shape)), "scales": normal(*blocks)}
    weights |= {"zeros": stored(integers(2**bits, *blocks))} if has_zeros else {}
    attributes = {"bits": bits, "block_size": 16, "gather_axis": axis, "quantize_axis": along}
    node = make_node(
        "GatherBlockQuantized", ["data", "at", *list(weights)[1:]], ["y"], domain="com.microsoft", **attributes
    )
    feeds = {"at": np.array([[0, 4, -1], [2, 99, -5]])}
    model = contrib_model([node], feeds, weights)
    assert_same(run_guarded(model, feeds), reference(model, feeds))


def stored_bytes(compiled):
    return sum(array.nbytes for array in compiled.get_params().values())


TIED = "e = Gather(w, at)  t = Transpose(w)  y = MatMul(e, t)"


@pytest.mark.parametrize(
    ("dtype", "attributes", "parameters"),
    [
        ("int4", "axis=1, block_size=32", (528, 4)),
        ("uint4", "axis=1, block_size=64", (528, 2)),
        ("int8", "axis=0", (528,)),
        ("uint8", "axis=0", ()),
    ],
)
def test_dequantised_weights_stay_narrow_and_a_tied_table_is_stored_once(dtype, attributes, parameters):
    kind, bits = np.dtype(getattr(ml_dtypes, dtype, dtype)), int(dtype[-1])
    weights = {"q": integers(2**bits, 528, 128).view(kind), "s": np.asarray(normal(*parameters)) / 2**bits}
    weights["z"] = np.asarray(integers(2**bits, *parameters)).view(kind)
    model = parse(f"g (int64[n] at) => (y) {{ w = DequantizeLinear<{attributes}>(q, s, z)  {TIED} }}", 21, **weights)
    compiled = check(model, {"at": np.array([0, 527, 17])})
    assert stored_bytes(compiled) <= 528 * 128 * bits / 8 + 528 * 4 * 5


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_float_weights_keep_their_width_and_a_tied_table_is_stored_once(dtype):
    table, other = (normal(*shape).astype(dtype) for shape in [(4100, 128), (128, 300)])
    text = f"g (int64[n] at) => (y, z) {{ w = Cast<to=1>(table)  {TIED}  v = Cast<to=1>(other)  z = MatMul(e, v) }}"
    compiled, at = burnish.compile(parse(text, table=table, other=other)), np.array([5, 4099, 0])
    rows = np.float64(table[at])
    want = [np.float32(rows @ np.float64(each)) for each in (table.T, other)]
    assert_same(compiled.session().run(None, {"at": at}), want)
    assert stored_bytes(compiled) <= 1.02 * (table.nbytes + other.nbytes)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("shape", "views"),
    [
        ((128, 4100), "w = Transpose(stored)  t = Identity(stored)"),
        ((4100, 4, 32), "w = Reshape(stored, rows)  t = Transpose(w)"),
    ],
)
def test_a_table_that_is_a_view_of_the_head_is_stored_once(dtype, shape, views):
    stored = normal(*shape).astype(dtype)
    text = f"""g (int64[n] at) => (y) <int64[2] rows = {{4100, 128}}> {{
        {views}  e = Gather(w, at)  m = MatMul(e, t)  y = Cast<to=1>(m) }}"""
    compiled, at = burnish.compile(parse(text, stored=stored)), np.array([5, 4099, 0])
    table = np.float32(stored.T if len(shape) == 2 else stored.reshape(4100, 128))
    assert_same(compiled.session().run(None, {"at": at}), [table[at] @ table.T], 1e-3 if dtype == "float16" else 2e-5)
    assert stored_bytes(compiled) <= 1.02 * stored.nbytes


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
def test_a_tied_table_suits_every_schedule(seed):
    table = normal(4096 + [1, 16, 0, 41][seed % 4], 72)
    model, at = parse(f"g (int64[n] at) => (y, e) {{ {TIED} }}", w=table), np.arange(-7, 6)
    assert [tensor.name[-7:] for tensor in plan(model, Options()).graph.constants] == ["_strips"]
    assert_same(run_guarded(model, {"at": at}, random_scheduler(seed)), [table[at] @ table.T, table[at]])


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_quantising_to_four_bits_and_back(dtype):
    text = "g (float[5, 9] x) => (y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"
    check(parse(text, 21, s=np.float32(0.25), z=np.array(3, dtype)), {"x": normal(5, 9) * 3})


@pytest.mark.parametrize("rest", ["y = Identity(q)", "y = Transpose(q)"])
def test_four_bit_tensors_go_no_further(rest):
    text = f"g (float[5, 9] x) => (y) {{ q = QuantizeLinear(x, s, z)  {rest} }}"
    with pytest.raises(burnish.ModelError, match="int4"):
        burnish.compile(parse(text, 21, s=np.float32(1), z=np.array(0, ml_dtypes.int4)))
