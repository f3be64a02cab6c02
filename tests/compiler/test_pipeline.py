"""The list of passes: what each shows, what each verifier catches, and what a long compile reports."""

import io
import logging
import re
import subprocess
import sys
import threading
from dataclasses import replace

import onnx
import pytest
from models import convnet, dense, encoder, normal, parse
from paths import ROOT

import burnish
from burnish import progress
from burnish.compiler import pipeline
from burnish.compiler.ir.steps import Place
from burnish.compiler.ir.verify import VerifyError
from burnish.compiler.pipeline import PASS_NAMES, PASSES, Compilation, ir_after, run_passes
from burnish.options import Options


def after(name, model=None):
    return run_passes(model or encoder(), Compilation(Options()), "import", name)


def test_every_pass_can_be_shown():
    texts = ir_after(PASS_NAMES, convnet("n, 3, h, w"), Options(backends="c:MaxPool,native"))
    assert list(texts) == PASS_NAMES and all(texts.values())
    assert "define hidden" in texts["emit"] and "section .lrodata" in texts["link"]


def test_the_worked_example_in_the_docs_is_true():
    page = (ROOT / "docs/architecture.md").read_text()
    (graph,) = re.findall(r"```onnx\n(.*?)```", page, re.DOTALL)
    model = parse(graph, w=normal(3, 16), b=normal(16))
    texts = ir_after(PASS_NAMES, model, Options(target="x86-64-v3", threads=1, db="NONE", hub="NONE"))
    shown = dict(re.findall(r"```\n# after (\w+)\n(.*?)\n```", page, re.DOTALL))
    assert set(PASS_NAMES) - shown.keys() == {"partition", "views"}
    assert texts["import"] == texts["partition"] == texts["views"]
    for name, text in shown.items():
        pattern = ".*".join(re.escape(part.strip()) for part in text.split("..."))
        assert re.fullmatch(pattern, texts[name].strip(), re.DOTALL), f"after {name}:\n{texts[name]}"


def with_stage(graph, number, **changes):
    stages = list(graph.stages)
    stages[number] = replace(stages[number], **changes)
    return graph.with_stages(stages)


def first_with(graph, family):
    return next(number for number, stage in enumerate(graph.stages) if stage.family == family)


def with_first_plan(executable, **changes):
    kernel, plan = next(iter(executable.plans.items()))
    return replace(executable, plans={**executable.plans, kernel: replace(plan, **changes)})


def moved(executable, space, place):
    return replace(executable, places={t: place if p.space == space else p for t, p in executable.places.items()})


def without_objects(bundle):
    modules = [replace(module, objects=module.objects[1:]) for module in bundle.code.modules]
    return replace(bundle, code=replace(bundle.code, modules=modules))


def without_sources(library):
    library.read_sources = lambda: {"loops": {}}
    return library


SABOTAGE = [
    ("import", lambda graph: graph.with_stages(graph.stages[::-1]), "before it is written"),
    ("partition", lambda graph: with_stage(graph, 0, backend="c"), "not all among"),
    ("views", lambda _: after("import"), "nothing needs"),
    ("families", lambda graph: with_stage(graph, first_with(graph, "contraction"), family="map"), "family's form"),
    ("fuse", lambda graph: with_stage(graph, first_with(graph, "row"), family="contraction"), "family's form"),
    ("layout", lambda _: after("fuse"), "with a layout"),
    ("kernels", lambda program: replace(program, steps=program.steps[::-1]), "too early"),
    ("kernels", lambda program: replace(program, steps=(replace(program.steps[0], dimensions=()),)), "does not fit"),
    ("schedule", lambda executable: with_first_plan(executable, schedules=()), "has no schedule"),
    ("lower", lambda executable: replace(executable, steps=executable.steps[1:]), "before anything writes"),
    ("pack", lambda executable: moved(executable, "CONSTANT", Place("CONSTANT", 0)), "not in the table"),
    ("memory", lambda executable: moved(executable, "SLOT", Place("SLOT", 0)), "left its slot|overflows"),
    ("memory", lambda executable: replace(executable, slot_bytes=(4,) * len(executable.slot_bytes)), "overflows"),
    ("emit", without_objects, "nothing defines"),
    ("link", without_sources, "not in the library"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), SABOTAGE, ids=[name for name, *_ in SABOTAGE])
def test_each_verifier_catches_a_broken_promise(name, spoil, message):
    assert {name for name, *_ in SABOTAGE} == set(PASS_NAMES)
    ir = after(name)
    spoilt = (ir[0], spoil(ir[0])) if isinstance(ir, tuple) else spoil(ir)  # each variant is checked, not just the best
    with pytest.raises(VerifyError, match=message):
        PASSES[PASS_NAMES.index(name)].verify(spoilt)


def test_a_schedules_temporaries_share_the_arena():
    layers = " ".join(f"x{n + 1} = Conv<pads=[1, 1, 1, 1]>(x{n}, w)" for n in range(4))
    model = parse(f"g (float[1, 256, 7, 7] x0) => (x4) {{ {layers} }}", w=normal(256, 256, 3, 3))
    compilation = Compilation(Options(target="x86-64-v3", hub="NONE", threads=2))
    (executable,) = run_passes(model, compilation, "import", "memory")
    assert sum("temporary" in tensor.name for tensor in executable.places) == 8
    assert len(executable.slot_bytes) == 3  # a layer's input, and two of its patches, products and output


def test_timings_list_every_pass(tmp_path):
    onnx.save(dense(), tmp_path / "model.onnx")
    command = [sys.executable, "-m", "burnish", "compile", "model.onnx", "-o", "model.so", "--timings"]
    rows = re.findall(r"^(.+?) +([\d.]+) s$", subprocess.check_output(command, cwd=tmp_path, text=True), re.MULTILINE)
    assert [name for name, _ in rows] == [*PASS_NAMES, "all passes"]


class Screen(io.StringIO):
    """A stream that lets the compiler go on once it has been told of the pass `lower`."""

    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.has_shown = lambda: is_terminal, threading.Event()

    def write(self, text):
        if "lower" in text:
            self.has_shown.set()
        return super().write(text)


def hold_up_lowering(monkeypatch, screen):
    def waiting(*arguments, lower=pipeline.lower_kernels):
        assert screen.has_shown.wait(600)
        return lower(*arguments)

    monkeypatch.setattr(pipeline, "lower_kernels", waiting)
    monkeypatch.setattr(progress, "QUIET_S", 0)
    monkeypatch.setattr(progress, "LOG_EVERY_S", 0.01)


@pytest.mark.parametrize("compile_it", [burnish.compile, burnish.InferenceSession])
def test_a_long_compile_shows_its_progress_on_a_terminal_and_then_clears_it(compile_it, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Screen(is_terminal=True))
    hold_up_lowering(monkeypatch, screen)
    compile_it(dense())
    assert re.search(r"burnish: compiling, \d+ s: lower", screen.getvalue())
    assert screen.getvalue().endswith("\r\x1b[K") and "\n" not in screen.getvalue()


def test_elsewhere_it_goes_to_the_logger(monkeypatch, caplog):
    monkeypatch.setattr(sys, "stderr", stderr := Screen(is_terminal=False))
    monkeypatch.setattr(logging.getLogger("burnish"), "handlers", [logging.StreamHandler(log := Screen(False))])
    hold_up_lowering(monkeypatch, log)
    with caplog.at_level(logging.INFO, "burnish"):
        burnish.compile(dense())
    assert "s: lower" in log.getvalue() and not stderr.getvalue()


def test_a_short_compile_shows_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Screen(is_terminal=True))
    monkeypatch.setattr(progress, "QUIET_S", 3600)
    burnish.compile(dense())
    assert not screen.getvalue()
