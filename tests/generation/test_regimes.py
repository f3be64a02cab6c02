"""`tune` and `profile` run a language model as `generate` does."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from decoders import decoder, feeds_for
from models import reference

import burnish
from burnish.cli.commands import app
from burnish.compiler.pipeline import plan
from burnish.options import Options
from burnish.runtime.session import InPlace
from burnish.target import find_target
from burnish.tuning.tasks import tasks_of
from burnish.tuning.weights import price_weights


def profile(folder, model, *arguments):
    onnx.save(model, folder / "m.onnx")
    result = CliRunner().invoke(app, ["profile", str(folder / "m.onnx"), "--time", "0.01", "--json", *arguments])
    assert result.exit_code == 0, result.exception
    return json.loads(result.stdout)


def calls_of(report, node):
    return sum(kernel["calls"] for kernel in report["kernels"] if any(node in each for each in kernel["nodes"]))


@pytest.mark.parametrize("in_place", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_decoder_gets_a_profile_of_a_step_and_one_of_a_prompt(tmp_path, in_place):
    step = profile(tmp_path, decoder(in_place), "--html", str(tmp_path / "p.html"))
    prompt = step["prompt"]
    assert (step["regime"], prompt["regime"]) == ("step", "prompt")
    # The context of 300 tokens is too short for a step at 512.
    assert (step["inputs"]["input_ids"], step["inputs"]["attention_mask"]) == ([1, 1], [1, 128])
    assert step["inputs"]["past_key_values.1.key"] == [1, 2, 128 if in_place else 127, 16]
    assert (prompt["inputs"]["input_ids"], prompt["inputs"]["attention_mask"]) == ([1, 128], [1, 128])
    assert (calls_of(step, "'logits'"), calls_of(prompt, "'logits'")) == (1, 0)
    for report in (step, prompt):  # every kernel that is listed ran, and every one that ran is listed
        assert min(kernel["ms"] for kernel in report["kernels"]) > 1e-6
        assert sum(kernel["share"] for kernel in report["kernels"]) == pytest.approx(1)
    assert (tmp_path / "p.html").read_text().count("<h1>") == 2


def test_given_inputs_take_the_place_of_the_regimes(tmp_path):
    model = decoder(True)
    np.savez(tmp_path / "in.npz", **feeds_for(model, [1, 2, 3]))
    report = profile(tmp_path, model, "--inputs", str(tmp_path / "in.npz"))
    assert report["inputs"]["input_ids"] == [1, 3] and "prompt" not in report


def test_a_decoder_is_tuned_at_the_sizes_of_a_step_and_of_a_prompt():
    report = burnish.tune(decoder(True), trials=2, db="NONE")
    rows = {task.work.text: [sample[-1] for sample in task.workload.samples] for task in report.tasks}
    products = [own for text, own in rows.items() if "= const f32[0,1," in text]  # with weights
    assert sorted(map(tuple, products))[0] == (1,)  # the head, which a prompt does not need
    assert set(map(tuple, products)) == {(1,), (1, 128)}


def test_a_kernel_of_one_regime_is_weighted_by_its_share_of_that():
    """The prompt takes 100 times as long. Each kernel is half of its own regime, and so they count equally."""
    program = plan(decoder(True), Options())
    tasks = tasks_of(program, find_target("native"))
    of_prompt, of_step = tasks[:2]
    profiles = [{of_step.name: 1, "others": 1}, {of_prompt.name: 100, "others": 100}]
    price_weights(tasks, program, SimpleNamespace(profiles=profiles, untuned=SimpleNamespace(library_bytes=1)))
    assert [task.weight * task.profiled_seconds for task in (of_step, of_prompt)] == pytest.approx([20 / 4] * 2)


def test_a_run_in_place_gives_the_outputs_that_it_names():
    model = decoder(True)
    feeds = feeds_for(model, [4, 5, 6], held=3)
    expected = reference(model, feeds)[3]
    with burnish.compile(model).session() as session:
        (keys,) = session.run(InPlace(["present.1.key"], {}), feeds)
        np.testing.assert_allclose(keys, expected, atol=1e-4)
        assert session.run(None, feeds)[0].shape == (1, 3, 50)  # a later run has them all again
