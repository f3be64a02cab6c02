"""Which axes of a scatter are shared out among tasks."""

import itertools
import random

import pytest
from models import parse

from burnish.compiler.ir.expr import Tensor, const
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Var
from burnish.compiler.ir.scalars import FLOAT32
from burnish.compiler.pipeline import Options, plan
from burnish.compiler.schedule import families
from burnish.compiler.schedule.decisions import Decider, following
from burnish.compiler.schedule.independence import independent_axes
from burnish.target import find_target


def test_no_two_values_of_an_independent_axis_share_an_element():
    choose, found = random.Random(0).choice, 0
    for _ in range(400):
        axes = tuple(Var(choose([2, 3, 4]), f"i{n}") for n in range(3))
        steps = [choose([-2, 0, 1, 1, 2, 3, 4, 6, 8, 12, 24]) for _ in axes]
        offset = 8 + sum(step * axis for step, axis in zip(steps, axes, strict=True))
        stage = Stage(Tensor("y", (256,), FLOAT32, "variable"), axes, (offset,), const(0, FLOAT32), "scatter")
        for axis in independent_axes(stage):
            found, owners, n = found + 1, {}, axes.index(axis)
            for point in itertools.product(*(range(each.extent) for each in axes)):
                place = sum(step * value for step, value in zip(steps, point, strict=True))
                assert owners.setdefault(place, point[n]) == point[n]
    assert found > 200


def test_a_scatter_that_reads_other_elements_of_its_output_has_none():
    i, y = Var(8, "i"), Tensor("y", (9,), FLOAT32, "variable")
    assert independent_axes(Stage(y, (i,), (i + 1,), y[i + 1] + 1, "scatter")) == {i: 1}
    assert independent_axes(Stage(y, (i,), (i + 1,), y[i] + 1, "scatter")) == {}


@pytest.mark.parametrize(
    ("inputs", "node", "is_parallel"),
    [
        ("float[900, 50] x, int64[900, 70] i, float[900, 70] u", "ScatterElements<axis=1>", True),
        ("float[a, b] x, int64[c, d] i, float[c, d] u", "ScatterElements<axis=0>", True),
        ("float[50, 512] x, int64[900, 1] i, float[900, 512] u", "ScatterND", True),
        ("float[50, 512] x, int64[90000, 2] i, float[90000] u", "ScatterND", False),
    ],
)
def test_independent_rows_or_columns_become_tasks(inputs, node, is_parallel):
    program = plan(parse(f"g ({inputs}) => (y) {{ y = {node}(x, i, u) }}"), Options())
    (stage,) = (stage for kernel in program.kernels for stage in kernel.stages if stage.family == "scatter")
    function, _ = families.lower(stage, families.decide(stage, find_target("native", 4), Decider(following({}))))
    assert (function.task.extent != 1) == is_parallel
