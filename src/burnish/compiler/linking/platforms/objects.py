"""How a kernel's object, which is compiled and cached under a placeholder's name, gets a symbol of its own."""

import hashlib
from collections.abc import Collection, Iterable
from typing import Protocol

from burnish.compiler.linking.relocatable import defined_symbols, rename_symbols

# A kernel's text is made under this name, so that it does not depend on the model and can be cached.
PLACEHOLDER_SYMBOL = "unnamed_function"


class ObjectFormat(Protocol):
    def symbol(self, prefix: str, function: str) -> str:
        """The symbol for a function of the library whose symbols start with `prefix`."""

    def renamed(self, content: bytes, symbol: str) -> bytes:
        """The object with `symbol` in place of the placeholder."""

    def undefined(self, symbols: Collection[str], objects: Iterable[bytes]) -> set[str]:
        """Those of the symbols that none of the objects defines."""


class Elf:
    """Symbols are readable, for profilers and debuggers."""

    def symbol(self, prefix: str, function: str) -> str:
        return f"{prefix}_{function}"

    def renamed(self, content: bytes, symbol: str) -> bytes:
        return rename_symbols(content, PLACEHOLDER_SYMBOL, symbol)

    def undefined(self, symbols: Collection[str], objects: Iterable[bytes]) -> set[str]:
        return set(symbols).difference(*map(defined_symbols, objects))


class Opaque:
    """Serves any format whose symbols are stripped. Each is as long as the placeholder, so that nothing moves."""

    def symbol(self, prefix: str, function: str) -> str:
        return f"k{hashlib.sha256(function.encode()).hexdigest()}"[: len(PLACEHOLDER_SYMBOL)]

    def renamed(self, content: bytes, symbol: str) -> bytes:
        return content.replace(PLACEHOLDER_SYMBOL.encode(), symbol.encode())

    def undefined(self, symbols: Collection[str], objects: Iterable[bytes]) -> set[str]:
        """It finds those that occur nowhere, and leaves the rest to the linker."""
        contents = b"".join(objects)
        return {symbol for symbol in symbols if symbol.encode() not in contents}
