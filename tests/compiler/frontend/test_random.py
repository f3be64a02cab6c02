"""The random operators: their distributions, and when their values repeat. Every tested distribution has a seed."""

import math

import numpy as np
import pytest
from models import assert_same, check, normal, parse

import burnish

N = 400_000


def draw(text, feed=None, **options):
    return burnish.compile(parse(text, 22), **options).session().run(None, feed or {})


def assert_follows(values, cdf):
    """The Kolmogorov-Smirnov test, which a right distribution fails once in a thousand seeds."""
    values = np.sort(values.astype(np.float64).ravel())
    assert np.abs(cdf(values) - (np.arange(values.size) + 0.5) / values.size).max() < 1.95 / math.sqrt(values.size)


def assert_uncorrelated(a, b):
    for x, y in ((a, b), (a * a, b * b)):
        assert abs(np.corrcoef(x.ravel(), y.ravel())[0, 1]) < 4 / math.sqrt(x.size)


def assert_frequency(events, chance):
    assert abs(events.mean() - chance) <= 4 * math.sqrt(chance * (1 - chance) / events.size)


def normal_cdf(x):
    return 0.5 + 0.5 * np.vectorize(math.erf)(x / math.sqrt(2))


@pytest.mark.parametrize(("code", "dtype"), [(1, np.float32), (11, np.float64)])
def test_uniform_and_normal_numbers_have_their_distributions(code, dtype):
    u, z = draw(f"""g () => (u, z) {{
        u = RandomUniform<shape=[400, 1000], low=-2.0, high=6.0, dtype={code}, seed=1.0>()
        z = RandomNormal<shape=[400, 1000], mean=3.0, scale=0.5, dtype={code}, seed=2.0>() }}""")
    assert (u.dtype, z.dtype, u.shape, z.shape) == (dtype, dtype, (400, 1000), (400, 1000))
    assert_follows(u, lambda x: (x + 2) / 8)
    z = (z - 3) * 2
    assert_follows(z, normal_cdf)
    for bound in (0.001, 2, 3, 4):
        assert_frequency(abs(z) > bound, math.erfc(bound / math.sqrt(2)))
    for a, b in ((u, z), (z[1:], z[:-1]), (z[:, 1:], z[:, :-1]), (u[:, 1:], u[:, :-1])):
        assert_uncorrelated(a, b)


def test_the_like_forms_take_a_free_shape_and_halves_stay_below_one():
    text = """g (float16[n, 5] x, int64[m] k) => (u, z) {
        u = RandomUniformLike<seed=3.0>(x)  z = RandomNormalLike<dtype=1, seed=4.0>(k) }"""
    u, z = draw(text, {"x": np.zeros((20_000, 5), np.float16), "k": np.zeros(50_001, np.int64)})
    assert (u.dtype, u.shape, z.dtype, z.shape) == (np.float16, (20_000, 5), np.float32, (50_001,))
    assert (u.min(), u.max()) == (0, 1 - 2**-11)
    assert_follows(u, lambda x: x)
    assert_follows(z, normal_cdf)


def test_bernoulli_gives_one_with_each_chance():
    chances = np.float32([0, 0.001, 0.3, 1])
    text = "g (float[n, 4] p) => (a, b) { a = Bernoulli<seed=1.0>(p)  b = Bernoulli<seed=1.0, dtype=9>(p) }"
    a, b = draw(text, {"p": np.tile(chances, (N // 4, 1))})
    assert_same([a], [b.astype(np.float32)])
    for column, chance in zip(b.T, chances, strict=True):
        assert_frequency(column, chance)


def test_multinomial_draws_by_the_softmax_of_each_row():
    logits = np.float32([[1000, 1001, 998, 1000.5], [-np.inf, 0, 0, -np.inf], [np.nan, -200, 0, 2]])
    (y,) = draw("g (float[n, c] x) => (y) { y = Multinomial<sample_size=50000, seed=5.0>(x) }", {"x": logits})
    assert (y.dtype, y.shape) == (np.int32, (3, 50_000))
    for row, drawn in zip(np.where(np.isnan(logits), -np.inf, logits), y, strict=True):
        weights = np.exp(row - row.max())
        for number, chance in enumerate(weights / weights.sum()):
            assert_frequency(drawn == number, chance)


def test_dropout_takes_its_ratio_and_its_mode_from_the_run():
    model = parse("g (float[n] x, float r, bool t) => (y, mask) { y, mask = Dropout<seed=7>(x, r, t) }")
    x = normal(N)
    feeds = [{"x": x, "r": np.array(r, np.float32), "t": np.array(t)} for r, t in [(0.3, False), (0, True)]]
    session = check(model, *feeds).session()
    y, mask = session.run(None, feeds[0] | {"t": np.array(True)})
    assert_frequency(mask, 0.7)
    assert_same([y], [x * mask / np.float32(0.7)])
    with pytest.raises(burnish.RunError, match="Dropout node 'y': its ratio must be"):
        session.run(None, feeds[1] | {"r": np.array(1, np.float32)})


def test_a_seed_gives_the_same_runs_in_every_session_and_on_every_back_end():
    model = parse("""g () => (u, z) {
        u = RandomUniform<shape=[300, 333], seed=9.0>()  z = RandomNormal<shape=[300, 333], seed=8.0>() }""")
    native = burnish.compile(model, threads=3)
    sessions = [native.session(threads=1), native.session(threads=3), burnish.compile(model, backends="c").session()]
    one, three, in_c = ([x for _ in range(3) for x in session.run(None, {})] for session in sessions)
    assert_same(three, one, 0)
    assert_same(in_c[::2], one[::2], 0)
    assert_same(in_c, one, 1e-6)
    assert_uncorrelated(one[0], one[2])
    assert_uncorrelated(one[3], one[5])


def test_without_a_seed_nodes_runs_and_sessions_all_differ():
    text = "g () => (a, b) { a = RandomUniform<shape=[2], dtype=11>()  b = RandomUniform<shape=[2], dtype=11>() }"
    compiled = burnish.compile(parse(text))
    values = [session.run(None, {}) for session in (compiled.session(), compiled.session()) for _ in range(3)]
    assert np.unique(values).size == 24


def test_every_iteration_of_nested_loops_gets_new_values():
    text = """g (int64 n) => (y) <int64[1] zero = {0}> {
        y = Loop(n, "") <body = b (int64 t, bool go) => (bool on, float[?, 2] rows) {
            on = Identity(go)
            rows = Loop(n, "") <body = c (int64 s, bool og) => (bool no, float[2] r) {
                no = Identity(og)  r = RandomNormal<shape=[2], seed=1.0>() }> }> }"""
    (y,) = draw(text, {"n": np.array(100)})
    assert_follows(y, normal_cdf)
    for other in (np.roll(y, 1, 0), np.roll(y, 1, 1), y[..., ::-1]):
        assert_uncorrelated(y, other)
    assert not (y == y.transpose(1, 0, 2))[np.triu_indices(100, 1)].any()


def test_a_random_tensor_has_one_value_for_all_its_readers():
    text = """g (float[n, 19] x) => (z, t, m, s) {
        r = RandomNormalLike(x)  z = Add(r, x)  t = Transpose(r)  m = MatMul(r, w)  s = ReduceMax<keepdims=0>(r) }"""
    session = burnish.compile(parse(text, w=np.eye(19, dtype=np.float32))).session()
    z, *others = session.run(None, {"x": np.zeros((7, 19), np.float32)})
    assert_same(others, [z.T, z, np.array(z.max())], 0)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("RandomNormalLike(k)", "cannot be int64.*dtype"),
        ("RandomUniform<shape=[-1]>()", "negative dimension"),
        ("Multinomial<dtype=1>(x)", "must be int32 or int64"),
        ("Multinomial<sample_size=0>(x)", "at least 1"),
    ],
)
def test_refusals(node, message):
    with pytest.raises(burnish.ModelError, match=message):
        burnish.compile(parse(f"g (float[2, 3] x, int64[2] k) => (y) {{ y = {node} }}"))
