"""The com.microsoft operators of dynamically quantised models, which find their activations' scales during the run.

Each is DynamicQuantizeLinear or its results, then MatMulInteger and a rescaling, so its sums are exact.
"""

from dataclasses import dataclass
from typing import Any

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import require_rank, require_shape
from burnish.compiler.frontend.ops.broadcast import require_broadcast
from burnish.compiler.frontend.ops.contrib.declarations import acting_as, contrib
from burnish.compiler.frontend.ops.contrib.elementwise import with_bias
from burnish.compiler.frontend.ops.quantised import integer_matmul, quantise_dynamically
from burnish.compiler.frontend.ops.recurrent import LayerWeights, recurrent_layer
from burnish.compiler.frontend.ops.scales import rescaled, scale_product
from burnish.compiler.frontend.ops.views import reshaped, transposed
from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.index import Index


@contrib("MatMulIntegerToFloat", "A:T B:U a_scale:H b_scale:H a_zero_point:T? b_zero_point:U? bias:H? -> H")
def integer_matmul_to_float(node: Context, *inputs: Any) -> Tensor:
    """The optimiser takes the scales from a Mul, in either order, so they broadcast to the result as they did there."""
    a, b, a_scale, b_scale, a_zero, b_zero, bias = inputs
    sums, scale = integer_matmul(node, a, b, a_zero, b_zero), scale_product(node, a_scale, b_scale)
    require_broadcast(node, scale, sums.shape, "scale")
    # The bias is taken from an Add, where it may have had a shape such as [1, 1, N].
    if bias is not None and bias.shape[:-1] == (1,) * (bias.rank - 1):
        bias = reshaped(node, bias, bias.shape[-1:])
    return with_bias(node, rescaled(node, sums, scale), bias)


@contrib("DynamicQuantizeMatMul", "A:f B:T b_scale:f b_zero_point:T? bias:f?")
def dynamic_matmul(
    node: Context, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None, bias: Tensor | None = None
) -> Tensor:
    a, a_scale, a_zero = quantise_dynamically(node, a)
    return integer_matmul_to_float(node, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@dataclass(frozen=True, slots=True)
class _QuantisedWeights(LayerWeights):
    """Weights with a scale and a zero point for each direction, or for each row. What they multiply is quantised."""

    scale: Tensor
    zero: Tensor

    def project(self, node: Context, x: Tensor, direction: int, start: Index, count: Index) -> Tensor:
        def of_rows(parameter: Tensor) -> Tensor:
            if parameter.rank == 1:
                return node.compute((), lambda _: parameter[direction])
            return node.compute([count], lambda i: parameter[direction, start + i[0]])

        columns = transposed(node, self.rows(node, direction, start, count), [1, 0])
        return dynamic_matmul(node, x, columns, of_rows(self.scale), of_rows(self.zero))


def _layer_weights(node: Context, name: str, weights: Tensor, scale: Tensor, zero: Tensor) -> _QuantisedWeights:
    """The quantiser stores each direction's weights transposed."""
    require_rank(node, weights, name, 3, 3)
    for parameter, what in ((scale, f"{name}_scale"), (zero, f"{name}_zero_point")):
        require_rank(node, parameter, what, 1, 2)
        require_shape(node, parameter, what, (weights.shape[0], weights.shape[2])[: parameter.rank])
    return _QuantisedWeights(transposed(node, weights, [0, 2, 1]), scale, zero)


@contrib(
    "DynamicQuantizeLSTM",
    "X:f W:T R:T B:f? sequence_lens:i? initial_h:f? initial_c:f? P:f? "
    "W_scale:f W_zero_point:T R_scale:f R_zero_point:T",
    activations=list[str] | None,
    activation_alpha=list[float] | None,
    activation_beta=list[float] | None,
    clip=float | None,
    direction="forward",
    hidden_size=int | None,
    input_forget=0,
)
def dynamic_lstm(node: Context, x: Tensor, w: Tensor, r: Tensor, *inputs: Any) -> list[Tensor]:
    """The input has one scale for all steps, and the hidden state of the whole batch a new one at each step."""
    *others, w_scale, w_zero, r_scale, r_zero = inputs
    weights = _layer_weights(node, "W", w, w_scale, w_zero), _layer_weights(node, "R", r, r_scale, r_zero)
    return recurrent_layer(acting_as(node, "LSTM"), x, *weights, *others)
