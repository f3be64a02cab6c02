"""Recognises, by their first bytes, the kinds of file that people mistake for ONNX models."""

import re

HEAD_BYTES = 4096

_EXPORT = "export the model to ONNX"
_FROM_TORCH = "load the model in PyTorch, and give that to burnish.compile or save it as a .pt2 file with torch.export"
_UNPACK = "unpack it, and name the .onnx file inside"
_ZIP = rb"PK\x03\x04"

# What a failed download leaves in place of any file, be it a model or its data.
_FAILED_DOWNLOADS = (
    (
        rb"version https://git-lfs\.",
        "a git-LFS pointer, not the file that it stands for",
        "fetch the file with `git lfs pull`",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype\s|!--[ -~]{8}|\?xml\s|(html|head|body)[\s>])",
        "a web page (HTML or XML), saved in place of the file",
        "download it again from the link to the raw file, signed in if the site requires it",
    ),
)
# The first match counts, so a format comes before the container that it uses.
_OTHER_FORMATS = (
    (
        _ZIP + rb".{26}[^\x00]*/(data\.pkl|data/0|version|\.data/version|archive_format)",
        "a PyTorch checkpoint",
        _FROM_TORCH,
    ),
    (rb"\x80\x02\x8a\x0al\xfc\x9cF", "a PyTorch checkpoint", _FROM_TORCH),
    (rb"\x80[\x02-\x05]", "a Python pickle, which is never loaded", _EXPORT),
    (rb'.{4}\x00{4}\{\s*"', "a safetensors file, which has weights but no graph", _FROM_TORCH),
    (rb"GGUF", "a GGUF file, for llama.cpp", "export the original model to ONNX"),
    (rb".{4}ORTM", "a model in onnxruntime's own ORT format", "use the .onnx file that it was made from"),
    (rb".{4}TFL3", "a TensorFlow Lite model", "convert it with tf2onnx"),
    (rb"\x08\x01\x12.{1,5}\x0a.*\x0a[\x01-\x20]Placeholder", "a TensorFlow SavedModel", "convert it with tf2onnx"),
    (rb"\x0a.{1,250}\x12(\x0bPlaceholder|\x05Const)", "a TensorFlow graph", "convert it with tf2onnx"),
    (rb"\x89HDF\r\n", "an HDF5 file, such as Keras saves", _EXPORT),
    (rb"\x93NUMPY", "a numpy array", "name the model's own file"),
    (_ZIP + rb".{26}[^\x00]*\.npy", "an archive of numpy arrays", "name the model's own file"),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"\x1f\x8b", "a gzip archive", _UNPACK),
    (rb"BZh\d1AY", "a bzip2 archive", _UNPACK),
    (rb"\xfd7zXZ\x00", "an xz archive", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "a zstd archive", _UNPACK),
    (rb"7z\xbc\xaf", "a 7z archive", _UNPACK),
    (rb"Rar!\x1a", "a RAR archive", _UNPACK),
    (
        rb"\x7fELF",
        "a compiled library or program, not an ONNX model",
        "name the .onnx file, or open a library that burnish made with burnish.load",
    ),
    (rb"\x89PNG|\xff\xd8\xff", "an image", "name the model's own file"),
)


def identify(head: bytes) -> tuple[str, str] | None:
    """If the file is of a known kind, return what it is and what to do about it."""
    return _first_match(head, _FAILED_DOWNLOADS + _OTHER_FORMATS)


def identify_failed_download(head: bytes) -> tuple[str, str] | None:
    """Like `identify`, for a file of raw weights. It tries only signatures too long to occur there by chance."""
    return _first_match(head, _FAILED_DOWNLOADS)


def _first_match(head: bytes, kinds: tuple[tuple[bytes, str, str], ...]) -> tuple[str, str] | None:
    for signature, kind, fix in kinds:
        if re.match(signature, head, re.DOTALL):
            return f"it is {kind}", fix
    return None
