"""Generates tokens from a language model's library. It needs only numpy."""

from collections.abc import Collection, Iterable, Iterator
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np

from burnish.errors import InputError, OptionError
from burnish.generation.decoder import ContextFullError, Decoder
from burnish.generation.sampling import Sampler
from burnish.runtime.session import Session

if TYPE_CHECKING:
    from burnish.inference.session import InferenceSession


def generate(
    session: "Session | InferenceSession",
    prompt_ids: Iterable[int],
    *,
    max_new_tokens: int = 256,
    stop_tokens: Collection[int] = (),
    temperature: float = 0,
    top_k: int = 0,
    top_p: float = 1,
    seed: int | None = None,
) -> Iterator[int]:
    """Yield the ids of the tokens that follow a prompt, from a decoder with a key/value cache.

    Args:
        max_new_tokens: It also ends when the model's context is full.
        stop_tokens: It ends at one of these, which is not yielded.
        temperature: 0 takes the likeliest token. Otherwise the logits are divided by it, and a token is drawn.
        top_k: If not 0, the draw is among so many of the likeliest tokens.
        top_p: The draw is among the fewest of the likeliest tokens whose probabilities add up to this.
        seed: Makes the draws repeatable.
    """
    if not isinstance(max_new_tokens, Integral) or max_new_tokens < 0:
        raise OptionError(f"max_new_tokens must be a whole number from 0, not {max_new_tokens!r}")
    sampler, stops = Sampler(temperature, top_k, top_p, seed), _ids(stop_tokens, "stop_tokens")
    prompt = _ids(prompt_ids, "the prompt")
    if not prompt:
        raise InputError("the prompt is empty", fix="give at least one token, such as the model's first")
    decoder = Decoder(_library_session(session), prompt, int(max_new_tokens))

    def tokens() -> Iterator[int]:
        new = prompt
        for _ in range(decoder.most_new_tokens):
            try:
                token = sampler.choose(decoder.logits_after(new))
            except ContextFullError:
                if new is prompt:
                    raise
                return
            if token in stops:
                return
            yield token
            new = [token]

    return tokens()


def _ids(given: Iterable[int], what: str) -> list[int]:
    """A batch of one, as tokenizers give it, is taken too."""
    array = np.asarray(list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else given)
    if array.size and (array.dtype.kind not in "iu" or array.shape[:-1] not in ((), (1,))):
        raise InputError(f"{what} must be one sequence of token ids, not {given!r:.60}")
    return list(map(int, array.flat))


def _library_session(session: object) -> Session:
    if isinstance(session, Session):
        return session
    if not hasattr(session, "_library_session"):
        raise InputError(f"a {type(session).__name__} is not a session of burnish's", fix="use `model.session()`")
    own: Session = session._library_session()
    return own
