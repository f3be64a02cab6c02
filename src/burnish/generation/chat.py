"""Renders a chat template, with the settings and functions that transformers gives one."""

import json
import time
from collections.abc import Mapping
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from burnish.errors import ModelError


def render_chat(template: str, message: str, special_tokens: Mapping[str, str]) -> str:
    """The text of a conversation of one message from the user, up to where the model's answer starts."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, strftime_now=time.strftime, tools=None, documents=None)
    messages = [{"role": "user", "content": message}]
    try:
        return environment.from_string(template).render(special_tokens, messages=messages, add_generation_prompt=True)
    except Exception as error:  # A template is a program, and may fail in any way.
        raise ModelError(f"the chat template failed: {error}", fix="--raw does without it") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the model's own words for training, and changes no text."""

    def __init__(self, environment: ImmutableSandboxedEnvironment) -> None:
        super().__init__(environment)
        self.tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
