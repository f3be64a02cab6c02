"""Random programs that edit and exchange lists in nested loops and branches, compared with onnxruntime."""

from itertools import count

import numpy as np
import pytest
from guarded import guarded_session, run_with_guarded_ports
from models import assert_same, check, normal, parse, reference

LISTS = 3


class Program:
    """Every list keeps at least one element, and each element has two columns."""

    def __init__(self, seed):
        self.random, self.numbers = np.random.default_rng(seed), count()

    def name(self):
        return f"v{next(self.numbers)}"

    def node(self, lines, text):
        lines.append(f"{(name := self.name())} = {text}")
        return name

    def position(self, lines, sequence, counter):
        if self.random.random() < 0.5:
            return self.random.choice(["nought", "last"])
        return self.node(lines, f"Mod({counter}, {self.node(lines, f'SequenceLength({sequence})')})")

    def element(self, lines, lists, counter):
        if self.random.random() < 0.25:
            return self.random.choice(["x", "row"])
        source = self.random.choice(lists)
        element = self.node(lines, f"SequenceAt({source}, {self.position(lines, source, counter)})")
        return self.node(lines, self.random.choice(["Cos({})", "MatMul({}, w)", "Identity({})"]).format(element))

    def edit(self, lines, lists, counter):
        source, new = self.random.choice(lists), self.element(lines, lists, counter)
        match self.random.integers(8):
            case 0:
                return self.node(lines, f"SequenceConstruct({new}, row)")
            case 1:
                return self.node(lines, f"SplitToSequence({new}, two)")
            case 2:
                body = (
                    f"m (float[?, 2] {(a := self.name())}) => (float[?, 2] {(b := self.name())}) {{ {b} = Sin({a}) }}"
                )
                return self.node(lines, f"SequenceMap<body = {body}>({source})")
            case 3:
                return self.node(lines, f"SequenceInsert({source}, {new}, {self.position(lines, source, counter)})")
            case 4:
                longer = self.node(lines, f"SequenceInsert({source}, {new})")
                return self.node(lines, f"SequenceErase({longer}, {self.position(lines, longer, counter)})")
        return self.node(lines, f"SequenceInsert({source}, {new})")

    def block(self, lines, lists, counter, depth):
        """Add a few statements, and return the new names of the lists."""
        lists = list(lists)
        for _ in range(self.random.integers(1, 4)):
            if depth and self.random.random() < 0.5:
                control = self.random.choice([self.loop, self.branch])(lines, lists, counter, depth - 1)
                lists = [self.name() for _ in lists]
                lines.append(f"{', '.join(lists)} = {control}")
            else:
                lists[self.random.integers(LISTS)] = self.edit(lines, lists, counter)
        return lists

    def subgraph(self, inputs, lines, lists, counter, depth, outputs=()):
        results = [self.node(lines, f"Identity({each})") for each in self.block(lines, lists, counter, depth)]
        return f"g ({', '.join(inputs)}) => ({', '.join([*outputs, *results])}) {{ {' '.join(lines)} }}"

    def branch(self, lines, lists, counter, depth):
        condition = self.node(lines, f"Cast<to=9>({self.node(lines, f'Mod({counter}, two)')})")
        first, second = (self.subgraph([], [], lists, counter, depth) for _ in range(2))
        return f"If({condition}) <then_branch = {first}, else_branch = {second}>"

    def loop(self, lines, lists, counter, depth):
        t, go, own, states = self.name(), self.name(), [], [self.name() for _ in lists]
        inputs = [f"int64 {t}", f"bool {go}", *(f"seq(float[?, 2]) {each}" for each in states)]
        body = self.subgraph(inputs, own, states, t, depth, [f"bool {self.node(own, f'Identity({go})')}"])
        return f'Loop(n, "", {", ".join(lists)}) <body = {body}>'

    def model(self):
        lines = ["a = SequenceConstruct(row)  b = SplitToSequence(x)  c = SequenceConstruct(x, row)"]
        lists = self.block(lines, self.block(lines, "abc", "n", 2), "n", 1)
        lines += [f"y{k} = ConcatFromSequence<axis=0>({each})" for k, each in enumerate(lists)]
        numbers = {name: np.int64(value) for name, value in {"nought": 0, "two": 2, "last": -1}.items()}
        text = f"g (int64 n, float[m, 2] x, float[1, 2] row) => (y0, y1, y2) {{ {' '.join(lines)} }}"
        return parse(text, w=normal(2, 2) / 2, **numbers)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed >= 4 else ()) for seed in range(80)]
)
@pytest.mark.sampled(every=2)
def test_random_programs(seed):
    sizes = [(3, 5), (0, 1), (4, 2), (1, 3)]
    feeds = [{"n": np.array(n, np.int64), "x": normal(m, 2), "row": normal(1, 2, seed=1)} for n, m in sizes]
    model = Program(seed).model()
    if seed % 4 == 3:
        check(model, *feeds, backends=["c:Loop", "native"])
        return
    session = guarded_session(model)
    for feed in feeds:
        assert_same(run_with_guarded_ports(session, feed), reference(model, feed))
