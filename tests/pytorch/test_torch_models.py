"""burnish.compile, burnish.tune and the commands on modules, exported programs and .pt2 files."""

import json
import subprocess
import sys
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from click.testing import CliRunner

import burnish
from burnish import InputError, ModelError, OptionError
from burnish.cli.commands import app

torch = pytest.importorskip("torch", reason="needs PyTorch: run `make test-pytorch`")
nn, Dim = torch.nn, torch.export.Dim

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def network():
    return nn.Sequential(OrderedDict(linear=nn.Linear(40, 30), norm=nn.BatchNorm1d(30), drop=nn.Dropout())).eval()


def module_of(forward):
    return type("Module", (nn.Module,), {"forward": staticmethod(forward)})()


def assert_close(got, want, tolerance=1e-5):
    np.testing.assert_allclose(got.astype(np.float32), want.detach().float().numpy(), rtol=tolerance, atol=tolerance)


@pytest.mark.in_ci
def test_a_module_is_compiled_as_it_evaluates_now_with_named_free_dimensions():
    module, x = network(), torch.randn(5, 40)
    want = module(x)
    module.train().norm.eval()
    model = burnish.compile(module, example_inputs=x[:1], dynamic_shapes=({0: "batch"},))
    assert [each.training for each in module] == [True, False, True]
    module.linear.weight.data.zero_()
    assert [(info.name, info.shape) for info in (*model.inputs, *model.outputs)] == [
        ("input", ("batch", 40)),
        ("output", ("batch", 30)),
    ]
    assert_close(model.session().run(None, {"input": x})[0], want)


def test_a_module_for_another_target_keeps_the_weights_that_it_had():
    module, x = network(), torch.randn(5, 40)
    want = module(x)
    model = burnish.compile(module, example_inputs=[x.numpy()], target=burnish.target.find_target("native").triple)
    module.linear.weight.data.zero_()
    assert_close(model.session().run(None, {"input": x})[0], want)


def test_keyword_inputs_and_nested_outputs_keep_their_names():
    Pair = namedtuple("Pair", "low high")

    class Module(nn.Module):
        def forward(self, x, unused=None, mask=None, twice=False):
            y = x * mask * (2 if twice else 1)
            return {"mul": y + 1, "absent": None, "states": [y, y], "range": Pair(y.min(), y.max()), "mask": mask}

    same = torch.ones(3)
    model = burnish.compile(Module(), example_inputs={"mask": same, "x": same, "twice": True})
    names = ["mul", "states.0", "states.1", "range.low", "range.high", "output.mask"]
    assert [info.name for info in model.outputs] == names
    got = model.session().run(None, {"x": np.float32([1, 2, 3]), "mask": np.float32([1, 0, 2])})
    assert [each.tolist() for each in got] == [[3, 1, 13], [2, 0, 12], [2, 0, 12], 0, 12, [1, 0, 2]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_module_keeps_its_precision(dtype):
    module, x = nn.Linear(40, 30).to(dtype), torch.randn(5, 40).to(dtype)
    model = burnish.compile(module, example_inputs=(x,))
    assert model.inputs[0].dtype.name == model.outputs[0].dtype.name == str(dtype).removeprefix("torch.")
    (got,) = model.session().run(None, {"input": x.double().numpy().astype(model.inputs[0].dtype)})
    assert_close(got, module(x), max(2 * torch.finfo(dtype).eps, 1e-7))


def test_a_recurrent_layer_takes_any_length():
    module = nn.LSTM(8, 16, num_layers=2, batch_first=True, bidirectional=True)
    model = burnish.compile(module, example_inputs=torch.randn(2, 5, 8), dynamic_shapes=({0: "batch", 1: "length"},))
    assert [info.name for info in model.outputs] == ["output.0", "output.1.0", "output.1.1"]
    y, (h, c) = module(x := torch.randn(3, 9, 8))
    for got, want in zip(model.session().run(None, {"input": x}), (y, h, c), strict=True):
        assert_close(got, want)


@pytest.fixture(scope="module")
def program():
    return torch.export.export(network(), (torch.randn(5, 40),), dynamic_shapes=({0: Dim("batch", max=16)},))


def test_a_program_keeps_its_dynamic_shapes_and_their_bounds(program):
    model = burnish.compile(program)
    for rows in (1, 16):
        x = torch.randn(rows, 40)
        assert_close(model.session().run(None, {"input": x})[0], program.module()(x))
    with pytest.raises(InputError, match="16"):
        model.session().run(None, {"input": torch.randn(17, 40)})
    with pytest.raises(OptionError, match="exported for sizes from 0 to 16"):
        burnish.compile(program, shapes={"input": (17, 40)})


@pytest.mark.in_ci
def test_the_commands_take_a_saved_program(program, tmp_path, monkeypatch):
    def command(*words):
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    monkeypatch.chdir(tmp_path)
    torch.export.save(program, "model.pt2")
    np.savez("in.npz", input=(x := torch.randn(3, 40)).numpy())
    command("compile", "model.pt2", "-o", "model.so")
    command("run", "model.pt2", "--inputs", "in.npz", "-o", "out.npz")
    assert_close(np.load("out.npz")["output"], program.module()(x))
    assert json.loads(command("verify", "model.so", "--against", "model.pt2", "--json"))["ok"]
    assert "contraction" in command("inspect", "model.pt2", "--after", "fuse")


def test_tuning_a_module_serves_its_compilation(tmp_path):
    options = {"example_inputs": torch.randn(64, 40), "db": tmp_path / "tuning.db"}
    report = burnish.tune(network(), trials=8, **options)
    assert sum(len(task.trials) for task in report.tasks) == 8
    manifest = burnish.model.manifest_of(burnish.compile(network(), **options))
    assert [kernel.source for kernel in manifest.kernels] == ["database"]


def test_weights_over_2_gb_are_not_copied(tmp_path):
    script = """
import resource, burnish, torch
module = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192) for _ in range(9)))
x = torch.randn(2, 8192)
model = burnish.compile(module, example_inputs=x)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / sum(each.nbytes for each in module.parameters()))
torch.testing.assert_close(torch.tensor(model.session().run(None, {"input": x})[0]), module(x))"""
    assert float(subprocess.check_output([sys.executable, "-c", script])) < 1.5


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x * self.calls.add_(1)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: module_of(lambda x: x if x.sum() > 0 else -x), ModelError, "PyTorch cannot export it: .*data-dep"),
        (lambda: nn.Linear(7, 2), ModelError, "PyTorch cannot export it: RuntimeError"),
        (lambda: nn.Linear(4, 2, device="meta"), ModelError, "load the weights"),
        (Counting, ModelError, "changes its own 'calls'"),
        (lambda: module_of(lambda x: None), ModelError, "returns no tensor"),
        (lambda: b"bytes", OptionError, "go with a torch.nn.Module"),
    ],
)
def test_what_cannot_be_compiled_is_refused_with_its_cause(make, kind, message):
    with pytest.raises(kind, match=message):
        burnish.compile(make(), example_inputs=torch.randn(3, 4))


def test_missing_examples_and_bad_files_are_refused(tmp_path):
    with pytest.raises(OptionError, match="example_inputs"):
        burnish.compile(network())
    with pytest.raises(ModelError, match="No such file"):
        burnish.compile(tmp_path / "model.pt2")
    (tmp_path / "model.pt2").write_bytes(b"PK\x03\x04 and no more")
    with pytest.raises(ModelError, match="PyTorch cannot load"):
        burnish.compile(tmp_path / "model.pt2")
