"""The `generate` command, which answers a prompt with the language model in a folder."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from burnish.errors import BurnishError, InputError
from burnish.generation import generate
from burnish.generation.folder import ModelFolder
from burnish.inference.session import InferenceSession
from burnish.inference.settings import SessionOptions

_EXTRA = ("tokenizers", "jinja2")


@click.command("generate")
@click.argument("path", type=Path, metavar="FOLDER")
@click.option("--prompt", required=True, metavar="TEXT", help="The user's message, or with --raw the text to continue.")
@click.option("--model", metavar="FILE", help="The ONNX file within the folder, such as onnx/model_q4.onnx.")
@click.option("--raw", is_flag=True, help="Do not apply the folder's chat template.")
@click.option("--max-new-tokens", type=click.IntRange(min=1), default=256, metavar="N", help="The most to generate.")
@click.option(
    "--temperature", type=click.FloatRange(min=0), default=0, metavar="T", help="0 takes the likeliest token."
)
@click.option(
    "--top-k", type=click.IntRange(min=0), default=0, metavar="K", help="Draw among the K likeliest; 0 is all."
)
@click.option(
    "--top-p",
    type=click.FloatRange(0, 1, min_open=True),
    default=1,
    metavar="P",
    help="Draw among the likeliest tokens whose probabilities add up to P.",
)
@click.option("--seed", type=click.IntRange(min=0), metavar="N", help="Makes the draws repeatable.")
@click.option("--threads", type=click.IntRange(min=1), metavar="N", help="Threads to use. Default: the usable cores.")
def generate_command(
    path: Path, prompt: str, model: str | None, raw: bool, max_new_tokens: int, threads: int | None, **sampling: Any
) -> None:
    """Generate text with the language model in a folder."""
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise BurnishError(f"`generate` needs {' and '.join(missing)}", fix="install burnish's extra `generate`")
    from burnish.generation.chat import render_chat
    from burnish.generation.text import Tokenizer

    folder = ModelFolder.read(path, model)
    tokenizer = Tokenizer(folder.tokenizer)
    template = None if raw else folder.chat_template
    # A template writes the special tokens itself.
    text = render_chat(template, prompt, folder.special_tokens) if template else prompt
    ids = tokenizer.encode(text, add_special_tokens=not template)
    stops = set(folder.stop_tokens)
    if (
        "eos_token" in folder.special_tokens
        and (end := tokenizer.id_of(folder.special_tokens["eos_token"])) is not None
    ):
        stops.add(end)
    max_new_tokens = min(max_new_tokens, _room_after(len(ids), folder.context_length) or max_new_tokens)

    options = SessionOptions()
    options.intra_op_num_threads = threads or 0
    session = InferenceSession(folder.model, options)
    tokens = generate(session, ids, max_new_tokens=max_new_tokens, **sampling)
    times = [time.perf_counter()]
    try:
        for piece in tokenizer.stream(_until(stops, tokens, times), before=() if template else ids):
            print(piece, end="", flush=True)
    finally:
        if len(times) > 1:
            print(flush=True)
    print(_rates(len(ids), times), file=sys.stderr)


def _room_after(prompt_length: int, context_length: int | None) -> int | None:
    """How many tokens may follow the prompt. The last of them is never fed back, so it needs no place."""
    if context_length is None:
        return None
    if prompt_length > context_length:
        cause = f"the prompt has {prompt_length} tokens, and the model's context holds only {context_length}"
        raise InputError(cause, fix="shorten it")
    return context_length - prompt_length + 1


def _until(stops: set[int], tokens: Iterable[int], times: list[float]) -> Iterator[int]:
    """Yield the tokens before the first stop, and note when each came, the stop included."""
    for token in tokens:
        times.append(time.perf_counter())
        if token in stops:
            return
        yield token


def _rates(prompt_length: int, times: Sequence[float]) -> str:
    """The first token comes from the prompt's run, so only the later ones show the rate of generation."""
    start, *arrivals = times
    report = f"prompt: {prompt_length} tokens, {prompt_length / (arrivals[0] - start):.1f} tokens/s"
    if len(arrivals) == 1:
        return f"{report}; generated: 1 token"
    rate = (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])
    return f"{report}; generated: {len(arrivals)} tokens, {rate:.1f} tokens/s"
