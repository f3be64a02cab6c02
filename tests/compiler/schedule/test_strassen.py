import pytest
from guarded import run_guarded, scheduled_as
from models import assert_same, normal, parse, reference

from burnish import tuning


def layer(shape, columns=258, depth=256):
    text = f"g (float[{shape}, {depth}] x) => (y) {{ m = MatMul(x, w)  a = Add(m, b)  t = Tanh(a)  y = Mul(t, a) }}"
    return parse(text, w=normal(depth, columns) / 16, b=normal(columns))


def check(model, feeds, **decisions):
    plans = []
    assert_same(run_guarded(model, feeds, scheduled_as({"strassen": 1, **decisions}, plans)), reference(model, feeds))
    assert [len(plan.stages) for plan in plans if "strassen" in plan.values] == [3]


@pytest.mark.parametrize(
    ("declared", "shape"), [("64", (64,)), ("3, 17", (3, 17)), ("n", (1,)), ("n", (0,)), ("b, n", (3, 5))]
)
def test_it_matches_the_direct_sum(declared, shape):
    check(layer(declared), {"x": normal(*shape, 256)})


def test_tile_by_tile():
    check(layer("51"), {"x": normal(51, 256)}, tile_axes=1, tile_rows=7)


@pytest.mark.parametrize(
    "decisions",
    [
        {"block_tiles": 1},
        {"vectors": 3, "rows": 4},
        {"segment": 128, "panels": 3},
        {"block_tiles": 2, "group_blocks": 3},
    ],
    ids=str,
)
def test_each_task_adds_up_the_weights_that_are_not_stored(decisions):
    wanted = {f"contraction.{name}": value for name, value in decisions.items()}
    check(layer("n", depth=600), {"x": normal(83, 600)}, **wanted)


def test_the_weights_do_not_grow():
    (task,) = tuning.extract_tasks(layer("64"))
    assert task.space.growth({"strassen": 1}) == 0


def test_operands_in_other_layouts():
    text = """g (float[2, 50, 128] x) => (y) <int64[2] flat = {50, 256}> {
        t = Transpose<perm=[1, 0, 2]>(x)  r = Reshape(t, flat)  m = Gemm<transB=1>(r, w)  y = Transpose(m) }"""
    check(parse(text, w=normal(260, 256) / 16), {"x": normal(2, 50, 128)})


@pytest.mark.parametrize(
    ("model", "exact", "offered"),
    [
        (layer("64"), False, True),
        (layer("64"), True, False),
        (layer("8"), False, False),
        (layer("64", columns=257), False, False),
        (layer("64", depth=257), False, False),
    ],
)
def test_it_is_offered_only_where_it_suits_and_is_never_the_default(model, exact, offered):
    (task,) = tuning.extract_tasks(model, exact=exact)
    assert task.space.default.get("strassen") == (0 if offered else None)
