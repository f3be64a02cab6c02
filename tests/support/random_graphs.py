"""Seeded random ONNX graphs on awkward sizes."""

import itertools
import math
import random

import numpy as np
import pytest
from models import build
from onnx import helper

SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 31]


class Generator:
    """Grows a graph one node at a time. Values stay moderate, so that one tolerance fits all."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numpy = np.random.default_rng(seed)
        self.nodes, self.feeds, self.weights, self.shapes = [], {}, {}, {}
        self.numbers = itertools.count()
        self.lists = set()  # the inputs whose length decides a rank, and so is never free

    def size(self):
        return self.random.choice(SIZES)

    def values(self, shape, scale=1.0):
        return np.asarray(self.numpy.standard_normal(shape) * scale, np.float32)

    def constant(self, array):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(array)
        return name

    def feed(self, array):
        self.feeds[name := f"x{len(self.feeds)}"] = array
        return name

    def operand(self, shape, scale=1.0):
        """A weight, an input, or an earlier result of this shape."""
        alike = [name for name, known in self.shapes.items() if known == tuple(shape)]
        if alike and scale == 1 and self.random.random() < 0.5:
            return self.random.choice(alike)
        return self.random.choice([self.constant, self.constant, self.feed])(self.values(shape, scale))

    def name(self):
        return f"t{next(self.numbers)}"

    def several(self, op_type, inputs, count, **attributes):
        """Add a node with `count` outputs. Later moves use only those that are given a shape in `shapes`."""
        names = [self.name() for _ in range(count)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        return names

    def other(self, op_type, inputs, **attributes):
        return self.several(op_type, inputs, 1, **attributes)[0]

    def node(self, op_type, inputs, shape, **attributes):
        self.shapes[name := self.other(op_type, inputs, **attributes)] = tuple(shape)
        return name

    def model(self, inputs, outputs):
        return build(self.nodes, inputs, outputs, self.weights)

    def move(self, x, shape):
        getattr(self, self.random.choice(MOVES))(x, shape)

    def integers(self, values):
        return self.constant(np.array(values, np.int64))

    # Each move takes a tensor and its shape, and adds to the graph if it can.

    def unary(self, x, shape):
        kinds = ["Relu", "Tanh", "Sigmoid", "Erf", "Neg", "Abs", "Gelu", "LeakyRelu", "HardSwish"]
        self.node(self.random.choice(kinds), [x], shape)

    def binary(self, x, shape):
        other = [n if self.random.random() < 0.7 else 1 for n in shape][self.random.choice([0, 0, 1, 2]) :]
        operands = self.random.sample([x, self.operand(other)], 2)
        self.node(self.random.choice(["Add", "Add", "Sub", "Mul", "Max", "Min"]), operands, shape)

    def where(self, x, shape):
        mask = self.feed(np.asarray(self.numpy.random(shape[-2:]) < 0.5))
        self.node("Where", [mask, x, self.operand(shape)], shape)

    def transpose(self, x, shape):
        if shape:
            order = self.random.sample(range(len(shape)), len(shape))
            self.node("Transpose", [x], [shape[axis] for axis in order], perm=order)

    def reshape(self, x, shape):
        left, target = math.prod(shape), []
        for _ in range(self.random.randint(0, 3) if left else 0):
            target.append(self.random.choice([n for n in range(1, 33) if left % n == 0]))
            left //= target[-1]
        if left:
            self.node("Reshape", [x, self.integers([*target, -1])], [*target, left])

    def slice(self, x, shape):
        if shape:
            axis = self.random.randrange(len(shape))
            reach = shape[axis] + 1
            step = self.random.choice([1, 1, 2, 3, -1, -2])
            low, high = sorted(self.random.randint(0, reach) for _ in range(2))
            start, end = (low, high + 1) if step > 0 else (high, low - reach - 1)
            count = len(range(shape[axis])[start:end:step])
            bounds = [self.integers([value]) for value in (start, end, axis, step)]
            self.node("Slice", [x, *bounds], [*shape[:axis], count, *shape[axis + 1 :]])

    def concat(self, x, shape):
        if shape:
            axis = self.random.randrange(len(shape))
            extra = self.random.choice([shape[axis], self.size(), 0])
            parts = self.random.sample([x, self.operand([*shape[:axis], extra, *shape[axis + 1 :]])], 2)
            self.node("Concat", parts, [*shape[:axis], shape[axis] + extra, *shape[axis + 1 :]], axis=axis)

    def pad(self, x, shape):
        if shape and 0 not in shape:
            mode = self.random.choice(["constant", "constant", "edge", "reflect"])
            pads = [self.random.choice([0, 0, min(1, n - 1), min(2, n - 1)]) for n in shape * 2]
            grown = [n + pads[axis] + pads[axis + len(shape)] for axis, n in enumerate(shape)]
            self.node("Pad", [x, self.integers(pads), self.constant(np.float32(0.5))], grown, mode=mode)

    def expand(self, x, shape):
        if 0 not in shape:
            target = [self.size(), *(self.size() if n == 1 else n for n in shape)][len(shape) >= 4 :]
            self.node("Expand", [x, self.integers(target)], target)

    def gather(self, x, shape):
        if shape and 0 not in shape:
            axis = self.random.randrange(len(shape))
            indices = self.numpy.integers(-shape[axis], shape[axis], [self.size()][: self.random.randint(0, 1)])
            source = self.random.choice([self.feed, self.constant])(np.asarray(indices))
            self.node("Gather", [x, source], [*shape[:axis], *indices.shape, *shape[axis + 1 :]], axis=axis)

    def reduce(self, x, shape):
        if shape and 0 not in shape:
            axes = self.random.sample(range(len(shape)), self.random.randint(1, min(len(shape), 2)))
            keep = self.random.random() < 0.6
            kind = self.random.choice(["ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin"])
            reduced = [1 if axis in axes else n for axis, n in enumerate(shape) if keep or axis not in axes]
            result = self.node(kind, [x, self.integers(axes)], reduced, keepdims=keep)
            if keep and self.random.random() < 0.7:
                self.node("Sub", [x, result], shape)

    def softmax(self, x, shape):
        if shape:
            self.node(self.random.choice(["Softmax", "LogSoftmax"]), [x], shape, axis=self.random.randrange(len(shape)))

    def layer_norm(self, x, shape):
        if shape and 0 not in shape:
            axis = self.random.randrange(len(shape))
            scale, bias = (self.constant(self.values(shape[axis:])) for _ in range(2))
            self.node("LayerNormalization", [x, scale, bias], shape, axis=axis, epsilon=0.1)

    def matmul(self, x, shape):
        if len(shape) >= 2 and 0 not in shape:
            n, batch = self.random.choice([*SIZES, 24, 48, 65]), self.random.choice([(), shape[:-2]])
            if self.random.random() < 0.8:
                self.node("MatMul", [x, self.operand([*batch, shape[-1], n], shape[-1] ** -0.5)], [*shape[:-1], n])
            else:
                left = self.operand([*batch, n, shape[-2]], shape[-2] ** -0.5)
                self.node("MatMul", [left, x], [*shape[:-2], n, shape[-1]])

    def window(self, spatial, dilate):
        kernel = [self.random.randint(1, min(n, 4)) for n in spatial]
        dilations = [
            2 if dilate and 2 * k <= n and self.random.random() < 0.2 else 1
            for k, n in zip(kernel, spatial, strict=True)
        ]
        strides = [self.random.choice([1, 1, 2, 3]) for _ in spatial]
        pads = [self.random.randint(0, k - 1) for k in kernel * 2]
        sizes = [
            (n + pads[a] + pads[a + len(spatial)] - (kernel[a] - 1) * dilations[a] - 1) // strides[a] + 1
            for a, n in enumerate(spatial)
        ]
        return sizes, {"kernel_shape": kernel, "strides": strides, "pads": pads, "dilations": dilations}

    def conv(self, x, shape):
        if 3 <= len(shape) <= 5 and 0 not in shape:
            sizes, attributes = self.window(shape[2:], dilate=True)
            groups = self.random.choice([1, 1, shape[1], *(n for n in (2, 4) if shape[1] % n == 0)])
            filters = groups * (self.size() if groups < 5 else self.random.choice([1, 1, 2]))
            form = [filters, shape[1] // groups, *attributes["kernel_shape"]]
            inputs = [x, self.operand(form, math.prod(form[1:]) ** -0.5), self.operand([filters])]
            self.node(
                "Conv", inputs[: self.random.randint(2, 3)], [shape[0], filters, *sizes], group=groups, **attributes
            )

    def pool(self, x, shape):
        if 3 <= len(shape) <= 5 and 0 not in shape:
            sizes, attributes = self.window(shape[2:], dilate=False)
            if self.random.random() < 0.5:
                self.node("MaxPool", [x], [*shape[:2], *sizes], **attributes)
            else:
                including = self.random.randint(0, 1)
                self.node("AveragePool", [x], [*shape[:2], *sizes], count_include_pad=including, **attributes)


MOVES = [
    *("unary", "binary", "where", "transpose", "reshape", "slice", "concat", "pad", "expand", "gather"),
    *("reduce", "softmax", "layer_norm", "matmul", "conv", "pool", "unary", "binary", "matmul", "conv", "transpose"),
]


def random_graph(seed, free_dims=False, kind=Generator):
    """A model and its inputs. With `free_dims`, most of the inputs' dimensions have names instead of sizes."""
    generator = kind(seed)
    choose = generator.random
    shape = [generator.size() for _ in range(choose.choice([1, 2, 3, 3, 4, 4, 4]))]
    generator.shapes[generator.feed(generator.values(shape))] = tuple(shape)
    wanted = choose.randint(2, 10)
    while len(generator.shapes) <= wanted:
        usable = [name for name, shape in generator.shapes.items() if math.prod(shape) <= 40_000] or ["x0"]
        x = usable[-1] if choose.random() < 0.8 else choose.choice(usable)
        generator.move(x, generator.shapes[x])
    used = {name for node in generator.nodes for name in node.input}
    outputs = [name for name in list(generator.shapes)[1:] if name not in used or choose.random() < 0.1]
    fixed = {0, 1, *choose.sample(SIZES, 2)} if free_dims else None
    inputs = {
        name: (
            array.dtype,
            [n if fixed is None or n in fixed or name in generator.lists else f"n{n}" for n in array.shape],
        )
        for name, array in generator.feeds.items()
    }
    return generator.model(inputs, outputs), generator.feeds


def seeds(first, quick, slow):
    more = range(first + quick, first + quick + slow)
    return [*range(first, first + quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in more)]
