"""Loop, and If with branches of different shapes."""

import numpy as np
import pytest
from models import check, normal, parse

import burnish
from burnish.compiler.pipeline import ir_after
from burnish.options import Options

YES, NO = np.array(True), np.array(False)
BACKENDS = pytest.mark.parametrize("backends", [["native"], ["c"], ["c:MatMul", "native"]], ids=str)


def count(n):
    return np.array(n, np.int64)


@BACKENDS
def test_a_loop_ends_by_its_count_or_by_its_condition(backends):
    text = """g (int64 n, bool c, float[2, 6] x, float most) => (last, all, steps) {
        last, all, steps = Loop(n, c, x) <body = b (int64 t, bool go, float[2, 6] h) =>
                                                 (bool more, float[2, 6] next, float[2, 6] seen, int64 number) {
            m = MatMul(h, w)  next = Add(m, h)  seen = Tanh(m)  number = Identity(t)
            size = ReduceL1<keepdims=0>(next)  more = Less(size, most) }> }"""
    cases = [(5, YES, 1e9), (500, YES, 300), (0, YES, 1e9), (-3, YES, 1e9), (5, NO, 1e9), (2**63 - 1, YES, 40)]
    feeds = [{"n": count(n), "c": c, "x": normal(2, 6), "most": np.array(most, np.float32)} for n, c, most in cases]
    check(parse(text, w=normal(6, 6) / 4), *feeds, backends=backends)


@BACKENDS
def test_states_grow_shrink_and_change_places(backends):
    text = """g (int64 n, float[m, 3] x, float[9] v) => (a, b, p, q) <int64[1] one = {1}, int64[1] end = {99}> {
        a, b, p, q = Loop(n, "", x, v, w, x) <
            body = b (int64 t, bool go, float[?, 3] long, float[?] short, float[?, 3] f, float[?, 3] s) =>
                     (bool on, float[?, 3] longer, float[?] shorter, float[?, 3] second, float[?, 3] first) {
            on = Identity(go)  m = MatMul(long, w)  longer = Concat<axis=0>(long, m)  shorter = Slice(short, one, end)
            second = Identity(s)  first = Neg(f) }> }"""
    feeds = [{"n": count(n), "x": normal(m, 3), "v": normal(9)} for n, m in [(3, 2), (0, 1), (12, 1), (1, 5), (2, 0)]]
    check(parse(text, w=normal(3, 3) / 2), *feeds, backends=backends)


def test_a_state_may_start_empty_and_sizes_may_follow_the_counter():
    text = """g (int64 n, float[7] x) => (y) <int64[1] zero = {0}> {
        y = Loop(n, "", none) <body = b (int64 t, bool go, float[?] kept) => (bool on, float[?] more) {
            on = Identity(go)  k = Unsqueeze(t, zero)  part = Slice(x, zero, k)  e = Exp(part)
            more = Concat<axis=0>(e, kept) }> }"""
    check(parse(text, none=np.float32([])), *({"n": count(n), "x": normal(7)} for n in (0, 1, 4, 900, 2)))


@BACKENDS
def test_loops_nest_and_hold_branches(backends):
    text = """g (int64 n, float[4] x) => (y, z) <int64 two = {2}, int64 nought = {0}> {
        y, z = Loop(n, "", x) <body = b (int64 t, bool go, float[?] v) => (bool on, float[?] next, float[1] total) {
            on = Identity(go)
            u = Loop(t, "", v) <body = c (int64 s, bool og, float[?] a) => (bool no, float[?] r) {
                no = Identity(og)  k = Mod(s, two)  even = Equal(k, nought)
                r = If(even) <then_branch = p () => (float[?] l) { top = ReduceMax(a)  l = Concat<axis=0>(a, top) },
                              else_branch = q () => (float[?] e) { e = Sin(a) }> }>
            next = Neg(u)  total = ReduceSum(u) }> }"""
    check(parse(text), *({"n": count(n), "x": normal(4)} for n in (1, 6, 2)), backends=backends)


def test_scan_outputs_of_a_late_shape_must_keep_it():
    text = """g (int64 n, float[7] x, int64[m] ks) => (y) <int64[1] zero = {0}> {
        y = Loop(n, "") <body = b (int64 t, bool go) => (bool on, float[?] part) {
            on = Identity(go)  k = Gather(ks, t)  ends = Unsqueeze(k, zero)  part = Slice(x, zero, ends) }> }"""
    feeds = [{"n": count(n), "x": normal(7), "ks": np.full(n, k)} for n, k in [(3, 2), (2000, 7), (1, 0)]]
    session = check(parse(text), *feeds).session()
    with pytest.raises(burnish.RunError, match="Loop node 'y': a scan output changes its shape"):
        session.run(None, feeds[0] | {"ks": np.int64([2, 2, 3])})


def test_weights_that_pass_through_a_loop_stay_constants():
    text = """g (int64 n, float[2, 6] x) => (y, same) {
        y, same = Loop(n, "", x, w) <body = b (int64 t, bool go, float[2, 6] h, float[6, 6] v) =>
                                             (bool on, float[2, 6] next, float[6, 6] u) {
            on = Identity(go)  u = Identity(v)  next = MatMul(h, v) }> }"""
    model = parse(text, w=normal(6, 6) / 3)
    check(model, {"n": count(3), "x": normal(2, 6)})
    assert "_packed" in ir_after(["lower"], model, Options())["lower"]


def test_placeholders_and_single_values_may_change_their_rank_as_in_paddles_exports():
    text = """g (int64 n, float[m, 3] x) => (y, z) <float none = {0}, float[1] one = {1}> {
        y, sum = Loop(n, "", none, none) <body = b (int64 t, bool go, float[?, 3] unread, float s) =>
                                                   (bool on, float[?, 3] out, float more) {
            on = Identity(go)  more = Add(s, one)  out = Mul(x, more) }>
        z = Mul(sum, x) }"""
    session = check(parse(text), {"n": count(3), "x": normal(2, 3)}).session()
    with pytest.raises(burnish.RunError, match="Loop node 'y': it ran no iteration"):
        session.run(None, {"n": count(0), "x": normal(2, 3)})


def test_a_state_that_keeps_changing_its_rank_is_refused():
    text = """g (int64 n, float[3] x) => (y) <int64[1] zero = {0}> {
        y = Loop(n, "", x) <body = b (int64 t, bool go, v) => (bool on, u) {
            on = Identity(go)  u = Unsqueeze(v, zero) }> }"""
    with pytest.raises(
        burnish.ModelError, match=r"Loop node 'y': a state changes from float32\[1, 3\] to float32\[1, 1, 3\]"
    ):
        burnish.compile(parse(text))


def test_a_long_loop_needs_memory_for_two_values_of_a_state():
    text = """g (int64 n, float[250000] x) => (y) {
        y = Loop(n, "", x) <body = b (int64 t, bool go, float[250000] v) => (bool on, float[250000] u) {
            on = Identity(go)  u = Sin(v) }> }"""
    places = ir_after(["memory"], parse(text), Options())["memory"]
    sizes = [int(line.split()[2]) for line in places.splitlines() if line.startswith("slot")]
    assert 2_000_000 <= sum(sizes) < 2_001_000


@BACKENDS
def test_branches_may_differ_in_shape(backends):
    text = """g (bool[1] cached, float[1, n, 4] x, float[1, m, 4] past, int64[1] k) => (y, present, head)
            <int64[1] zero = {0}, int64[1] one = {1}> {
        present, head = If(cached) <
            then_branch = a () => (p, h) {
                new = MatMul(x, w)  p = Concat<axis=1>(past, new)  h = Slice(p, zero, k, one) },
            else_branch = b () => (q, e) { q = MatMul(x, w)  e = Neg(w3) }>
        t = Transpose<perm=[0, 2, 1]>(present)  y = MatMul(x, t) }"""
    cases = [(True, 1, 5, 2), (False, 7, 0, 2), (True, 3, 400, 350), (False, 1, 2, 0)]
    feeds = [
        {"cached": np.array([c]), "x": normal(1, n, 4), "past": normal(1, m, 4), "k": np.int64([k])}
        for c, n, m, k in cases
    ]
    compiled = check(parse(text, w=normal(4, 4), w3=normal(1, 3, 4)), *feeds, backends=backends)
    assert [output.shape for output in compiled.outputs] == [(1, "n", "?"), (1, "?", 4), (1, "?", 4)]


def test_branches_may_differ_in_rank_if_they_only_give_a_condition():
    """PyTorch exports `while i < n and bool(x[:1] < 50)` in this way."""
    text = """g (int64 n, float[1] x) => (y{more}) <bool no = {{0}}, bool yes = {{1}}, float most = {{50}}> {{
        y, seen = Loop("", yes, x) <body = b (int64 t, bool go, float[1] h) => (bool[?] on, float[1] next, kept) {{
            next = Add(h, h)  early = Less(t, n)
            both, unused = If(early) <
                then_branch = p () => (bool[1] small, a) {{ small = Less(next, most)  a = Concat<axis=0>(h, h) }},
                else_branch = q () => (bool never, b) {{ never = Identity(no)  b = Neg(h) }}>
            on = Cast<to=9>(both)  kept = Identity({kept}) }}> }}"""
    check(parse(text.format(more="", kept="t")), *({"n": count(n), "x": np.float32([1])} for n in (0, 2, 99)))
    with pytest.raises(burnish.ModelError, match=r"If node 'both'.*different ranks"):
        burnish.compile(parse(text.format(more=", seen", kept="on")))


@pytest.mark.parametrize("width", [4, 2, 0])
def test_a_state_without_rows_takes_the_shape_of_those_that_are_appended(width):
    text = """g (int64 n, float[4] x, int64[1] width) => (all) <int64[1] zero = {0}> {
        all = Loop(n, "", none) <body = b (int64 t, bool go, float[?, ?] rows) => (bool on, float[?, ?] more) {
            on = Identity(go)  part = Slice(x, zero, width)  row = Unsqueeze(part, zero)
            more = Concat<axis=0>(rows, row) }> }"""
    session, x = burnish.compile(parse(text, none=np.zeros((0, 4), np.float32))).session(), normal(4)
    (stacked,) = session.run(None, {"n": count(3), "x": x, "width": np.int64([width])})
    np.testing.assert_array_equal(stacked, np.stack([x[:width]] * 3), strict=True)


@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_the_batched_scan_of_opset_8(lengths):
    text = f"""g (int64[b] lengths, float[b, 2] start, float[b, n, 2] x, float[b, n] v) => (last, all) {{
        last, all = Scan({lengths}, start, x, v) <num_scan_inputs = 2, directions = [0, 1],
            body = s (float[2] h, float[2] a, float c) => (float[2] next, float[2] seen) {{
                m = Mul(h, c)  next = Add(m, a)  seen = Neg(next) }}> }}"""
    sizes = [([4, 1, 3], 4), ([1], 1)]
    feeds = [
        {"lengths": np.int64(k), "start": normal(len(k), 2), "x": normal(len(k), n, 2), "v": normal(len(k), n)}
        for k, n in sizes
    ]
    check(parse(text, opset=8), *feeds)
