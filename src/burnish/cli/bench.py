"""The `bench` command, which times a model here, here against other engines (its peers), or on a device."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

import click

from burnish.cli import reports
from burnish.cli.arguments import compiler_flags, device_flag, inputs_flag, json_flag, source_argument
from burnish.cli.arrays import inputs_for_timing
from burnish.cli.devices import open_on_device, warn_if_emulated
from burnish.cli.sources import is_library, onnx_file, open_or_compile
from burnish.files import self_removing_folder
from burnish.measuring.peers.engines import Feeds, check_peer
from burnish.measuring.peers.timing import EngineConfig, Timing, time_engines
from burnish.options import Options

ROUND_S = 0.5


@dataclass(frozen=True, slots=True)
class _Times:
    threads: int
    feeds: Feeds
    engines: Sequence[Timing]  # burnish, then the peers
    is_emulated: bool = False


@click.command()
@source_argument
@inputs_flag
@click.option("--vs", default="", show_default=False, metavar="onnxruntime,openvino", help="Other engines to time.")
@click.option("--against", type=Path, metavar="MODEL", help="With a library: the model for the other engines.")
@click.option("--rounds", type=click.IntRange(min=1), default=5, help="Turns of half a second for each engine.")
@device_flag
@json_flag
@compiler_flags
def bench(
    source: Path,
    inputs: Sequence[Path],
    vs: str,
    against: Path | None,
    rounds: int,
    device: str | None,
    as_json: bool,
    options: Options,
) -> None:
    """Time a model or a library, alone or against other engines."""
    listed = [name.strip() for name in vs.split(",") if name.strip()]
    peers = list(dict.fromkeys(listed))
    for peer in peers:
        check_peer(peer)
    if peers and device is not None:
        raise click.BadParameter("the peers cannot run on a device", param_hint="--vs")
    if peers and is_library(source) and against is None:
        raise click.BadParameter("the peers cannot run a library: name its model with --against", param_hint="--vs")
    if device is None:
        times = _time_here(source, options, inputs, peers, against, rounds)
    else:
        times = _time_on_device(device, source, options, inputs, rounds)
    timings = dict(zip(["burnish", *peers], map(asdict, times.engines), strict=True))
    shapes = {key: list(array.shape) for key, array in times.feeds.items()}
    if as_json:
        speedup = min((timings[peer]["median_ms"] / timings["burnish"]["median_ms"] for peer in peers), default=None)
        report = {"threads": times.threads, "inputs": shapes, "engines": timings, "speedup": speedup}
        if device:
            report["emulated"] = times.is_emulated
        reports.print_json(report)
    else:
        print(f"threads: {times.threads}; inputs: {shapes}")
        reports.print_timings(timings)


def _time_here(
    source: Path, options: Options, inputs: Sequence[Path], peers: Sequence[str], against: Path | None, rounds: int
) -> _Times:
    model = open_or_compile(source, options)
    feeds = inputs_for_timing(model, inputs)
    with model.session(options.threads) as session:
        session.run(None, feeds)
        threads = session.threads
    fixed = {key: size[0] for key, size in options.dims.items() if isinstance(size, tuple) and size[0] == size[1]}
    with self_removing_folder() as folder, onnx_file(against or source) if peers else nullcontext(source) as file:
        library = source
        if not is_library(source):  # Each engine runs in a process of its own, which needs a file to load.
            library = folder / "model.so"
            model.export_library(library)
        engines = [EngineConfig("burnish", library, threads)]
        engines += [EngineConfig(peer, file, threads, fixed) for peer in peers]
        return _Times(threads, feeds, time_engines(engines, feeds, rounds, ROUND_S))


def _time_on_device(url: str, source: Path, options: Options, inputs: Sequence[Path], rounds: int) -> _Times:
    with open_on_device(source, options, url) as model:
        is_emulated = model.device.cpu.is_emulated
        warn_if_emulated(model.device)
        feeds = inputs_for_timing(model, inputs)
        session = model.session(options.threads)
        return _Times(session.threads, feeds, [Timing.of(session.time(feeds, rounds * ROUND_S))], is_emulated)
