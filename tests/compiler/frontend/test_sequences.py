"""Sequences and optional values within a graph."""

import numpy as np
import pytest
from models import assert_same, check, normal, parse

import burnish
from burnish.compiler.pipeline import ir_after
from burnish.options import Options

BACKENDS = pytest.mark.parametrize("backends", [["native"], ["c:Loop", "native"], ["c"]], ids=str)
NUMBERS = {"nought": 0, "one": 1, "two": 2, "last": -1, "zeros": [0]}


def model(text, opset=20, **weights):
    return parse(text, opset, **{name: np.int64(value) for name, value in NUMBERS.items()}, **weights)


def number(n):
    return np.array(n, np.int64)


def test_a_list_of_known_length_leaves_no_trace_in_the_library():
    listed = """g (float[n, 3] x, float[5] v) => (y, k) {
        e = SequenceEmpty()  a = SequenceInsert(e, v)  parts = SplitToSequence<axis=1, keepdims=0>(x)
        first = SequenceAt(parts, nought)  third = SequenceAt(parts, last)
        b = SequenceInsert(a, x, nought)  c = SequenceInsert(b, third, last)  d = SequenceErase(c, nought)
        same = Identity(d)  f = SequenceInsert(same, first)  k = SequenceLength(f)
        m = SequenceMap<body = b (float[?] p) => (float[?] q) { q = Exp(p) }>(f)  y = ConcatFromSequence<axis=0>(m) }"""
    check(model(listed), {"x": normal(4, 3), "v": normal(5)})
    assert ir_after(["lower"], model(listed), Options())["lower"].count("# tasks") == 4  # three pieces, and the length


@pytest.mark.parametrize(
    "split",
    [
        "SplitToSequence<axis=1>(x)",
        "SplitToSequence<axis=-2, keepdims=0>(x, one)",
        "SplitToSequence<axis=1>(x, two)",
        "SplitToSequence<axis=1>(x, size)",
        "SplitToSequence<axis=1, keepdims=0>(x, sizes)",
    ],
)
def test_splits_along_a_free_axis(split):
    text = f"""g (float[2, n, 3] x, int64 size, int32[m] sizes, int64 p) => (k, part, joined) {{
        s = {split}  k = SequenceLength(s)  part = SequenceAt(s, p)  joined = ConcatFromSequence<axis=1>(s) }}"""
    cases = [(7, 3, [2, 0, 5], -1), (1, 5, [1], 0), (300, 7, [1] * 299 + [1], 41), (6, 2, [0, 6], -2)]
    feeds = [{"x": normal(2, n, 3), "size": number(k), "sizes": np.int32(s), "p": number(p)} for n, k, s, p in cases]
    session = check(model(text), *feeds).session()
    for position in (7, -8, 2**63 - 1, -(2**63)):
        with pytest.raises(burnish.RunError, match="SequenceAt node 'part': the position"):
            session.run(None, feeds[0] | {"p": number(position)})


def test_sizes_that_do_not_fit_end_the_run():
    text = "g (float[6] x, int64[m] sizes) => (y) { s = SplitToSequence(x, sizes)  y = SequenceAt(s, last) }"
    session = check(model(text), {"x": normal(6), "sizes": np.int64([2, 4])}).session()
    for sizes in ([2, 3], [7, -1], [2**63 - 1, 2**63 - 1, 8]):
        with pytest.raises(burnish.RunError, match="must add up to 6"):
            session.run(None, {"x": normal(6), "sizes": np.int64(sizes)})


def test_repeat_interleave_as_pytorch_exports_it():
    text = """g (float[n, 4] x, int64[n] repeats) => (y) <int64[1] four = {4}> {
        n = Shape(repeats)  ones = ConstantOfShape<value = int64[1] {1}>(n)
        counts = SplitToSequence(repeats, ones)  rows = SplitToSequence(x, ones)  e = SequenceEmpty()
        all = Loop(n, "", e) <body = b (int64 t, bool go, seq(float[?, 4]) s) => (bool on, seq(float[?, 4]) more) {
            on = Identity(go)  k = SequenceAt(counts, t)  row = SequenceAt(rows, t)
            shape = Concat<axis=0>(k, four)  copies = Expand(row, shape)  more = SequenceInsert(s, copies) }>
        y = ConcatFromSequence<axis=0>(all) }"""
    feeds = [{"x": normal(len(k), 4), "repeats": np.int64(k)} for k in ([2, 0, 3], [1])]
    check(model(text), *feeds)
    check(model(text), feeds[0], dims={"n": 3})


RECURRENCE = """g (int64 n, float[m, 6] x) => (y, z) {
    start = SequenceConstruct(x)
    all = Loop(n, "", start) <body = b (int64 t, bool go, seq(float[?, 6]) s) => (bool on, seq(float[?, 6]) longer) {
        on = Identity(go)  h = SequenceAt(s, last)  p = MatMul(h, w)  next = Tanh(p)
        longer = SequenceInsert(s, next) }>
    y = ConcatFromSequence<axis=-2, new_axis=1>(all)  middle = SequenceAt(all, n)  z = MatMul(middle, w) }"""


@BACKENDS
def test_a_list_grows_in_a_loop_and_keeps_the_extents_that_its_elements_share(backends):
    feeds = [{"n": number(n), "x": normal(m, 6)} for n, m in [(3, 2), (0, 1), (700, 5), (2, 0)]]
    compiled = check(model(RECURRENCE, w=normal(6, 6) / 4), *feeds, backends=backends)
    assert [output.shape for output in compiled.outputs] == [("m", "?", 6), ("m", 6)]


def test_appending_copies_neither_the_list_nor_its_table():
    """Either copy would take terabytes of memory, or hours."""
    session = burnish.compile(model(RECURRENCE, w=np.eye(6, dtype=np.float32))).session()
    y, _ = session.run(None, {"n": number(400_000), "x": np.ones((1, 6), np.float32)})
    assert y.shape == (1, 400_001, 6)
    assert_same([y[0, 1:]], [np.tanh(y[0, :-1])])


NESTED = """g (int64 n, float[9] x) => (y, z, k) {
    e = SequenceEmpty()
    evens, odds = Loop(n, "", e, e) <body = b (int64 t, bool go, seq(float[?]) a, seq(float[?]) b) =>
                                              (bool on, seq(float[?]) a2, seq(float[?]) b2) {
        on = Identity(go)
        a2, b2 = Loop(t, "", a, b) <body = c (int64 s, bool og, seq(float[?]) p, seq(float[?]) q) =>
                                             (bool no, seq(float[?]) p2, seq(float[?]) q2) {
            no = Identity(og)  end = Unsqueeze(s, zeros)  part = Slice(x, zeros, end)
            r = Mod(s, two)  even = Equal(r, nought)
            p2, q2 = If(even) <then_branch = f () => (f1, f2) { f1 = SequenceInsert(p, part)  f2 = Identity(q) },
                               else_branch = h () => (h1, h2) { h1 = Identity(p)  neg = Neg(part)
                                                                h2 = SequenceInsert(q, neg, nought) }> }> }>
    y = ConcatFromSequence<axis=0>(evens)  more = SequenceInsert(odds, x)  z = ConcatFromSequence<axis=0>(more)
    k = SequenceLength(odds) }"""


@BACKENDS
def test_lists_of_differing_extents_pass_through_nested_loops_and_branches(backends):
    feeds = [{"n": number(n), "x": normal(9)} for n in (4, 2, 30)]
    session = check(model(NESTED), *feeds, backends=backends).session()
    with pytest.raises(burnish.RunError, match="ConcatFromSequence node 'y': its sequence is empty"):
        session.run(None, feeds[0] | {"n": number(1)})


def test_random_edits_at_run_time_positions_leave_older_sequences_as_they_were():
    text = """g (int64 n, int64[m] kinds, int64[m] places, float[8, 2] x) => (y, z) {
        start = SplitToSequence(x, two)
        s, kept = Loop(n, "", start, start) <body = b (int64 t, bool go, seq(float[?, 2]) a, seq(float[?, 2]) old) =>
                                                      (bool on, seq(float[?, 2]) c, seq(float[?, 2]) older) {
            on = Identity(go)  kind = Gather(kinds, t)  p = Gather(places, t)  older = Identity(a)
            f = Cast<to=1>(t)  end = Unsqueeze(p, zeros)  part = Slice(x, zeros, end)  new = Add(part, f)
            odd = Mod(kind, two)  at_end = Cast<to=9>(odd)  adds = Less(kind, two)
            c = If(adds) <then_branch = i () => (i0) { i0 = If(at_end) <
                              then_branch = i1 () => (r1) { r1 = SequenceInsert(a, new) },
                              else_branch = i2 () => (r2) { r2 = SequenceInsert(a, new, p) }> },
                          else_branch = e () => (e0) { e0 = If(at_end) <
                              then_branch = e1 () => (r3) { r3 = SequenceErase(a) },
                              else_branch = e2 () => (r4) { r4 = SequenceErase(a, p) }> }> }>
        y = ConcatFromSequence<axis=0>(s)  z = ConcatFromSequence<axis=0>(kept) }"""

    def edits(seed):
        random, length, kinds, places = np.random.default_rng(seed), 4, [], []
        for _ in range(seed):
            kinds.append(random.integers(4 if length > 1 else 2))
            places.append(random.integers(-length, length + (kinds[-1] < 2)))
            length += 1 if kinds[-1] < 2 else -1
        return {"n": number(seed), "kinds": np.int64(kinds), "places": np.int64(places), "x": normal(8, 2)}

    check(model(text), *map(edits, range(60)))


def test_a_list_that_keeps_its_length_is_carried_as_its_tensors():
    text = """g (int64 n, float[m, 3] x, float[2] v) => (y, z) {
        start = SequenceConstruct(x, v)
        end = Loop(n, "", start) <body = b (int64 t, bool go, s) => (bool on, next) {
            on = Identity(go)  a = SequenceAt(s, nought)  b = SequenceAt(s, one)
            longer = Concat<axis=0>(a, x)  c = Cos(b)  next = SequenceConstruct(longer, c) }>
        y = SequenceAt(end, nought)  z = SequenceAt(end, last) }"""
    check(model(text), *({"n": number(n), "x": normal(2, 3), "v": normal(2)} for n in (0, 5)))


def test_a_known_list_is_read_and_edited_at_run_time_positions():
    text = """g (int64 p, float[m, 3] x, float[2, 3] v) => (y, z) {
        s = SequenceConstruct(x, v, w)  y = SequenceAt(s, p)
        less = SequenceErase(s, p)  n = Neg(y)  more = SequenceInsert(less, n, p)
        z = ConcatFromSequence<axis=0>(more) }"""
    check(model(text, w=normal(5, 3)), *({"p": number(p), "x": normal(4, 3), "v": normal(2, 3)} for p in range(-2, 3)))


def test_a_loop_reads_the_list_that_it_fills_once_that_has_elements():
    text = """g (int64 n, float[3] x) => (y) {
        e = SequenceEmpty()
        all = Loop(n, "", e) <body = b (int64 t, bool go, seq(float[3]) s) => (bool on, seq(float[3]) longer) {
            on = Identity(go)  later = Greater(t, one)
            h = If(later) <then_branch = p () => (u) { k = Sub(t, two)  u = SequenceAt(s, k) },
                           else_branch = q () => (v) { v = Neg(x) }>
            sum = Loop(t, "", h) <body = c (int64 j, bool og, float[3] a) => (bool no, float[3] more) {
                no = Identity(og)  each = SequenceAt(s, j)  more = Add(a, each) }>
            next = Sin(sum)  longer = SequenceInsert(s, next) }>
        y = ConcatFromSequence<axis=1, new_axis=1>(all) }"""
    check(model(text), *({"n": number(n), "x": normal(3)} for n in (1, 6)))


def test_a_map_over_sequences_of_run_time_length():
    text = """g (float[n, 2] x, int64[m] sizes, float[2] v) => (y, z) {
        a = SplitToSequence(x, sizes)  e = Exp(x)  b = SplitToSequence(e, sizes)
        sums, shapes = SequenceMap<body = f (float[?, 2] p, float[2] u, float[?, 2] q) => (float[?, 2] r, int64[2] s) {
            t = Mul(p, u)  r = Concat<axis=0>(t, q)  s = Shape(p) }>(a, v, b)
        y = ConcatFromSequence<axis=0>(sums)  z = ConcatFromSequence<axis=0, new_axis=1>(shapes) }"""
    check(model(text), *({"x": normal(sum(s), 2), "sizes": np.int64(s), "v": normal(2)} for s in ([3], [1, 0, 4, 2])))


def test_elements_must_agree_off_the_axis_along_which_they_are_joined():
    text = """g (float16[n, 2] x, int64[m] sizes) => (y) {
        s = SplitToSequence(x, sizes)  y = ConcatFromSequence<axis=1>(s) }"""
    x = np.float16(normal(6, 2))
    session = check(model(text), {"x": x, "sizes": np.int64([2, 2, 2])}).session()
    with pytest.raises(burnish.RunError, match="its elements differ in shape"):
        session.run(None, {"x": x, "sizes": np.int64([2, 3, 1])})


@pytest.mark.parametrize("opset", [16, 20])
def test_an_optional_tensor_is_filled_in_a_loop(opset):
    text = """g (int64 n, float[m] x) => (has, y) {
        none = Optional<type = float[?]>()
        o = Loop(n, "", none) <body = b (int64 t, bool go, optional(float[?]) s) => (bool on, optional(float[?]) next) {
            on = Identity(go)  filled = OptionalHasElement(s)
            v = If(filled) <then_branch = p () => (a) { old = OptionalGetElement(s)  a = Concat<axis=0>(old, x) },
                            else_branch = q () => (b) { b = Neg(x) }>
            next = Optional(v) }>
        has = OptionalHasElement(o)
        y = If(has) <then_branch = r () => (c) { c = OptionalGetElement(o) },
                     else_branch = s () => (d) { d = Abs(x) }> }"""
    check(model(text, opset), *({"n": number(n), "x": normal(3)} for n in (0, 1, 4)))


def test_a_branch_gives_an_optional_sequence():
    text = """g (bool c, float[n, 2] x) => (y) {
        o = If(c) <then_branch = p () => (a) { s = SplitToSequence(x)  a = Optional(s) },
                   else_branch = q () => (b) { b = Optional<type = seq(float[1, 2])>() }>
        parts = OptionalGetElement(o)  y = SequenceLength(parts) }"""
    session = check(model(text), {"c": np.array(True), "x": normal(3, 2)}).session()
    with pytest.raises(burnish.RunError, match="OptionalGetElement node 'parts': an optional value that it needs"):
        session.run(None, {"c": np.array(False), "x": normal(3, 2)})


def test_a_branch_whose_sizes_cannot_work_fails_only_if_it_is_taken():
    text = """g (float[3] x, float[4] v) => (y) {
        top = ReduceMax<keepdims=0>(x)  c = Greater(top, limit)
        y = If(c) <then_branch = p () => (a) { a = Exp(v) }, else_branch = q () => (b) { b = Add(x, v) }> }"""
    session = burnish.compile(model(text, limit=np.float32(0))).session()
    assert_same(session.run(None, {"x": np.float32([1, 2, 3]), "v": normal(4)}), [np.exp(normal(4))])
    with pytest.raises(burnish.RunError, match="If node 'y': it takes its else_branch, which cannot run: Add node 'b'"):
        session.run(None, {"x": np.float32([-1, -2, -3]), "v": normal(4)})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(seq(float[2]) s) => (y) { y = SequenceAt(s, one) }", "input 's': .*must be tensors.*a tensor for each"),
        ("(optional(float[2]) s) => (y) { y = OptionalHasElement(s) }", "input 's': .*must be tensors"),
        ("(float[2] x) => (y) { y = SplitToSequence(x) }", "output 'y': .*must be tensors.*ConcatFromSequence"),
        ("(float[2] x) => (optional(float[2]) y) { y = Optional(x) }", "output 'y': .*OptionalGetElement"),
        ("(float[2] x) => (y) { s = SplitToSequence(x)  y = Relu(s) }", "its input 'X' cannot be a sequence"),
        ("(float[2] x) => (y) { y = SequenceLength(x) }", "cannot be float32"),
        ("(float[2] x) => (y) { s = SplitToSequence(x)  y = SequenceAt(s, two) }", "position 2 is out of range"),
        ("(float[2] x) => (y) { s = SplitToSequence(x, nought)  y = SequenceLength(s) }", "at least 1"),
        ("(float[2] x) => (y) { s = SequenceEmpty()  e = SequenceErase(s)  y = SequenceLength(e) }", "length 0"),
        (
            "(float[2] x) => (y) { s = SplitToSequence(x)  t = SequenceInsert(s, one)  y = SequenceLength(t) }",
            "go into",
        ),
        (
            "(float[2] x, float v, int64 p) => (y) { s = SequenceConstruct(x, v)  y = SequenceAt(s, p) }",
            r"holds both float32\[2\] and float32\[\]",
        ),
    ],
)
def test_refusals(text, message):
    with pytest.raises(burnish.ModelError, match=message):
        burnish.compile(model(f"g {text}"))
