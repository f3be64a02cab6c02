"""Seeded random graphs whose sizes and control flow depend on data, mixed with the moves of random_graphs.py."""

import math
from contextlib import contextmanager

import numpy as np
from ml_models import random_trees
from models import build, reference
from onnx import TensorProto, helper
from random_graphs import MOVES, Generator, random_graph

DOMAINS = {"com.microsoft": 1, "ai.onnx.ml": 3}
CLEAR_GAP = 1e-3  # rounding cannot change which of two values so far apart is the larger


def replaced(shape, axis, extent):
    return [*shape[:axis], extent, *shape[axis + 1 :]]


def untyped(*names):
    return list(map(helper.make_empty_tensor_value_info, names))


def counter_and_condition(*names):
    return map(helper.make_tensor_value_info, names, (TensorProto.INT64, TensorProto.BOOL), ([], []))


class LateGenerator(Generator):
    """`shapes` has the sizes that the float tensors take on these inputs. The compiler cannot know them."""

    def __init__(self, seed):
        super().__init__(seed)
        self.depth = 0  # of subgraphs

    def move(self, x, shape):
        late = LATE_MOVES + (CONTROL_MOVES if self.depth < 2 else []) + (MOVES_BY_VALUE if not self.depth else [])
        getattr(self, self.random.choice(self.random.choice([MOVES, late])))(x, shape)

    def model(self, inputs, outputs):
        model = build(self.nodes, inputs, outputs, self.weights)
        model.opset_import.extend(helper.make_opsetid(*each) for each in DOMAINS.items())
        return model

    def value(self, name):
        """What a tensor of the outermost graph holds."""
        return self.feeds[name] if name in self.feeds else reference(self.model(self.feeds, [name]), self.feeds)[0]

    def measured(self, name):
        """Let later moves use a float tensor whose shape is best found by running the graph."""
        self.shapes[name] = self.value(name).shape
        return name

    def feed_list(self, array):
        self.lists.add(name := self.feed(array))
        return name

    def late(self, values):
        """Integers that the compiler cannot see. Some elements of a list may be constants nonetheless."""
        values = np.array(values, np.int64)
        if values.size < 2 or values.size > 4 or self.random.random() < 0.5:
            return self.feed_list(values)
        return self.other("Concat", [self.maybe_late([value]) for value in values], axis=0)

    def maybe_late(self, values):
        return self.random.choice([self.feed, self.constant])(np.array(values, np.int64))

    def axis(self, shape):
        return self.random.randrange(len(shape))

    def floats(self, name):
        return self.other("Cast", [name], to=TensorProto.FLOAT)

    def total(self, name):
        """A moderate scalar that depends on every element, and exists even if there is none."""
        flat = self.other("Reshape", [name, self.integers([-1])])
        padded = self.other("Concat", [flat, self.constant(np.float32([0.5]))], axis=0)
        return self.other("ReduceMean", [padded], keepdims=0)

    def threshold(self, values):
        """A number that some of the values may exceed, and that none is near."""
        edges = np.unique([-99, *values.flat, 99])
        return np.float32(self.random.choice([*((edges[1:] + edges[:-1]) / 2)[np.diff(edges) > CLEAR_GAP]]))

    def above(self, x):
        return self.other("Greater", [x, self.constant(self.threshold(self.value(x)))])

    # Sizes from integer inputs

    def late_slice(self, x, shape):
        if shape:
            axis, step = self.axis(shape), self.random.choice([1, 1, 1, 2, -1, -2])
            start, end = sorted(self.random.randint(0, shape[axis] + 1) for _ in range(2))
            start, end = (start, end + 1) if step > 0 else (end, start - shape[axis] - 2)
            bounds = [self.maybe_late([start]), self.late([end]), self.integers([axis]), self.maybe_late([step])]
            self.node("Slice", [x, *bounds], replaced(shape, axis, len(range(shape[axis])[start:end:step])))

    def late_reshape(self, x, shape):
        if left := math.prod(shape):
            target = [self.random.choice([n for n in range(1, 33) if left % n == 0])]
            target += [left // target[0], 1][: self.random.randint(1, 2)]
            asked = replaced(target, self.axis(target), -1) if self.random.random() < 0.5 else target
            self.node("Reshape", [x, self.late(asked)], target)

    def late_range(self, x, shape):
        if shape:
            start, step = self.random.randint(-3, 3), self.random.choice([1, 2, -1])
            bounds = self.maybe_late(start), self.late(start + step * shape[-1]), self.maybe_late(step)
            self.node("Add", [x, self.other("Sin", [self.floats(self.other("Range", bounds))])], shape)

    def late_expand(self, x, shape):
        if 0 not in shape:
            target = [self.size(), *(self.size() if n == 1 else n for n in shape)][len(shape) >= 4 :]
            self.node("Expand", [x, self.late(target)], target)

    def late_broadcast(self, x, shape):
        """Only the run shows whether the other operand has an extent of 1."""
        if shape:
            axis = self.axis(shape)
            end = self.random.choice([1, shape[axis]])
            part = self.other(
                "Slice", [self.operand(shape), self.integers([0]), self.late([end]), self.integers([axis])]
            )
            self.node(self.random.choice(["Add", "Mul", "Max"]), self.random.sample([x, part], 2), shape)

    def late_fill(self, x, shape):
        half = helper.make_tensor("half", TensorProto.FLOAT, [1], [0.5])
        self.node("Max", [x, self.other("ConstantOfShape", [self.late(shape)], value=half)], shape)

    def late_tile(self, x, shape):
        if shape:
            repeats = [self.random.choice([1, 1, 1, 2, 3]) for _ in shape]
            self.node("Tile", [x, self.late(repeats)], np.multiply(shape, repeats).tolist())

    def late_pad(self, x, shape):
        if shape and 0 not in shape:
            axis, mode = self.axis(shape), self.random.choice(["constant", "edge", "reflect"])
            pads = [self.random.randint(0, min(shape[axis] - 1, 3)) for _ in range(2)]
            inputs = [x, self.late(pads), self.constant(np.float32(0.5)), self.integers([axis])]
            self.node("Pad", inputs, replaced(shape, axis, shape[axis] + sum(pads)), mode=mode)

    def late_resize(self, x, shape):
        if len(shape) in (2, 4) and 0 not in shape:
            factors = [1] * (len(shape) - 2) + [self.random.choice([1, 2, 4]) for _ in range(2)]
            target, mode = np.multiply(shape, factors).tolist(), self.random.choice(["nearest", "linear"])
            given = (
                [self.feed_list(np.float32(factors))]
                if self.random.random() < 0.5
                else ["", self.feed_list(np.int64(target))]
            )
            self.node("Resize", [x, "", *given], target, mode=mode)

    def top_k(self, x, shape):
        if shape and 0 not in shape:
            axis = self.axis(shape)
            k, largest = self.random.randint(1, shape[axis]), self.random.randint(0, 1)
            best, _ = self.several("TopK", [x, self.maybe_late([k])], 2, axis=axis, largest=largest)
            self.shapes[best] = tuple(replaced(shape, axis, k))

    def cumulative_sum(self, x, shape):
        if shape:
            axis, flags = self.axis(shape), {name: self.random.randint(0, 1) for name in ("exclusive", "reverse")}
            sums = self.other("CumSum", [x, self.integers(axis)], **flags)
            self.node("Mul", [sums, self.constant(np.float32(1 / (1 + shape[axis])))], shape)

    # Sizes from computed values

    def non_zero(self, x, shape):
        if shape:
            places = self.other("Transpose", [self.other("NonZero", [self.above(x)])])
            self.measured(self.other("GatherND", [x, places]) if 0 not in shape else self.floats(places))

    def compress(self, x, shape):
        if shape and 0 not in shape:
            axis = self.axis(shape)
            others = self.integers([n for n in range(len(shape)) if n != axis])
            means = self.other("ReduceMean", [x, others], keepdims=0, noop_with_empty_axes=1)
            self.measured(self.other("Compress", [x, self.above(means)], axis=axis))

    def unique(self, x, shape):
        if shape and 0 not in shape:
            keys = self.other("Add", [self.floats(self.above(x)), self.floats(self.above(x))])
            along = {"axis": self.axis(shape)} if self.random.random() < 0.5 else {}
            values, *others = self.several("Unique", [keys], 4, sorted=self.random.randint(0, 1), **along)
            self.measured(self.other("Sin", [self.floats(self.random.choice(others))]))
            self.measured(values)

    def suppress(self, x, shape):
        """The slices of `x` go with the boxes. No overlap of such small whole numbers is near the limit."""
        if shape and 0 not in shape and shape[axis := self.axis(shape)] < 200:
            batches, classes = self.random.randint(1, 2), self.random.randint(1, 3)
            boxes = self.feed(np.float32(self.numpy.integers(0, 6, (batches, shape[axis], 4))))
            scores = self.feed(self.values([batches, classes, shape[axis]]))
            limits = self.maybe_late([self.size()]), *(self.constant(np.float32([v])) for v in (0.3137, -0.5))
            chosen = self.other("NonMaxSuppression", [boxes, scores, *limits])
            self.measured(
                self.other("Gather", [x, self.other("Gather", [chosen, self.integers(2)], axis=1)], axis=axis)
            )

    # Control flow

    @contextmanager
    def subgraph(self):
        """Collects nodes in a list of their own. They may use the outer graph's tensors."""
        outer, self.nodes, self.shapes = (self.nodes, self.shapes), [], dict(self.shapes)
        self.depth += 1
        yield self.nodes
        self.depth -= 1
        self.nodes, self.shapes = outer

    def grown(self, x, shape):
        """Make a few moves from `x` in a subgraph, and return the last result and its shape."""
        x = self.node("Tanh", [x], shape)
        for _ in range(self.random.randint(0, 3)):
            self.move(x, self.shapes[x])
            if math.prod(self.shapes[last := list(self.shapes)[-1]]) <= 10_000:
                x = last
        return x, self.shapes[x]

    def branch(self, x, shape):
        """The branches' results get the same rank, but seldom the same shape."""
        graphs, shapes, rank = [], [], self.random.choice([1, 2])
        for _ in range(2):
            with self.subgraph() as nodes:
                y, own = self.grown(x, shape)
                if rank == 1:
                    y, own = self.other("Reshape", [y, self.integers([-1])]), [math.prod(own)]
                else:
                    y, own = self.other("Flatten", [y], axis=len(own[:1])), [math.prod(own[:1]), math.prod(own[1:])]
            graphs.append(helper.make_graph(nodes, self.name(), [], untyped(y)))
            shapes.append(own)
        taken = self.random.randint(0, 1)
        self.node("If", [self.feed(np.array(bool(taken)))], shapes[taken], else_branch=graphs[0], then_branch=graphs[1])

    def loop(self, x, shape):
        """One state keeps its shape, and another grows or shrinks. The loop ends by its count or by its condition."""
        steps, grows, limit = self.random.randint(1, 4), self.random.random() < 0.7, self.random.choice("nnccb")
        number, going, fixed, changing = (self.name() for _ in range(4))
        with self.subgraph() as nodes:
            y, own = self.grown(fixed, shape)
            moved = self.other("Tanh", [self.other("Add", [fixed, self.total(y)])])
            if grows:
                changed = self.other("Concat", [changing, self.other("Unsqueeze", [y, self.integers([0])])], axis=0)
            else:
                changed = self.other("Neg", [self.other("Slice", [changing, *map(self.integers, ([1], [99]))])])
            go = self.other("Identity", [going]) if limit == "n" else self.other("Less", [number, self.late(steps - 1)])
            scanned = [self.other("Add", [y, self.total(changing)]), self.total(changed)]
        states = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in (fixed, changing))
        inputs = [*counter_and_condition(number, going), *states]
        body = helper.make_graph(nodes, self.name(), inputs, untyped(go, moved, changed, *scanned))
        count = {"n": self.maybe_late, "c": lambda _: "", "b": lambda n: self.maybe_late(n + 2)}[limit](steps)
        rows = self.random.choice([0, 1, 2] if grows else [3, 5])
        if rows == 0:
            # If all parts are empty, onnxruntime's Concat takes the first one's shape. With the state first, it would
            # return a whole row of uninitialised memory when other inputs make the new row empty.
            next(node for node in body.node if changed in node.output).input.reverse()
        first = self.random.choice([self.feed, self.constant])(self.values([rows, *own]))
        results = self.several("Loop", [count, self.constant(True), x, first], 4, body=body)
        shapes = [shape, [rows + steps if grows else max(rows - steps, 0), *own], [steps, *own], [steps]]
        for name, each in self.random.sample(list(zip(results, shapes, strict=True)), self.random.randint(1, 4)):
            self.shapes[name] = tuple(each)

    def parts(self, x, shape):
        """Split `x` into a sequence, change that, and take an element or join them all."""
        if shape and 0 not in shape:
            axis = self.axis(shape)
            cuts = sorted(self.random.sample(range(1, shape[axis]), min(shape[axis] - 1, self.random.randint(0, 3))))
            lengths = np.diff([0, *cuts, shape[axis]]).tolist()
            if self.random.random() < 0.5:
                sequence = self.other(
                    "SplitToSequence", [x, self.random.choice([self.late, self.integers])(lengths)], axis=axis
                )
            else:
                length = max(lengths)
                lengths = [min(length, shape[axis] - start) for start in range(0, shape[axis], length)]
                sequence = self.other("SplitToSequence", [x, self.maybe_late(length)], axis=axis)
            for _ in range(self.random.randint(0, 2)):
                place = self.random.randrange(-len(lengths), len(lengths))
                if len(lengths) > 1 and self.random.random() < 0.4:
                    sequence = self.other("SequenceErase", [sequence, self.maybe_late(place)])
                    del lengths[place]
                else:
                    lengths.insert(place, length := self.size())
                    new = self.operand(replaced(shape, axis, length))
                    sequence = self.other("SequenceInsert", [sequence, new, self.maybe_late(place)])
            place = self.random.randrange(-len(lengths), len(lengths))
            if self.random.random() < 0.5:
                self.node("SequenceAt", [sequence, self.maybe_late(place)], replaced(shape, axis, lengths[place]))
            else:
                self.node("ConcatFromSequence", [sequence], replaced(shape, axis, sum(lengths)), axis=axis)

    def collect(self, x, shape):
        """A loop appends to a sequence, as one over a Python list does when it is exported."""
        steps, (number, go, sequence) = self.random.randint(1, 4), [self.name() for _ in range(3)]
        with self.subgraph() as nodes:
            y, own = self.grown(self.other("Add", [x, self.floats(number)]), shape)
            results = untyped(self.other("Identity", [go]), self.other("SequenceInsert", [sequence, y]))
        inputs = [
            *counter_and_condition(number, go),
            helper.make_tensor_sequence_value_info(sequence, TensorProto.FLOAT, None),
        ]
        body = helper.make_graph(nodes, self.name(), inputs, results)
        filled = self.other(
            "Loop", [self.maybe_late(steps), self.constant(True), self.other("SequenceEmpty", [])], body=body
        )
        if own and self.random.random() < 0.5:
            axis = self.axis(own)
            self.node("ConcatFromSequence", [filled], replaced(own, axis, steps * own[axis]), axis=axis)
        elif self.random.random() < 0.5:
            self.node("SequenceAt", [filled, self.maybe_late(self.random.randrange(-steps, steps))], own)
        else:
            axis = self.random.randint(0, len(own))
            self.node("ConcatFromSequence", [filled], [*own[:axis], steps, *own[axis:]], axis=axis, new_axis=1)

    # Other operators

    def noise(self, x, shape):
        """Noise is scaled away by an input, since onnxruntime has another generator."""
        kind = self.random.choice(["RandomNormalLike", "RandomUniformLike"])
        drawn = self.other(kind, [x], seed=float(self.random.randrange(9)))
        self.node("Add", [x, self.other("Mul", [drawn, self.feed(np.zeros((), np.float32))])], shape)

    def contrib(self, x, shape):
        if shape and 0 not in shape:
            vector, ours = self.constant(self.values(shape[-1:])), {"domain": "com.microsoft"}
            if len(shape) == 3 and self.random.random() < 0.7:
                self.node("SkipLayerNormalization", [x, self.operand(shape), vector], shape, epsilon=0.1, **ours)
            elif len(shape) >= 2 and self.random.random() < 0.5:
                weights = self.operand([n := self.size(), shape[-1]], shape[-1] ** -0.5)
                self.node("FusedMatMul", [x, weights], [*shape[:-1], n], transB=1, alpha=0.5, **ours)
            else:
                self.node(self.random.choice(["BiasGelu", "FastGelu"]), [x, vector], shape, **ours)

    def classical(self, x, shape):
        if len(shape) == 2 and 0 not in shape:
            targets, ours = self.random.randint(1, 3), {"domain": "ai.onnx.ml"}
            if self.random.random() < 0.5:
                offset, scale = self.values([2, shape[1]]).tolist()
                x = self.node("Scaler", [x], shape, offset=offset, scale=scale, **ours)
            weights = self.values([targets * shape[1]], shape[1] ** -0.5).tolist()
            self.node("LinearRegressor", [x], [shape[0], targets], coefficients=weights, targets=targets, **ours)

    def forest(self, x, shape):
        if len(shape) == 2 and 0 not in shape:
            trees = random_trees(self.numpy, "target", [3, 9, 1], shape[1], lambda _: dict(enumerate(self.values([2]))))
            values = self.value(x)
            trees["nodes_values"] = [float(self.threshold(values)) for _ in trees["nodes_values"]]
            self.node("TreeEnsembleRegressor", [x], [shape[0], 2], n_targets=2, domain="ai.onnx.ml", **trees)


LATE_MOVES = [
    *("late_slice", "late_reshape", "late_range", "late_expand", "late_fill", "late_tile", "late_pad", "late_resize"),
    *("late_slice", "top_k", "cumulative_sum", "noise", "contrib", "classical", "parts", "late_broadcast"),
]
CONTROL_MOVES = ["branch", "branch", "loop", "loop", "collect"]
MOVES_BY_VALUE = ["non_zero", "compress", "compress", "unique", "suppress", "forest"]


def late_graph(seed, free_dims=False):
    """A model and its inputs, as `random_graph` gives them."""
    return random_graph(seed, free_dims, LateGenerator)


def nearby_inputs(feeds, seed):
    """The inputs, each time with one integer moved or one bool flipped. The model may well refuse those."""
    random = np.random.default_rng(seed)
    for name, array in feeds.items():
        if array.dtype.kind in "ib" and array.size:
            changed, place = array.copy(), random.integers(array.size)
            old = array.flat[place]
            changed.flat[place] = not old if array.dtype == bool else old + random.choice([-2, -1, 1, 3])
            yield feeds | {name: changed}
