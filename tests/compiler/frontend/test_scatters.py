"""Scatters that bend the specification as onnxruntime does."""

import numpy as np
import pytest
from models import check, normal, parse


@pytest.mark.parametrize("reduction", ["max", "min"])
def test_scatters_take_max_and_min_from_opset_16(reduction):
    text = f"""g (float[5] x, int64[9] i, int64[9, 1] j, float[9] u) => (y, z) {{
        y = ScatterElements<reduction="{reduction}">(x, i, u)  z = ScatterND<reduction="{reduction}">(x, j, u) }}"""
    places = np.arange(9) % 4
    check(parse(text, opset=16), {"x": normal(5), "i": places, "j": places[:, None], "u": normal(9)})
