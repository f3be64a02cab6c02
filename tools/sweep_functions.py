"""Compares the inline functions of float32 with libm's float64 functions, and prints the figures of docs/operators.md.

On every float32, each function takes a few minutes. Pow gets a second argument with each, which is made so that the
results spread over the whole range of float32.
"""

import argparse

import numpy as np
import onnx.parser

import burnish

FUNCTIONS = (
    *("Exp", "Expm1", "Sinh", "Cosh", "Tanh", "Erf", "Log", "Log1p", "Asinh", "Acosh", "Atanh"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Pow"),
)
CHUNK = 1 << 20
# The error is counted in units in the last place (ulps) of the true value, which are 2**-149 for subnormal numbers.
MODEL = """<ir_version: 10, opset_import: ["": 29]>
g (float[n] x, float[n] y) => (worst, wrong) <double least = {{1.1754943508222875e-38}}, double unit = {{8388608}},
                                              int32 exponent = {{2139095040}}, double zero = {{0}}> {{
    wide_x = Cast<to=11>(x)  wide_y = Cast<to=11>(y)
    got = {function}({arguments})  true = {function}({wide_arguments})  nearest = Cast<to=1>(true)
    wide_got = Cast<to=11>(got)  difference = Sub(wide_got, true)  error = Abs(difference)
    bits = BitCast<to=6>(nearest)  power_bits = BitwiseAnd(bits, exponent)  power = BitCast<to=1>(power_bits)
    wide_power = Cast<to=11>(power)  floor = Max(wide_power, least)  ulp = Div(floor, unit)  ulps = Div(error, ulp)
    got_nan = IsNaN(got)  true_nan = IsNaN(nearest)  got_inf = IsInf(got)  true_inf = IsInf(nearest)
    nans = Xor(got_nan, true_nan)  infinities = Xor(got_inf, true_inf)  differs = Or(nans, infinities)
    counted = Cast<to=7>(differs)  wrong = ReduceSum<keepdims=0>(counted)
    special = Or(true_nan, true_inf)  finite_ulps = Where(special, zero, ulps)
    worst = ReduceMax<keepdims=0>(finite_ulps)
}}"""


def exponents_for(x: np.ndarray) -> np.ndarray:
    """Exponents that take x to between 2**-150 and 2**128. They are whole numbers where x is negative."""
    with np.errstate(all="ignore"):
        y = np.random.default_rng(0).uniform(-150, 128, len(x)).astype(np.float32) / np.log2(np.abs(x))
    return np.where(x < 0, np.rint(y), y)


def sweep(function: str, target: str, stride: int) -> str:
    arguments = ("x", "y") if function == "Pow" else ("x",)
    wide_arguments = ", ".join(f"wide_{name}" for name in arguments)
    text = MODEL.format(function=function, arguments=", ".join(arguments), wide_arguments=wide_arguments)
    session = burnish.compile(onnx.parser.parse_model(text), target=target).session()
    results = []
    for start in range(0, 2**32, CHUNK * stride):
        x = np.arange(start, min(start + CHUNK * stride, 2**32), stride, dtype=np.uint32).view(np.float32)
        results.append(session.run(None, {"x": x, "y": exponents_for(x) if function == "Pow" else x}))
    worst, wrong = zip(*results, strict=True)
    return f"{function}: at most {max(worst):.2f} ulps; {sum(wrong)} wrong NaNs or infinities"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", default="native")
    parser.add_argument("--stride", type=int, default=1, help="take every n-th float32; an odd n is best")
    parser.add_argument("--functions", nargs="+", default=FUNCTIONS, choices=FUNCTIONS)
    options = parser.parse_args()
    for name in options.functions:
        print(sweep(name, options.target, options.stride), flush=True)
