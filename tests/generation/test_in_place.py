"""Outputs that have their input's memory, and outputs that are not wanted."""

import numpy as np
import pytest
from decoders import decoder, feeds_for, reference_logits
from models import assert_same, normal, parse

import burnish
from burnish.runtime.binding import Binding

STALE = np.float32(1e9)


def test_a_cache_that_is_bound_twice_is_updated_in_place():
    """A copy would turn the stale elements beyond the sequence into zeros."""
    model, tokens = decoder(True), [7, 3, 9, 1, 4]
    session = burnish.InferenceSession(model)
    binding, caches, logits = session.io_binding(), {}, []
    for port in model.graph.input[2:]:
        caches[port.name] = np.full((1, 2, 10, 16), STALE)
        value = burnish.OrtValue.ortvalue_from_numpy(caches[port.name])
        binding.bind_ortvalue_input(port.name, value)
        binding.bind_ortvalue_output(port.name.replace("past_key_values", "present"), value)
    for past, new in [(0, tokens[:3]), (3, tokens[3:4]), (4, tokens[4:])]:
        for name in ("input_ids", "attention_mask"):
            binding.bind_cpu_input(name, feeds_for(model, new, past)[name])
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
        logits.append(binding.copy_outputs_to_cpu()[-1][0])
    assert_same([np.concatenate(logits)], [reference_logits(model, tokens)])
    _, *separate = session.run(None, feeds_for(model, tokens))
    assert_same([cache[:, :, :5] for cache in caches.values()], separate)
    assert all((cache[:, :, 5:] == STALE).all() for cache in caches.values())


UPDATE = (
    "g (float[1, n, 4] cache, float[1, 1, 4] new, int64[1] at) => (y, z) {{ y = TensorScatter(cache, new, at)  {} }}"
)


@pytest.mark.parametrize(("rest", "shared"), [("z = Neg(y)", {0: 0}), ("z = Sub(y, cache)", {})])
def test_a_buffer_is_shared_only_if_nothing_reads_the_old_cache_afterwards(rest, shared):
    session = burnish.InferenceSession(parse(UPDATE.format(rest), 24))
    assert Binding(session._library_session()).library.shared_inputs == shared
    feeds = {"cache": normal(1, 3, 4), "new": normal(1, 1, 4), "at": np.array([1])}
    want, binding = session.run(None, feeds), session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_output("y", burnish.OrtValue.ortvalue_from_numpy(feeds["cache"]))
    binding.bind_output("z")
    session.run_with_iobinding(binding)
    assert_same([feeds["cache"], binding.copy_outputs_to_cpu()[1]], want)


def test_a_shared_buffer_must_have_room():
    model = decoder(True)
    binding, buffer = Binding(burnish.compile(model).session()), np.zeros(2 * 3 * 16, np.float32)
    for position, array in enumerate(feeds_for(model, [1], past=2).values()):
        binding.set_input(position, array)
    binding.set_input(2, buffer[:64].reshape(1, 2, 2, 16))
    binding.set_output(1, buffer.reshape(1, 2, 3, 16))
    with pytest.raises(burnish.InputError, match=r"'present.0.key' has the memory of .* dimension 2 is 3, not 2"):
        binding.run()


def test_work_that_only_an_unwanted_output_needs_is_left_out():
    """The lookup that is left out would fail. The third output is needed by the second, wanted or not."""
    text = "g (float[4] x, int64[1] at) => (a, b, c) { c = Softmax(x)  a = Gather(c, at)  b = Neg(c) }"
    binding, b = Binding(burnish.compile(parse(text)).session()), np.zeros(4, np.float32)
    binding.set_input(0, np.zeros(4, np.float32))
    binding.set_input(1, np.array([9]))
    for position, array in enumerate([None, b, None]):
        binding.set_output(position, array)
    binding.run()
    assert b.tolist() == [-0.25] * 4
    binding.set_output(0, np.zeros(1, np.float32))
    with pytest.raises(burnish.RunError, match="out of range"):
        binding.run()
