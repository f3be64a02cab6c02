"""RNN, GRU and LSTM. The inputs of all steps are projected in one product, ahead of the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.activations import ACTIVATIONS, clamp_value
from burnish.compiler.frontend.ops.arguments import choice, require_rank, require_shape
from burnish.compiler.frontend.ops.concat import concatenated
from burnish.compiler.frontend.ops.sources import filled
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import reshaped, transposed
from burnish.compiler.ir.expr import Expr, Tensor, cast, op, select
from burnish.compiler.ir.index import Index, Shape
from burnish.compiler.ir.scalars import INT64

Activation: TypeAlias = Callable[[Expr], Expr]

# Each function comes with the defaults of the parameters that it takes from activation_alpha and activation_beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], dict[str, float]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1, "beta": 0}),
    "elu": (ACTIVATIONS["Elu"], {"alpha": 1}),
    "hardsigmoid": (ACTIVATIONS["HardSigmoid"], {"alpha": 0.2, "beta": 0.5}),
    "leakyrelu": (ACTIVATIONS["LeakyRelu"], {"alpha": 0.01}),
    "relu": (ACTIVATIONS["Relu"], {}),
    "scaledtanh": (lambda x, alpha, beta: alpha * op("tanh", beta * x), {"alpha": 1, "beta": 1}),
    "sigmoid": (ACTIVATIONS["Sigmoid"], {}),
    "softplus": (ACTIVATIONS["Softplus"], {}),
    "softsign": (ACTIVATIONS["Softsign"], {}),
    "tanh": (partial(op, "tanh"), {}),
    "thresholdedrelu": (ACTIVATIONS["ThresholdedRelu"], {"alpha": 1}),
}


@dataclass(frozen=True, slots=True)
class LayerWeights:
    """A layer's W or R, indexed by (direction, gate * units + unit, input feature)."""

    values: Tensor

    def rows(self, node: Context, direction: int, start: Index, count: Index) -> Tensor:
        return node.compute((count, self.values.shape[2]), lambda i: self.values[direction, start + i[0], i[1]])

    def project(self, node: Context, x: Tensor, direction: int, start: Index, count: Index) -> Tensor:
        """Multiply `x` by the transpose of `count` rows of one direction's weights, starting with row `start`."""
        rows = self.rows(node, direction, start, count)
        return node.reduce("add", (*x.shape[:-1], count), x.shape[-1:], lambda i, k: x[i[:-1] + k] * rows[i[-1:] + k])


@dataclass(frozen=True, slots=True)
class _CellStep:
    """What a cell needs for one time step in one direction. Its elements are indexed by (sample, unit)."""

    node: Context
    direction: int
    time: Index
    projected: Tensor  # X times W plus its bias, indexed by (time, sample, gate * units + unit)
    weights: LayerWeights
    bias: Tensor | None
    peepholes: Tensor | None
    activations: Sequence[Activation]

    @property
    def units(self) -> Index:
        return self.weights.values.shape[2]

    def recurrence(self, state: Tensor, first: int, count: int) -> Callable[[Shape, int], Expr]:
        """Multiply `state` by the recurrent weights of `count` gates, starting with gate number `first`.

        Returns a function that gives an element of that product, plus the recurrent bias, by index and gate number.
        """
        start = first * self.units
        result = self.weights.project(self.node, state, self.direction, start, count * self.units)

        def element(i: Shape, gate: int) -> Expr:
            unit = gate * self.units + i[1]
            value = result[i[0], unit - start]
            return (
                value if self.bias is None else value + self.bias[self.direction, self.weights.values.shape[1] + unit]
            )

        return element

    def gate(self, activation: int, i: Shape, gate: int, feedback: Expr) -> Expr:
        """Add the projected input to `feedback`, clip the sum, and apply the activation with this number."""
        total = self.projected[self.time, i[0], gate * self.units + i[1]] + feedback
        limit = self.node.attribute("clip")
        return self.activations[activation](total if limit is None else clamp_value(total, -limit, limit))


def _rnn_cell(step: _CellStep, hidden: Tensor) -> list[Tensor]:
    feedback = step.recurrence(hidden, 0, 1)
    return [step.node.compute(hidden.shape, lambda i: step.gate(0, i, 0, feedback(i, 0)))]


def _gru_cell(step: _CellStep, hidden: Tensor) -> list[Tensor]:
    """Compute the next hidden state. ONNX orders the gates as update, reset, hidden."""
    node, linear_first = step.node, step.node.attribute("linear_before_reset")
    feedback = step.recurrence(hidden, 0, 3 if linear_first else 2)

    def reset(i: Shape) -> Expr:
        return step.gate(0, i, 1, feedback(i, 1))

    last = feedback
    if not linear_first:
        last = step.recurrence(node.compute(hidden.shape, lambda i: reset(i) * hidden[i]), 2, 1)

    def element(i: Shape) -> Expr:
        update = step.gate(0, i, 0, feedback(i, 0))
        candidate = step.gate(1, i, 2, reset(i) * last(i, 2) if linear_first else last(i, 2))
        return (1 - update) * candidate + update * hidden[i]

    return [node.compute(hidden.shape, element)]


def _lstm_cell(step: _CellStep, hidden: Tensor, memory: Tensor) -> list[Tensor]:
    """Compute the next hidden and cell states. ONNX orders the gates as input, output, forget, cell."""
    node, feedback = step.node, step.recurrence(hidden, 0, 4)

    def gate(i: Shape, number: int, cell_state: Tensor) -> Expr:
        total = feedback(i, number)
        if step.peepholes is not None:
            total = total + step.peepholes[step.direction, number * step.units + i[1]] * cell_state[i]
        return step.gate(0, i, number, total)

    def next_memory(i: Shape) -> Expr:
        input_gate = gate(i, 0, memory)
        forget_gate = 1 - input_gate if node.attribute("input_forget") else gate(i, 2, memory)
        return forget_gate * memory[i] + input_gate * step.gate(1, i, 3, feedback(i, 3))

    new = node.compute(memory.shape, next_memory)
    return [node.compute(hidden.shape, lambda i: gate(i, 1, new) * step.activations[2](new[i])), new]


@dataclass(frozen=True, slots=True)
class _LayerType:
    cell: Callable[..., list[Tensor]]
    gates: int
    states: int
    activations: tuple[str, ...]  # the defaults


_LAYER_TYPES = {
    "RNN": _LayerType(_rnn_cell, 1, 1, ("Tanh",)),
    "GRU": _LayerType(_gru_cell, 3, 1, ("Sigmoid", "Tanh")),
    "LSTM": _LayerType(_lstm_cell, 4, 2, ("Sigmoid", "Tanh", "Tanh")),
}


def _activations(node: Context, kind: _LayerType, directions: int) -> list[list[Activation]]:
    """Return the activation functions of each direction, with their parameters bound."""
    count = len(kind.activations)
    names = node.attribute("activations") or kind.activations * directions
    names = [name.decode(errors="replace") if isinstance(name, bytes) else name for name in names]
    if len(names) not in (count * directions, 2 * count) or any(name.lower() not in _ACTIVATIONS for name in names):
        node.fail(f"it needs {count * directions} activations out of {list(_ACTIVATIONS)}, but has {names}")
    given = {name: iter(node.attribute(f"activation_{name}", ())) for name in ("alpha", "beta")}
    chosen: list[Activation] = []
    for name in names:
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = {parameter: next(given[parameter], default) for parameter, default in defaults.items()}
        chosen.append(partial(function, **parameters))
    return [chosen[direction * count : (direction + 1) * count] for direction in range(directions)]


@operator(*_LAYER_TYPES)
def layer_operator(
    node: Context, x: Tensor, input_weights: Tensor, weights: Tensor, *others: Tensor | None
) -> list[Tensor]:
    return recurrent_layer(node, x, LayerWeights(input_weights), LayerWeights(weights), *others)


def recurrent_layer(
    node: Context,
    x: Tensor,
    input_weights: LayerWeights,
    weights: LayerWeights,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
) -> list[Tensor]:
    kind = _LAYER_TYPES[node.origin.op_type]
    direction_flags = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    backwards = direction_flags[choice(node, "direction", direction_flags)]
    directions, batch_first = len(backwards), choice(node, "layout", (0, 1), 0)

    def batch_second(tensor: Tensor, what: str) -> Tensor:
        require_rank(node, tensor, what, 3, 3)
        return transposed(node, tensor, [1, 0, 2]) if batch_first else tensor

    x = batch_second(x, "input")
    require_rank(node, weights.values, "R", 3, 3)
    steps, batch, features = x.shape
    units = node.attribute("hidden_size", weights.values.shape[2])
    width = kind.gates * units
    require_shape(node, input_weights.values, "W", (directions, width, features))
    require_shape(node, weights.values, "R", (directions, width, units))
    require_shape(node, bias, "B", (directions, 2 * width))
    require_shape(node, lengths, "sequence_lens", [batch])
    require_shape(node, peepholes, "P", (directions, 3 * units))
    initial = [
        filled(node, (directions, batch, units), 0, x.dtype) if state is None else batch_second(state, "initial state")
        for state in (hidden, memory)[: kind.states]
    ]
    for state in initial:
        require_shape(node, state, "initial state", (directions, batch, units))

    def within_length(time: Index, sample: Index, value: Expr, otherwise: Expr | float) -> Expr:
        """Return `value` while `time` is within the sample's sequence length, and `otherwise` after that."""
        return value if lengths is None else select(cast(lengths[sample], INT64) > time, value, otherwise)

    def run(direction: int, activations: Sequence[Activation]) -> list[Tensor]:
        """Run one direction. Return the layer's outputs, with extent 1 on the axis of directions."""
        projected = products = input_weights.project(node, x, direction, 0, width)
        if bias is not None:
            projected = node.compute(products.shape, lambda i: products[i] + bias[direction, i[2]])

        def time_at(t: Index) -> Index:
            return steps - 1 - t if backwards[direction] else t

        def advance(t: Index, states: Sequence[Tensor]) -> list[Tensor]:
            def unless_finished(new: Tensor, old: Tensor) -> Tensor:
                return node.compute(old.shape, lambda i: within_length(time_at(t), i[0], new[i], old[i]))

            step = _CellStep(node, direction, time_at(t), projected, weights, bias, peepholes, activations)
            return list(map(unless_finished, kind.cell(step, *states), states))

        def layer(stack: Tensor, index: Index) -> Tensor:
            return node.compute((batch, units), lambda i: stack[(index, *i)])

        histories = node.loop(steps, [layer(state, direction) for state in initial], advance)
        sequence = node.compute(
            (steps, 1, batch, units), lambda i: within_length(i[0], i[2], histories[0][(time_at(i[0]) + 1, *i[2:])], 0)
        )
        return [sequence, *(reshaped(node, layer(history, steps), (1, batch, units)) for history in histories)]

    runs = [run(*each) for each in enumerate(_activations(node, kind, directions))]
    sequence, *finals = (concatenated(node, parts, parts[0].rank - 3) for parts in zip(*runs, strict=True))
    if batch_first:
        return [transposed(node, sequence, [2, 0, 1, 3]), *(transposed(node, final, [1, 0, 2]) for final in finals)]
    return [sequence, *finals]
