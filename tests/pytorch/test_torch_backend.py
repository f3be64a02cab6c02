"""torch.compile(backend="burnish"), against PyTorch's eager mode."""

import copy
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch: run `make test-pytorch`")
nn = torch.nn

from burnish.compiler import pipeline  # noqa: E402
from burnish.pytorch import fast_paths, freezing, running, tracing  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:burnish leaves")]


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def recorded(monkeypatch, owner, name):
    """The list of the arguments and the results of each call from now on."""
    calls, original = [], getattr(owner, name)

    def record(*arguments):
        calls.append((arguments, result := original(*arguments)))
        return result

    monkeypatch.setattr(owner, name, record)
    return calls


@pytest.fixture
def runs(monkeypatch):
    return recorded(monkeypatch, running.TensorRunner, "run")


@pytest.fixture
def libraries(monkeypatch):
    """Those that are compiled, or loaded from the cache."""
    return recorded(monkeypatch, freezing.CachedModel, "compile")


def compiled(function, **how):
    return torch.compile(function, backend="burnish", **how)


def agree(fast, function, *inputs):
    got = fast(*inputs)
    torch.testing.assert_close(got, function(*inputs), rtol=1e-4, atol=1e-5)
    return got


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 6), nn.BatchNorm1d(6)
        self.scale = torch.ones(6)
        self.eval()

    def forward(self, x):
        return self.norm(self.linear(x)).tanh() * self.scale


def step(model, **how):
    model.linear.weight.grad = torch.ones(6, 8)
    torch.optim.Adam([model.linear.weight], lr=0.1, **how).step()


def in_inference_mode(model):
    with torch.inference_mode():
        model.linear.weight.data.add_(0.5)


def through_numpy(model):
    model.linear.weight.detach().numpy()[0] += 1


CHANGES = {
    "in place": lambda model: model.linear.weight.mul_(2),
    "through data": lambda model: model.linear.weight.data[2, 3].add_(1),
    "new data": lambda model: setattr(model.linear.weight, "data", torch.randn(6, 8)),
    "assignment": lambda model: setattr(model.linear, "weight", nn.Parameter(torch.randn(6, 8))),
    "state dict": lambda model: model.load_state_dict(Small().state_dict()),
    "assigned state dict": lambda model: model.load_state_dict(Small().state_dict(), assign=True),
    "optimizer": step,
    "fused optimizer": lambda model: step(model, fused=True),
    "running statistics": lambda model: (model.train()(torch.randn(5, 8)), model.eval()),
    "plain attribute": lambda model: model.scale.data.neg_(),
    "inference mode": in_inference_mode,
    "numpy": through_numpy,
}


@pytest.mark.in_ci
def test_no_change_of_a_frozen_weight_gives_a_stale_answer(runs, monkeypatch):
    monkeypatch.setattr(freezing, "PATIENCE", 1)  # so that no weight is thawed
    model, x = Small(), torch.randn(3, 8)
    fast = compiled(model)
    before = agree(fast, model, x)
    for name, change in CHANGES.items():
        change(model)
        after = agree(fast, model, x)
        assert not torch.allclose(after, before), name
        before = after
    assert [len(inputs) for (_, inputs), _ in runs] == [1] * (1 + len(CHANGES))


@pytest.mark.parametrize("setting", ["freezing", "install_free_tensors"])
def test_weights_that_dynamo_puts_into_the_graph_are_watched_too(runs, setting):
    from torch._inductor import config

    with (config if setting == "freezing" else torch._dynamo.config).patch({setting: True}):
        model, x = Small(), torch.randn(3, 8)
        fast = compiled(model)
        for _ in range(2):
            agree(fast, model, x)
            model.linear.weight.data.mul_(2)
    assert [len(inputs) for (_, inputs), _ in runs] == [1, 1]


def test_weights_that_others_can_write_unseen_are_not_frozen(runs):
    model, x = Small(), torch.randn(3, 8)
    own = np.ones((6, 8), np.float32)
    model.linear.weight = nn.Parameter(torch.from_numpy(own))
    view = model.linear.bias.detach().numpy()
    model.norm.bias.share_memory_()
    fast = compiled(model)
    agree(fast, model, x)
    own *= 0.1
    view += 1
    agree(fast, model, x)
    assert len(runs[-1][0][1]) == 4


def test_weights_that_are_mapped_from_a_file_are_frozen(runs, tmp_path):
    torch.save(Small().state_dict(), tmp_path / "weights.pt")
    model, x = Small(), torch.randn(3, 8)
    model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    model.norm.running_mean = model.norm.running_mean.view(6)  # as transformers leaves a buffer
    fast = compiled(model)
    agree(fast, model, x)
    model.linear.weight.data.mul_(2)
    agree(fast, model, x)
    assert [len(inputs) for (_, inputs), _ in runs] == [1, 1]


def test_each_instance_of_a_class_has_its_own_weights(libraries):
    first, x = Small(), torch.randn(3, 8)
    with torch.inference_mode():
        models = [first, Small(), copy.deepcopy(first)]
    pairs = [(compiled(model), model) for model in models]
    for fast, model in pairs * 3:
        agree(fast, model, x)
    assert len(libraries) <= 3
    first.linear.bias.data.add_(1)
    for fast, model in pairs:
        agree(fast, model, x)


def test_a_write_that_one_graph_has_seen_is_not_hidden_from_another():
    model = Small()
    fast, inputs = compiled(model, dynamic=False), [torch.randn(3, 8), torch.randn(4, 8)]
    for _ in range(2):
        for x in inputs:
            agree(fast, model, x)
        model.linear.weight.data.mul_(2)


def test_weights_that_keep_changing_are_thawed_and_later_frozen_again(libraries, runs):
    model, x = Small(), torch.randn(3, 8)
    fast = compiled(model)
    for _ in range(12):
        agree(fast, model, x)
        step(model)
    assert len(libraries) == 3 and len(runs[-1][0][1]) == 2
    for _ in range(freezing.PATIENCE):
        agree(fast, model, x)
    assert len(libraries) == 4 and len(runs[-1][0][1]) == 1


def test_reading_a_weight_compiles_nothing(libraries):
    model, x = Small(), torch.randn(3, 8)
    fast = compiled(model)
    for _ in range(4):
        agree(fast, model, x)
        model.linear.weight.data_ptr()
        model.load_state_dict(copy.deepcopy(model.state_dict()))
    assert len(libraries) == 1


@pytest.mark.in_ci
def test_changing_sizes_compile_twice_and_copy_nothing(libraries, runs):
    model = Small()
    fast = compiled(model)
    for rows in (3, 4, 5, 17, 2, 100):
        result = agree(fast, model, x := torch.randn(rows, 8))
        (_, [given]), [made] = runs[-1]
        assert (given.data_ptr(), made.data_ptr()) == (x.data_ptr(), result.data_ptr())
    assert len(libraries) == 2


def test_numbers_that_change_do_not_compile_again_and_again(libraries):
    norm = nn.LayerNorm(8)

    def function(x, count, factor):
        return norm(x)[:count] * factor + count, x.shape[0] * 2

    fast = compiled(function, dynamic=True)
    for count in range(2, 8):
        agree(fast, function, torch.randn(9 + count, 8), count, 0.3 * count)
    assert len(libraries) <= 2


def test_sizes_that_an_export_did_not_allow_for_get_another(runs):
    def function(x):
        return nn.functional.adaptive_avg_pool1d(x[:, :6], 1) + x[:, 4:].sum()

    fast = compiled(function, dynamic=True)
    for length in (9, 12, 5, 3, 6, 7):
        agree(fast, function, torch.randn(11, length))
    assert len(runs) == 6


@pytest.mark.parametrize("dynamic", [False, True])
def test_outputs_have_the_strides_and_the_aliases_that_they_have_in_pytorch(runs, dynamic):
    def function(x, image):
        y = x.relu()
        return y.t(), y[1], y, y, x.view(-1)[2:], x, (x + 1).t(), image * 2, None

    x = torch.randn(5, 4)[1:]
    image = torch.randn(2, 3, 6, 5).contiguous(memory_format=torch.channels_last)
    got, want = compiled(function, dynamic=dynamic)(x, image), function(x, image)
    torch.testing.assert_close(got, want, check_stride=True)
    got[2].zero_()
    assert not got[0].any() and not got[1].any() and got[2] is got[3] and got[5] is x
    assert got[4].data_ptr() == want[4].data_ptr()
    assert image.data_ptr() in [each.data_ptr() for each in runs[0][0][1]]


def test_a_view_is_of_its_own_input_whatever_shared_its_memory_at_first(runs):
    def function(a, b):
        values, places = (a + b).max(0)
        return a.t(), b.view_as(a), values, values[1:], places, (a * b).chunk(2)

    fast = compiled(function)
    agree(fast, function, *torch.randn(2, 4, 4))
    agree(fast, function, torch.randn(4, 4), torch.randn(4, 4))
    assert len(runs) == 2


def test_views_that_record_no_gradients_are_compiled(runs):
    weight = nn.Parameter(torch.randn(4))
    view, _ = compiled(lambda: (weight[1:], weight > 0))()
    with torch.enable_grad():
        detached, _ = compiled(lambda: (weight.detach(), weight < 0))()
    assert view.data_ptr() == weight[1:].data_ptr() and not detached.requires_grad
    assert len(runs) == 2


def test_inputs_that_share_memory_count_as_changed_only_if_they_are(runs):
    def function(whole, flat, part):
        return whole.sum() + flat + part.sum()

    with torch.inference_mode():
        x = torch.randn(2, 3)
        agree(compiled(function), function, x, x.view(-1), torch.randn(5)[2:])
        assert len(runs) == 1
        with pytest.warns(UserWarning, match="in place"):
            compiled(lambda row: row.zero_() + 1)(x[1])
    assert x[0].all() and not x[1].any()


def test_numpy_arrays_are_inputs_like_tensors(runs):
    def function(array):
        return np.sin(array) + 1

    fast = compiled(function)
    for array in np.random.default_rng(0).random((2, 3)):
        agree(fast, function, array)
    assert len(runs) == 2


def test_inputs_with_gaps_of_other_types_and_empty():
    def function(x, mask, half, empty):
        return x.masked_fill(mask, 2.0).cumsum(1), half * 2, empty + 1, x.argmax()

    inputs = torch.randn(4, 12)[:, ::2], (torch.rand(6) < 0.5).expand(4, 6), torch.randn(3).bfloat16(), torch.ones(0, 2)
    agree(compiled(function), function, *inputs)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_paths_of_attention_layers_are_compiled(runs, norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(16, 2, 24, activation=activation, batch_first=True, norm_first=norm_first).eval()
    for parameter in layer.parameters():
        parameter.normal_(std=0.3)

    def function(x, padding, causal):
        layers = layer(x), layer(x, src_key_padding_mask=padding), layer(x, causal, padding)
        attention = layer.self_attn(x, x, x, padding), layer.self_attn(x, x, x, attn_mask=causal, need_weights=False)
        return layers, attention, layer.self_attn(x, x, x, average_attn_weights=False)

    padding = torch.arange(5) >= torch.tensor([[5], [2], [4]])
    agree(compiled(function), function, torch.randn(3, 5, 16), padding, torch.ones(5, 5).triu(1).bool())
    assert len(runs) == 1


def test_a_recurrent_layer_is_compiled_if_dynamo_may_trace_it(runs):
    layer = nn.LSTM(4, 8)
    with torch._dynamo.config.patch(allow_rnn=True):
        agree(compiled(lambda x: layer(x)), layer, torch.randn(5, 2, 4))
    assert len(runs) == 1


def test_inference_mode(runs):
    with torch.inference_mode():
        model, x = Small(), torch.randn(3, 8)
        fast = compiled(model)
        for _ in range(2):
            agree(fast, model, x)
            model.linear.weight.mul_(2)
    assert [len(inputs) for (_, inputs), _ in runs] == [1, 1]


def test_the_corners_that_the_exporter_gets_wrong(runs):
    def function(x, mask):
        attend, bias = nn.functional.scaled_dot_product_attention, x.masked_fill(~mask, -torch.inf)
        return attend(x, x, x, mask), attend(x, x, x, bias), attend(x, x, x), nn.functional.logsigmoid(100 * x)

    agree(compiled(function), function, torch.randn(2, 3, 6, 6), torch.ones(6, 6).tril(-1).bool())
    assert len(runs) == 1


def test_a_wrong_translation_is_noticed_at_the_first_call(monkeypatch):
    monkeypatch.setitem(fast_paths.SPELLED_OUT, torch.sinh, torch.cosh)
    fast = compiled(lambda x: torch.sinh(x))
    (message,) = warnings_of(lambda: [agree(fast, torch.sinh, torch.randn(5)) for _ in range(2)])
    assert "differ" in message


def test_sizes_that_depend_on_data(runs):
    def function(x):
        return x[x > 0] * 2

    fast = compiled(function, fullgraph=True)
    for x in (torch.randn(9), torch.randn(9), -torch.ones(9)):
        agree(fast, function, x)
    assert len(runs) == 3


def test_graph_breaks_run_on_the_threads_of_pytorch(runs):
    layers = [nn.Linear(256, 256) for _ in range(2)]

    def function(x):
        x = layers[0](x).relu()
        torch._dynamo.graph_break()
        return layers[1](x)

    x, before = torch.randn(256, 256), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        function(x)
        fast = compiled(function)
        agree(fast, function, x)
        sessions = [runner._idle[0][0] for (runner, _), _ in runs]
        assert [session.threads for session in sessions] == [3, 3]
        threads = set(os.listdir("/proc/self/task"))
        for session in sessions:
            session.close()  # This would end any threads of its own.
        assert threads <= set(os.listdir("/proc/self/task"))
    finally:
        torch.set_num_threads(before)


def test_python_threads_can_call_at_once():
    model, inputs = Small(), [torch.randn(3, 8) for _ in range(200)]
    fast = torch.no_grad()(compiled(model))
    fast(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(fast, inputs)), list(map(model, inputs)))


def warnings_of(function):
    with warnings.catch_warnings(record=True, action="always") as caught:
        function()
    return [str(each.message) for each in caught if "burnish" in str(each.message)]


@pytest.mark.in_ci
def test_graphs_that_need_gradients_run_in_pytorch_with_one_warning(runs):
    model, x = Small(), torch.randn(3, 8)

    def function(x):
        y = model(x)
        torch._dynamo.graph_break()
        return y.sin().sum()

    fast = compiled(function)
    with torch.enable_grad():
        (message,) = warnings_of(lambda: [fast(x).backward() for _ in range(2)])
        (want,) = torch.autograd.grad(function(x), model.linear.weight)
    assert "needs gradients" in message and "torch.no_grad()" in message and not runs
    torch.testing.assert_close(model.linear.weight.grad, 2 * want)


def test_a_function_that_turns_gradients_off_itself_is_compiled(runs):
    model, x = Small(), torch.randn(3, 8)

    def function(x):
        with torch.no_grad():
            y = model(x)
        torch.set_grad_enabled(False)
        return y

    with torch.enable_grad():
        result = compiled(function)(x)
        assert not torch.is_grad_enabled()
    torch.testing.assert_close(result, model(x))
    assert len(runs) == 1


@torch.library.custom_op("burnish_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        pytest.param(lambda x: x.add_(1) * 2, "in place", marks=pytest.mark.in_ci),
        (lambda x: x[0].zero_(), "in place"),
        (lambda x: double(x) + 1, "cannot export"),
        (lambda x: x + torch.rand_like(x), "random"),
        (lambda x: nn.functional.dropout(x, 0.5, True), "random"),
        (lambda x: nn.functional.avg_pool2d(x[None], 2, divisor_override=3), "divisor_override=3"),
        (lambda x: x.scatter_reduce(1, x.long() % 2, x, "mean"), "reduce='mean'"),
        (lambda x: torch.fft.fft(x), "complex64"),
        (lambda x: x.as_strided((2, 2), (1, 2)) + 1, "as_strided"),
    ],
)
def test_other_graphs_run_in_pytorch_with_one_warning(function, reason):
    def outcome(function):
        torch.manual_seed(1)
        x = torch.arange(6.0).view(2, 3)
        return function(x).clone(), function(x), x

    got, fast = [], compiled(function)
    (message,) = warnings_of(lambda: got.append(outcome(fast)))
    assert reason in message
    torch.testing.assert_close(got[0], outcome(function))


def test_batch_normalisation_in_training_mode_keeps_its_statistics():
    model, x = Small().train(), torch.randn(3, 8)
    twin = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="eval"):
        agree(compiled(model), twin, x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_an_index_out_of_range_raises_what_pytorch_raises():
    table = nn.Embedding(5, 4)
    fast = compiled(lambda ids: table(ids) + 1)
    with pytest.raises(IndexError):
        fast(torch.tensor([1, 5]))
    agree(fast, lambda ids: table(ids) + 1, torch.tensor([1, 4]))


def test_options_are_checked():
    model, x = Small(), torch.randn(3, 8)
    agree(compiled(model, options={"exact": True}), model, x)
    with pytest.raises(Exception, match="did you mean 'exact'"):
        compiled(model, options={"exakt": True})(x)


def test_the_cache_spares_the_export_and_the_compiler(monkeypatch):
    model, x = Small(), torch.randn(7, 8)
    agree(compiled(model, dynamic=True), model, x)
    torch.compiler.reset()
    monkeypatch.delattr(tracing, "export_graph")
    monkeypatch.delattr(pipeline, "compile_model")
    agree(compiled(model, dynamic=True), model, torch.randn(9, 8))


def test_the_cache_does_not_hold_a_graph_with_an_operator_of_the_users():
    library = torch.library.Library("burnish_tests", "FRAGMENT")
    library.define("scaled(Tensor x) -> Tensor")
    factor = 2
    library.impl("scaled", lambda x: x * factor, "CompositeImplicitAutograd")
    for factor in (2, 3):
        torch.compiler.reset()
        assert compiled(lambda x: torch.ops.burnish_tests.scaled(x))(torch.ones(1)) == factor


def test_pytorch_finds_the_back_end_by_itself():
    script = """
import sys, torch
assert torch.compile(lambda x: x * 2, backend="burnish")(torch.ones(3)).sum() == 6
assert "burnish.pytorch.running" in sys.modules"""
    subprocess.run([sys.executable, "-W", "error:burnish", "-c", script], check=True)
