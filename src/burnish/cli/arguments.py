"""The arguments and flags that several commands share, and the parsing of their values."""

import re
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import click

from burnish.options import Options
from burnish.records.database import is_database

model_argument = click.argument("model", type=Path, metavar="MODEL")
source_argument = click.argument("source", type=Path, metavar="MODEL|LIB")
build_func_flag = click.option(
    "--build-func",
    default="default",
    metavar="default|tar|wheel|ndk|MODULE:FUNCTION",
    help="How to link or package the compiled code.",
)
choose_backends_flag = click.option(
    "--choose-backends", is_flag=True, help="Time other back ends against native code, and keep the faster."
)
device_flag = click.option(
    "--device",
    metavar="URL",
    help="Use another machine or an emulator: ssh://user@host, adb://serial, qemu:// or node://.",
)
inputs_flag = click.option(
    "--inputs", type=Path, multiple=True, metavar="FILE", help="An .npz file, or .npy or ONNX .pb files."
)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")

_COMPILER_FLAGS = (
    click.option(
        "--dim",
        multiple=True,
        metavar="NAME=N|NAME=LO:HI",
        help="Fix or bound a named dimension. The others stay free.",
    ),
    click.option("--shape", multiple=True, metavar="INPUT=1x3x224x224", help="Fix an input's whole shape."),
    click.option(
        "--target",
        multiple=True,
        default=["native"],
        help="The CPU to compile for. Repeat it, or give x86-64-any or aarch64-any, for several in one library.",
    ),
    click.option(
        "--threads", type=click.IntRange(min=1), metavar="N", help="Threads to use. Default: the usable cores."
    ),
    click.option("--name", default="model", help="The prefix of every exported C symbol."),
    click.option(
        "--exact", is_flag=True, help="Use neither Winograd's nor Strassen's method, and keep subnormal numbers."
    ),
    click.option(
        "--precision",
        default="float32",
        metavar="float32|bf16",
        help="bf16 rounds the operands of products with weights.",
    ),
    click.option("--db", metavar="FILE|NONE", help="The tuning database. Default: yours."),
    click.option("--records", multiple=True, metavar="FILE", help="Extra record files."),
    click.option("--hub", metavar="LOCATION|NONE", help="Pre-tuned records. Default: the bundled hub."),
    click.option(
        "--backends",
        default="native",
        metavar="dnnl,c,native",
        help="The back ends, in order of priority. dnnl:Conv+Relu limits one to those operators.",
    ),
)
_NUMBER = r"([0-9]*\.?[0-9]+)"
_DURATION = f"(?:{_NUMBER}h)?(?:{_NUMBER}m(?:in)?)?(?:{_NUMBER}s?)?"


def compiler_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the compiler's flags to a command, which receives them as one parameter, `options`."""

    @wraps(command)
    def with_options(dim: Sequence[str], shape: Sequence[str], target: Sequence[str], **values: Any) -> None:
        dims = _parse_assignments("--dim", dim, "[0-9]+(:[0-9]+)?", "NAME=N or NAME=LO:HI")
        bounds = {name: (sizes[0], sizes[-1]) for name, sizes in dims.items()}
        shapes = _parse_assignments("--shape", shape, "([0-9]+(x[0-9]+)*)?", "INPUT=1x3x224x224")
        fields = ("threads", "name", "exact", "precision", "db", "records", "hub", "backends")
        options = Options(
            bounds, shapes, target[0] if len(target) == 1 else target, **{field: values.pop(field) for field in fields}
        )
        command(options=options, **values)

    decorated: Callable[..., None] = with_options
    for add_flag in reversed(_COMPILER_FLAGS):  # Decorators apply from the bottom up.
        decorated = add_flag(decorated)
    return decorated


def _parse_assignments(flag: str, texts: Sequence[str], value_pattern: str, example: str) -> dict[str, list[int]]:
    """Parse each NAME=VALUE into the name and the numbers in the value: "x=1x3" gives {"x": [1, 3]}."""
    values: dict[str, list[int]] = {}
    for text in texts:
        name, _, value = text.rpartition("=")
        if not name or not re.fullmatch(value_pattern, value):
            raise click.BadParameter(f"{text!r} is not of the form {example}", param_hint=flag)
        numbers = [int(number) for number in re.findall("[0-9]+", value)]
        if name in values and values[name] != numbers:
            raise click.BadParameter(f"{name!r} is given two values", param_hint=flag)
        values[name] = numbers
    return values


def seconds_of(duration: str | None, flag: str) -> float | None:
    """Parse a positive duration such as 90s, 5m or 1h30m. A bare number is in seconds."""
    if duration is None:
        return None
    if parts := re.fullmatch(_DURATION, duration.strip()):
        hours, minutes, seconds = (float(number or 0) for number in parts.groups())
        total = hours * 3600 + minutes * 60 + seconds
        if total > 0:
            return total
    raise click.BadParameter(f"{duration!r} is not a duration such as 90s, 5m or 1h30m", param_hint=flag)


def refuse_overwriting(output: Path, *sources: Path, flag: str = "--output") -> None:
    """Raise a usage error if `output` is a tuning database or one of the command's own input files."""
    if is_database(output):
        raise click.BadParameter(f"writing there would destroy the database {output}", param_hint=flag)
    for source in sources:
        if output.exists() and source.exists() and output.samefile(source):
            raise click.BadParameter(f"writing there would destroy {source}", param_hint=flag)
