"""The ways in which a model is run. Most models have one, and a language model has two: a prompt and a step."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from burnish.compiler.ir.program import Call, Program
from burnish.compiler.ir.scalars import Array
from burnish.errors import BadValueError, InputError, ModelError
from burnish.generation.decoder import PIECE
from burnish.generation.ports import DecoderPorts, cache_shape, is_window, with_tokens
from burnish.measuring.activity import Activity
from burnish.model import CompiledModel
from burnish.runtime.session import InPlace, Session

CONTEXTS = (512, 128, 16, 2)  # a step is timed at the first of these lengths that the model's context holds


@dataclass(frozen=True, slots=True)
class Regime:
    """One way to run a model."""

    feeds: Mapping[str, Array]
    name: str = ""  # empty if the model has only one
    outputs: InPlace | None = None  # those that the caller takes, unless that is all of them, as new arrays

    def performed(self, program: Program, activity: Activity) -> Activity:
        """Drop the calls that the runtime spares: copies of a cache onto itself, and what no wanted output needs."""
        if self.outputs is None:
            return activity
        tensors = {port.name: port.tensor.flat for port in program.graph.outputs}
        shared = {tensors[name] for name in self.outputs.bound}
        needed = {tensor.flat for tensor in program.graph.kept} - {tensors[n] for n in tensors if n not in self.outputs}
        made = set()
        for step in reversed(program.steps):
            if isinstance(step, Call) and step.region is None:
                result = step.arguments[0]
                if result not in needed or (step.copies is not None and result in shared):
                    continue
            needed.update(step.arguments)
            made.add(id(step))
        return [each for each in activity if id(each.call) in made]


def decoder_regimes(program: Program, model: CompiledModel, session: Session) -> list[Regime]:
    """Return a step and a piece of a prompt, as `burnish.generate` runs them; or nothing, if that cannot run the model.

    The tokens and the cache's contents are random.
    """
    try:
        ports = DecoderPorts.find(model.inputs, model.outputs)
    except ModelError:
        return []
    for length in CONTEXTS:
        regimes = [
            _decoding("step", program, model, ports, before=length - 1, count=1),
            _decoding("prompt", program, model, ports, before=0, count=min(length, PIECE)),
        ]
        try:
            for regime in regimes:
                session.run(None, regime.feeds)
        except (InputError, BadValueError):
            continue
        return regimes
    return []


def _decoding(
    name: str, program: Program, model: CompiledModel, ports: DecoderPorts, before: int, count: int
) -> Regime:
    """A run that appends `count` tokens to a sequence. Only a step needs logits."""
    random, inputs, outputs = np.random.default_rng(0), model.inputs, model.outputs
    vocabulary = outputs[ports.logits].shape[-1]
    tokens = random.integers(vocabulary if isinstance(vocabulary, int) else 2, size=count).tolist()
    arrays, bound = ports.token_inputs(inputs, tokens, before), {}
    for past, present in ports.caches:
        given, made = inputs[past], outputs[present]
        is_in_place = program.graph.outputs[present].tensor.flat in program.in_place
        rows = before + count if is_in_place or is_window(given, made) else before
        arrays[past] = random.standard_normal(with_tokens(cache_shape(given, made), rows)).astype(given.dtype)
        if is_in_place:
            bound[made.name] = arrays[past]
    wanted = [outputs[present].name for _, present in ports.caches]
    if name == "step":
        wanted.append(outputs[ports.logits].name)
    return Regime({info.name: arrays[n] for n, info in enumerate(inputs)}, name, InPlace(wanted, bound))
