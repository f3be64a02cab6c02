"""Fetches or exports the models, times them untuned against both peers, and prints the tables of docs/benchmarks.md."""

import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import zoo
from bench import Bench, Row, against, main, milliseconds, with_means
from graphs import GRAPHS
from measure import compile_model, first_result, paired_speedups
from onnx import save
from suite import BATCHED, MODELS, OTHERS, SUITE, Feeds, past, tokens

import burnish
from burnish.errors import BurnishError, OptionError
from burnish.measuring.peers.engines import open_engine
from burnish.measuring.peers.timing import EngineConfig
from burnish.target import find_target, runs_here, variant_name, variants_of
from burnish.target.precision import at_precision


def suite(bench: Bench) -> Iterator[Row]:
    """The library is scheduled for all the threads, also where it runs on one."""

    def row(name: str) -> Row:
        library, feeds = bench.build(name), SUITE[name].feeds()
        own = [EngineConfig("burnish", library, threads) for threads in (bench.threads, 1)]
        ours, alone, *peers = bench.medians(feeds, *own, *bench.peers(name), *bench.peers(name, threads=1))
        return {
            "Model": name,
            **against(ours, *peers[:2]),
            "Speed-up on one thread": f"{min(peers[2:]) / alone:.2f}",
            f"{bench.threads} threads over 1": f"{alone / ours:.2f}",
            "Error": bench.error(library, name, feeds),
        }

    return with_means(map(row, bench.chosen(SUITE)), "Speed-up", "Speed-up on one thread")


def applications(bench: Bench) -> Iterator[Row]:
    """The zoo's float models, with their dimensions free."""
    names = (name for name in bench.chosen(zoo.ZOO) if name != "word_int8")
    rows = ({"Model": name} | _against_peers(bench, name, zoo.FEEDS[name](), {}, {}) for name in names)
    return with_means(rows, "Speed-up")


def costs(bench: Bench) -> Iterator[Row]:
    for name in bench.chosen(SUITE):
        model, inputs, library = bench.model(name), bench.folder / f"{name}.npz", bench.build(name)
        np.savez(inputs, **SUITE[name].feeds())
        ours = first_result("burnish", library, inputs, bench.threads)
        theirs = first_result("onnxruntime", model, inputs, bench.threads)
        yield {
            "Model": name,
            "File MB": f"{model.stat().st_size / 1e6:.0f}",
            "First result s": f"{ours[0]:.2f} / {theirs[0]:.2f}",
            "Peak MB": f"{ours[1]:.0f} / {theirs[1]:.0f}",
        }


def _against_peers(
    bench: Bench, name: str, feeds: Feeds, dims: dict[str, int] | None = None, told: dict[str, int] | None = None
) -> Row:
    """The peers are `told` the dimensions. Where OpenVINO cannot run the model, onnxruntime is the only peer."""
    library, peers = bench.build(name, dims), bench.peers(name, told)
    ours = EngineConfig("burnish", library, bench.threads)
    try:
        row = against(*bench.medians(feeds, ours, *peers))
    except BurnishError:
        row = against(*bench.medians(feeds, ours, peers[0]))
    return row | {"Error": bench.error(library, name, feeds)}


def batches(bench: Bench) -> Iterator[Row]:
    for name in bench.chosen(BATCHED):
        yield {"Model": name} | _against_peers(bench, name, BATCHED[name].feeds())


def lengths(bench: Bench) -> Iterator[Row]:
    """One library for all lengths, against peers that are told each."""
    for length in (16, 32, 64, 128, 256, 512):
        told = {"batch_size": 1, "sequence_length": length}
        yield {"Length": str(length)} | _against_peers(bench, "minilm", tokens(length), {}, told)


def dynamic(bench: Bench) -> Iterator[Row]:
    for batch, length in [(1, 128), (1, 37), (8, 64)]:
        libraries = [bench.build("minilm", dims) for dims in ({}, {"batch_size": batch, "sequence_length": length})]
        (ratio,) = paired_speedups(libraries, tokens(length, batch=batch), bench.threads, bench.rounds / 3)
        yield {"Batch x length": f"{batch} x {length}", "Time, free over fixed": f"{ratio:.2f}"}


def quantised(bench: Bench) -> Iterator[Row]:
    for narrow in bench.chosen(("minilm-int8", "resnet50-int8", "resnet50-uint8")):
        name = narrow.partition("-")[0]
        feeds = SUITE[name].feeds()
        own = [EngineConfig("burnish", bench.build(each), bench.threads) for each in (narrow, name)]
        ours, floats, *peers = bench.medians(feeds, *own, *bench.peers(narrow))
        yield {"Model": narrow, **against(ours, *peers), "Over float32": f"{floats / ours:.2f}"}


def bfloat16(bench: Bench) -> Iterator[Row]:
    """Against OpenVINO in its own bfloat16 mode. Both errors are from onnxruntime's result in float32."""
    try:
        at_precision(find_target("native"), "bf16")
    except OptionError as refusal:
        print(refusal)
        return
    for name in bench.chosen(("resnet50", "minilm", "bert", "vit")):
        feeds, library = SUITE[name].feeds(), bench.build(name, precision="bf16")
        own = [EngineConfig("burnish", each, bench.threads) for each in (library, bench.build(name))]
        peer = EngineConfig("openvino-bf16", bench.model(name), bench.threads)
        ours, floats, theirs = bench.medians(feeds, *own, peer)
        yield {
            "Model": name,
            "burnish ms": milliseconds(ours),
            "openvino ms": milliseconds(theirs),
            "Speed-up": f"{theirs / ours:.2f}",
            "Over float32": f"{floats / ours:.2f}",
            "Error": bench.error(library, name, feeds),
            "OpenVINO's error": bench.error(peer.path, name, feeds, peer.engine),
        }


def variants(bench: Bench) -> Iterator[Row]:
    """A library for any CPU, against one for each variant alone. A variant's column is its time over that library's.

    The control is the ratio that lies furthest from 1, of the library's times over those of a copy of it.
    """
    several = f"{platform.machine().replace('_', '-')}-any"
    names = [variant_name(each) for each in variants_of(find_target(several)) if runs_here(each)]

    def build(name: str, target: str) -> Path:
        options = {"dims": MODELS[name].dims, "threads": bench.threads, "db": "NONE", "hub": "NONE"}
        compiled = burnish.compile(bench.model(name), target=target.replace("+", ",+"), **options)
        return compiled.export_library(bench.folder / ("several.so" if target == several else "alone.so"))

    for name in bench.only or ("resnet18", "resnet50", "mobilenetv2", "minilm", "minilm-int8", "resnet50-int8"):
        library, feeds, sizes, times = build(name, several), SUITE[name.removesuffix("-int8")].feeds(), [], {}
        copy, controls = Path(shutil.copy(library, bench.folder / "control.so")), []
        for variant in names:
            alone = build(name, variant)
            with mock.patch.dict(os.environ, BURNISH_VARIANT=variant):
                ratio, control = paired_speedups([library, alone, copy], feeds, bench.threads, 3)
            times[variant] = f"{ratio:.2f}"
            controls.append(control)
            sizes.append(alone.stat().st_size / 1e6)
        copy.unlink()
        times["Control"] = f"{max(controls, key=lambda control: abs(control - 1)):.2f}"
        megabytes = {"MB": f"{library.stat().st_size / 1e6:.1f}", "MB alone": f"{min(sizes):.1f} to {max(sizes):.1f}"}
        yield {"Model": name, **megabytes, **times}


def generation(bench: Bench) -> Iterator[Row]:
    configs = (
        EngineConfig("burnish", bench.build("distilgpt2-cache"), bench.threads),
        bench.peers("distilgpt2-cache")[0],
    )
    (ours, middle), (theirs, _) = (_generate(each.engine, each.path, bench.threads) for each in configs)
    same = f"{sum(map(int.__eq__, ours, theirs))} of {len(theirs)}"
    yield {"Same tokens": same} | against(*bench.medians(middle, *configs))


def others(bench: Bench) -> Iterator[Row]:
    for name in bench.chosen(OTHERS):
        yield {"Model": name} | _against_peers(bench, name, OTHERS[name].feeds())


def backends(bench: Bench) -> Iterator[Row]:
    """The choice is made with a single trial of schedules, so that tuning adds nothing to it."""
    for name in bench.chosen(("resnet50", "mobilenetv2", "minilm")):
        entry, db = SUITE[name], bench.folder / f"{name}-chosen.db"
        db.unlink(missing_ok=True)
        options = {"dims": entry.dims, "threads": bench.threads, "db": db, "hub": "NONE", "backends": "dnnl,native"}
        regions = burnish.tune(bench.model(name), trials=1, choose_backends=True, **options).regions
        libraries = {each: bench.build(name, backends=each) for each in ("native", "dnnl,native", "dnnl,c,native", "c")}
        libraries["chosen"] = bench.build(name, db=db, backends="dnnl,native")
        configs = [EngineConfig("burnish", library, bench.threads) for library in libraries.values()]
        medians = bench.medians(entry.feeds(), *configs, bench.peers(name)[1])
        times = dict(zip([*libraries, "openvino"], medians, strict=True))
        kept = sum(region.count for region in regions if not region.is_native)
        yield {
            "Model": name,
            **{f"{label} ms": f"{time:.1f}" for label, time in times.items()},
            "dnnl over openvino": f"{times['dnnl,native'] / times['openvino']:.2f}",
            "Chosen over the better": f"{times['chosen'] / min(times['native'], times['dnnl,native']):.3f}",
            "Regions kept": f"{kept} of {sum(region.count for region in regions)}",
            "Largest error": max((bench.error(each, name, entry.feeds()) for each in libraries.values()), key=float),
        }


def scale(bench: Bench) -> Iterator[Row]:
    for label, (make, count) in GRAPHS.items():
        row = {"Graph": label, "N": f"{count:,}"}
        for size, factor in (("N", 1), ("10 N", 10)):
            save(make(factor * count), model := bench.folder / "graph.onnx")
            seconds, megabytes = compile_model(model, bench.folder / "graph.so", {}, bench.threads)
            row |= {f"s at {size}": f"{seconds:.1f}", f"MB at {size}": f"{megabytes:.0f}"}
        yield row


def _generate(engine: str, path: Path, threads: int) -> tuple[list[int], Feeds]:
    """32 greedy tokens after "The best way to learn a language is", and the inputs of the middle step."""
    feeds = {"input_ids": np.int64([[464, 1266, 835, 284, 2193, 257, 3303, 318]])}
    feeds |= {"attention_mask": np.ones((1, 8), np.int64)} | past(0)
    run, _ = open_engine(engine, path, feeds, threads, {})
    chosen, steps = [], []
    for _ in range(32):
        steps.append(dict(feeds))
        logits, *cache = run()
        chosen.append(int(logits[0, -1].argmax()))
        feeds.update(zip(past(0), cache, strict=True), input_ids=np.int64([chosen[-1:]]))
        feeds["attention_mask"] = np.ones((1, cache[0].shape[2] + 1), np.int64)
    return chosen, steps[16]


if __name__ == "__main__":
    main(
        __doc__,
        suite,
        applications,
        costs,
        batches,
        lengths,
        dynamic,
        quantised,
        bfloat16,
        variants,
        generation,
        others,
        backends,
        scale,
    )
