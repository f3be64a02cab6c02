"""The package metadata of the `onnxruntime` module that burnish supplies."""

import os
from importlib.metadata import Distribution
from pathlib import Path

ONNXRUNTIME_VERSION = "1.32.0"  # the release whose interface burnish follows


class SuppliedDistribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {ONNXRUNTIME_VERSION}\n"
            "Summary: onnxruntime's interface, supplied by burnish\n",
            "top_level.txt": "onnxruntime\n",
        }
        return texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path
