"""Rewrites the tables in docs/operators.md from the code. The text above the marker is kept."""

import textwrap
from pathlib import Path
from typing import NoReturn

from onnx import defs

from burnish.compiler.frontend.functions import has_body
from burnish.compiler.frontend.ops import OPERATORS
from burnish.compiler.frontend.ops.table import NONSTANDARD, Definition
from burnish.compiler.frontend.schema import OLDEST_OPSET

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
MARKER = "<!-- Written by tools/operator_table.py from here on. -->"

REASONS = {
    "It works on strings or encoded images": "ImageDecoder RegexFullMatch StringConcat StringNormalizer StringSplit",
}


def _table(heading: str, rows: dict[str, list[str]]) -> str:
    lines = [f"| {label} | {', '.join(names)} |" for label, names in rows.items()]
    return "\n".join([f"| {heading} | Operators |", "|---|---|", *lines])


def _only_refuses(definition: Definition) -> bool:
    """Some operators are registered only so that their refusal can say what to do instead."""
    return definition.__annotations__.get("return") is NoReturn


def tables() -> str:
    schemas = {schema.name: schema for schema in defs.get_all_schemas() if schema.domain == ""}
    reasons = {name: reason for reason, names in REASONS.items() for name in names.split()}
    direct: dict[str, list[str]] = {}
    refused: dict[str, list[str]] = {}
    expanded = []
    for name in sorted(schemas):
        if name in OPERATORS:
            direct.setdefault(f"`{OPERATORS[name].__module__.rpartition('.')[2]}.py`", []).append(name)
        elif has_body(schemas[name]) and name not in reasons:  # else the body has a refused operator
            expanded.append(name)
        else:
            refused.setdefault(reasons.get(name, "It has no definition yet"), []).append(name)
    foreign: dict[str, list[str]] = {}
    defined = (name for name, definition in OPERATORS.items() if "." in name and not _only_refuses(definition))
    for domain, _, name in sorted(name.rpartition(".") for name in defined):
        foreign.setdefault(f"`{domain}`", []).append(name)
    foreign["None: onnxruntime runs these in the standard domain"] = [
        f"{name} (up to opset {entry.last_opset})" if entry.last_opset else name
        for name, entry in sorted(NONSTANDARD.items())
    ]
    supported = len(schemas) - sum(map(len, refused.values()))
    sections = [
        f"Of the {len(schemas)} operators in opsets {OLDEST_OPSET} to {defs.onnx_opset_version()}, "
        f"{supported} are supported.",
        "## Defined directly",
        _table("File in `src/burnish/compiler/frontend/ops`", dict(sorted(direct.items()))),
        "## Expanded from ONNX's function bodies",
        textwrap.fill(", ".join(expanded), 120),
        "## Outside the standard domain",
        _table("Domain", foreign),
        "## Refused",
        _table("Reason", refused),
    ]
    return "\n\n".join(sections)


def page() -> str:
    return f"{PAGE.read_text().partition(MARKER)[0]}{MARKER}\n\n{tables()}\n"


if __name__ == "__main__":
    PAGE.write_text(page())
