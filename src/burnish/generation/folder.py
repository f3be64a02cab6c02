"""Reads a language model's folder, as onnxruntime-genai's builder, optimum or the model hub lays it out."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.errors import ModelError

_MODEL_FILES = ("model.onnx", "onnx/model.onnx")
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token")


@dataclass(frozen=True, slots=True)
class ModelFolder:
    model: Path
    tokenizer: Path
    chat_template: str | None
    special_tokens: dict[str, str]  # the text of each, by the name that a chat template uses
    stop_tokens: frozenset[int]
    context_length: int | None

    @staticmethod
    def read(folder: Path, model: str | None = None) -> "ModelFolder":
        """`model` is the ONNX file's path within the folder, if that is not to be found by the usual names."""
        if not folder.is_dir():
            cause = "it is not a folder" if folder.exists() else "there is no such folder"
            raise ModelError(cause, where=str(folder), fix="name the folder that has the model and its tokenizer.json")
        genai, config, generation, tokenizer, tokens = (
            _Config(folder / f"{name}.json")
            for name in ("genai_config", "config", "generation_config", "tokenizer_config", "special_tokens_map")
        )
        named = model or genai.get(str, "model", "decoder", "filename")
        return ModelFolder(
            model=_first_file(folder, (named,) if named else _MODEL_FILES),
            tokenizer=_first_file(folder, ("tokenizer.json",)),
            chat_template=_chat_template(folder / "chat_template.jinja", tokenizer),
            special_tokens={
                name: text for name in _SPECIAL_TOKENS if (text := tokenizer.token(name) or tokens.token(name))
            },
            stop_tokens=frozenset(
                genai.ids("model", "eos_token_id") + generation.ids("eos_token_id") + config.ids("eos_token_id")
            ),
            context_length=genai.get(int, "model", "context_length")
            or config.get(int, "max_position_embeddings")
            or config.get(int, "n_positions"),
        )


def read_text(path: Path) -> str:
    """Read UTF-8, with or without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(error.strerror or str(error), where=f"cannot read {path}") from error
    except UnicodeDecodeError as error:
        raise ModelError("it is not UTF-8 text", where=f"cannot read {path}") from error


class _Config:
    """A JSON file of settings. One that does not exist has none."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._settings = json.loads(read_text(path)) if path.exists() else {}
        except (ValueError, RecursionError) as error:
            raise ModelError(f"it is not valid JSON ({error})", where=str(path)) from error

    def get(self, kind: Any, *keys: str) -> Any:
        """The setting under these nested keys, which must be of this type, or None."""
        value = self._settings
        for key in keys:
            if not isinstance(value, dict):
                raise ModelError(f"expected an object with {key!r}, not {value!r:.40}", where=str(self._path))
            if (value := value.get(key)) is None:
                return None
        if isinstance(value, bool) or not isinstance(value, kind):
            raise self.refusal(value, *keys)
        return value

    def ids(self, *keys: str) -> list[int]:
        """A setting that is one token id, or a list of them."""
        value = self.get(int | list, *keys)
        ids = [value] if isinstance(value, int) else value or []
        if not all(isinstance(token, int) for token in ids):
            raise self.refusal(value, *keys)
        return ids

    def token(self, name: str) -> str | None:
        """A special token's text. Older files wrap it in an object."""
        value = self.get(str | dict, name)
        text: str | None = self.get(str, name, "content") if isinstance(value, dict) else value
        return text

    def refusal(self, value: object, *keys: str) -> ModelError:
        return ModelError(f"{'.'.join(keys)} cannot be {value!r:.40}", where=str(self._path))


def _first_file(folder: Path, names: tuple[str, ...]) -> Path:
    for name in names:
        if (folder / name).is_file():
            return folder / name
    others = [str(path.relative_to(folder)) for each in (folder, folder / "onnx") for path in each.glob("*.onnx")]
    fix = f"--model can name {' or '.join(sorted(others))}" if others and names[0].endswith(".onnx") else ""
    raise ModelError(f"the folder has no {' or '.join(names)}", where=str(folder), fix=fix)


def _chat_template(path: Path, tokenizer: _Config) -> str | None:
    if path.exists():
        return read_text(path)
    template: str | list[Any] | None = tokenizer.get(str | list, "chat_template")
    if not isinstance(template, list):
        return template
    for entry in template:  # There is one for each use, such as calling tools.
        match entry:
            case {"name": "default", "template": str(text)}:
                return text
    raise tokenizer.refusal(template, "chat_template")
