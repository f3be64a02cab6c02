"""Downloads MiniLM, compiles it for browsers, and serves a page that searches your own text by meaning.

    pip install ".[cross]" huggingface_hub
    python examples/browser/serve.py [PORT]

The page is static, so any web server can serve the folder build/browser instead.
"""

import shutil
import sys
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import burnish

FOLDER = Path("build/browser")
PAGE_FILES = ("index.html", "page.js", "worker.js", "tokenizer.js")


def download() -> tuple[str, str]:
    """The model, with 8-bit weights for a quarter of the download, and its vocabulary."""
    from huggingface_hub import hf_hub_download

    fetch = partial(hf_hub_download, "Xenova/all-MiniLM-L6-v2")
    return fetch("onnx/model_quantized.onnx"), fetch("vocab.txt")


def build(model: str, vocabulary: str, folder: Path) -> None:
    """The model takes one sentence at a time, of any length."""
    folder.mkdir(parents=True, exist_ok=True)
    burnish.compile(model, target="wasm32", dims={"batch_size": 1}).export_library(folder / "model.wasm")
    shutil.copyfile(vocabulary, folder / "vocab.txt")
    for name in PAGE_FILES:
        shutil.copyfile(Path(__file__).with_name(name), folder / name)


if __name__ == "__main__":
    build(*download(), FOLDER)
    address = ("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8000)
    with ThreadingHTTPServer(address, partial(SimpleHTTPRequestHandler, directory=FOLDER)) as server:
        print(f"Open http://127.0.0.1:{server.server_port}/ and press Ctrl-C when you are done.", flush=True)
        with suppress(KeyboardInterrupt):
            server.serve_forever()
