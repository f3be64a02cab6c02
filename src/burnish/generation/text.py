"""Turns text into token ids and back, with the `tokenizers` library."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import tokenizers

from burnish.errors import InputError, ModelError
from burnish.generation.folder import read_text

_REPLACEMENT = "\ufffd"  # what a part of a character decodes to


class Tokenizer:
    """It neither pads nor truncates, whatever its file says: a prompt must arrive whole."""

    def __init__(self, path: Path) -> None:
        text = read_text(path)
        try:
            tokenizer = tokenizers.Tokenizer.from_str(text)
            if hasattr(tokenizer, "compile"):  # From version 1, only a compiled tokenizer encodes.
                tokenizer.padding = tokenizer.truncation = None
                tokenizer = tokenizer.compile()
            else:
                tokenizer.no_padding()
                tokenizer.no_truncation()
        except Exception as error:  # Before version 1, the library raises nothing more specific.
            raise ModelError(f"it is not a valid tokenizer ({error})", where=str(path)) from error
        self._tokenizer = tokenizer

    def id_of(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except UnicodeEncodeError as error:
            raise InputError("the prompt is not valid UTF-8") from error
        except Exception as error:
            raise InputError(f"the tokenizer cannot encode the prompt ({error})") from error

    def stream(self, tokens: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
        """Yield the text of the tokens as they come, in whole characters and without special tokens.

        A token's text may depend on what precedes it, as a leading space does. So the tokens that wait are decoded
        after those that last gave text, at first `before`. A character that the last token leaves unfinished is lost.
        """
        context, waiting, new = list(before), [], ""
        for token in tokens:
            waiting.append(token)
            new = self._tokenizer.decode(context + waiting)[len(self._tokenizer.decode(context)) :]
            if new and not new.endswith(_REPLACEMENT):
                yield new
                context, waiting, new = waiting, [], ""
        if rest := new.rstrip(_REPLACEMENT):
            yield rest
