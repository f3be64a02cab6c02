"""Runs a session of onnxruntime's on the feeds that burnish's sessions take, and gives the results that they give."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from burnish.inference.description import tensor_type
from burnish.inference.feeds import Feed
from burnish.inference.values import OrtValue, as_array, is_ort_value
from burnish.runtime.signature import DTYPE_CODES


class Reference:
    """onnxruntime knows only its own `OrtValue`, and passes bfloat16 only in one, since numpy lacks that type."""

    def __init__(self, session: Any, value_class: Any) -> None:
        self.session, self._value_class = session, value_class
        self._bfloat16_outputs = {each.name for each in session.get_outputs() if each.type == tensor_type("bfloat16")}

    def run(self, names: Iterable[str] | None, feed: Feed, run_options: object) -> list[Any]:
        wants_bfloat16 = any(not names or name in names for name in self._bfloat16_outputs)
        if isinstance(feed, Mapping):
            feed = {name: self._converted(value, wants_bfloat16) for name, value in feed.items()}
        if wants_bfloat16 and all(map(is_ort_value, feed.values())):
            return [as_array(value).copy() for value in self.session.run_with_ort_values(names, feed, run_options)]
        outputs: list[Any] = self.session.run(names, feed, run_options)
        return outputs

    def _converted(self, value: Any, as_value: bool) -> Any:
        content = value._content if isinstance(value, OrtValue) else value
        if not isinstance(content, np.ndarray):
            return content
        if content.dtype.kind == "V" and content.dtype.name == "bfloat16":
            bits = np.asarray(content, order="C").view(np.uint16)
            return self._value_class.ortvalue_from_numpy_with_onnx_type(bits, DTYPE_CODES["bfloat16"])
        if as_value and content.dtype.kind in "fiub":
            return self._value_class.ortvalue_from_numpy(np.asarray(content, order="C"))
        return content
