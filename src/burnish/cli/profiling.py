"""The `profile` command."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path

import click

from burnish.cli import reports
from burnish.cli.arguments import (
    compiler_flags,
    device_flag,
    inputs_flag,
    json_flag,
    model_argument,
    refuse_overwriting,
    seconds_of,
)
from burnish.cli.arrays import inputs_for_timing
from burnish.files import replacing
from burnish.options import Options
from burnish.pytorch import as_onnx


@click.command()
@model_argument
@inputs_flag
@click.option("--html", type=Path, metavar="FILE", help="Also write a page with plots.")
@click.option("--time", "duration", default="2s", metavar="DURATION", help="How long to run the model.")
@device_flag
@json_flag
@compiler_flags
def profile(
    model: Path,
    inputs: Sequence[Path],
    html: Path | None,
    duration: str,
    device: str | None,
    as_json: bool,
    options: Options,
) -> None:
    """Time each kernel within the model, and show how near it comes to the machine's roofline.

    Without --inputs, a language model gets two profiles: of a step of generation, and of a prompt.
    """
    # These import the compiler, for which help and usage errors need not wait.
    from burnish.cli.devices import device_for, warn_if_emulated
    from burnish.measuring.profiling.page import render_page
    from burnish.measuring.profiling.profile import profile_model

    if html:
        refuse_overwriting(html, model, *inputs, *map(Path, options.records), flag="--html")
    seconds = seconds_of(duration, "--time") or 0
    with nullcontext() if device is None else device_for(device, options) as there:
        if there:
            warn_if_emulated(there)
        feeds_for = partial(inputs_for_timing, paths=inputs)
        profiles = profile_model(
            as_onnx(model), options, feeds_for, seconds, has_real_inputs=bool(inputs), device=there
        )
    if as_json:
        first, *others = profiles
        reports.print_json(asdict(first) | {each.regime: asdict(each) for each in others})
    else:
        for each in profiles:
            reports.print_profile(each)
            print()
    if html:
        with replacing(html) as draft:
            draft.write_text(render_page(model.name, profiles), encoding="utf-8")
