"""Packs a linked library and a loader into a wheel, which needs only numpy."""

import base64
import hashlib
import keyword
import re
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

from burnish.errors import OptionError
from burnish.files import replacing
from burnish.runtime.library import LibraryFile
from burnish.runtime.loader import needed_glibc
from burnish.runtime.manifest import ConstantInfo, Manifest
from burnish.runtime.signature import TensorInfo
from burnish.target import OLDEST_GLIBC
from burnish.target.systems import LINUX, system_of
from burnish.version import __version__

_SOURCES = Path(__file__).parents[2]  # the package burnish
_LOADER = "_burnish"  # the folder in the wheel's package that holds a copy of the modules that run a library
_IMPORT = re.compile(r"^from burnish\.([\w.]+) import", re.MULTILINE)
_VERSION = r"\d+(?:\.\d+)*(?:(?:a|b|rc)\d+)?(?:\.post\d+)?(?:\.dev\d+)?(?:\+[a-z0-9]+(?:\.[a-z0-9]+)*)?"
_FILE_NAME = re.compile(rf"([A-Za-z](?:[\w.]|-(?!\d))*)(?:-({_VERSION})(?:-(py3-none-\w+))?)?\.whl", re.ASCII)


@dataclass(frozen=True, slots=True)
class WheelName:
    package: str
    version: str
    tag: str  # or "" if it is left to burnish

    @staticmethod
    def of(path: Path) -> "WheelName":
        parts = _FILE_NAME.fullmatch(path.name)
        if not parts:
            fix = "give it a name and a version, as in my_model-1.0.whl, and burnish adds the tags"
            raise OptionError(f"a wheel cannot be named {path.name!r}", fix=fix)
        package = re.sub(r"[-_.]+", "_", parts[1]).strip("_").lower()
        if keyword.iskeyword(package) or package in (*sys.stdlib_module_names, "numpy", "ml_dtypes", "burnish"):
            raise OptionError(f"a wheel's package cannot be {package!r}, as that name is taken", fix="choose another")
        return WheelName(package, parts[2] or "0", parts[3] or "")


def check_wheel_contents(manifest: Manifest) -> None:
    if (system := system_of(manifest.triple)) is not LINUX:
        cause = f"a wheel is for Linux, and the target is {system.name}"
        raise OptionError(cause, fix="leave out the build function")
    if libraries := sorted({name for module in manifest.modules for name in module.libraries}):
        cause = f"a wheel holds one library, and this one needs {', '.join(libraries)}"
        raise OptionError(cause, fix="compile it without that back end")


def write_wheel(library: LibraryFile, path: Path) -> Path:
    """Write the wheel beside `path`, under that name with the tags that pip needs. Return where it is."""
    name, tag = WheelName.of(path), f"py3-none-{_platform(library)}"
    if name.tag not in ("", tag):
        raise OptionError(f"this wheel's tags are {tag}, not {name.tag}", fix="leave them out of its name")
    info = f"{name.package}-{name.version}.dist-info"
    files: dict[str, bytes | memoryview] = {f"{name.package}/model.so": library.content}
    files |= {f"{name.package}/{file}": text.encode() for file, text in _package(name.package).items()}
    files[f"{info}/METADATA"] = _metadata(name, library.manifest).encode()
    files[f"{info}/WHEEL"] = (
        f"Wheel-Version: 1.0\nGenerator: burnish {__version__}\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()
    )
    record = [f"{file},sha256={_digest(content)},{len(content)}\n" for file, content in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()

    wheel = path.with_name(f"{name.package}-{name.version}-{tag}.whl")
    with replacing(wheel) as draft, zipfile.ZipFile(draft, "w") as archive:  # uncompressed: weights barely shrink
        for file, content in files.items():
            entry = zipfile.ZipInfo(file)  # It has a fixed date, so that one library always gives the same wheel.
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content)
    return wheel


def _platform(library: LibraryFile) -> str:
    """The platform tag. It states the C library that the file really needs."""
    architecture = library.manifest.architecture
    if library.manifest.triple.endswith("musl"):
        return f"musllinux_1_2_{architecture}"
    major, minor = max(needed_glibc(library.content, library.where), OLDEST_GLIBC)
    return f"manylinux_{major}_{minor}_{architecture}"


def _metadata(name: WheelName, manifest: Manifest) -> str:
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {name.package}",
        f"Version: {name.version}",
        f"Summary: A model that burnish compiled for {manifest.target}",
        "Requires-Python: >=3.11",
        "Requires-Dist: numpy>=2.0",
    ]
    tensors: list[TensorInfo | ConstantInfo] = [*manifest.inputs, *manifest.outputs, *manifest.constants]
    if any(each.dtype.name == "bfloat16" for each in tensors):
        lines.append("Requires-Dist: ml_dtypes>=0.5")
    return "\n".join([*lines, ""])


def _package(package: str) -> dict[str, str]:
    """The Python files, by their paths in the package: its front, and every module of burnish that this imports."""
    files = {"__init__.py": Path(__file__).with_name("wheel_init.py.in").read_text(encoding="utf-8")}
    waiting = _IMPORT.findall(files["__init__.py"])
    while waiting:
        module = Path(*waiting.pop().split("."))
        source = module / "__init__.py" if (_SOURCES / module).is_dir() else module.with_suffix(".py")
        if not files.get(place := f"{_LOADER}/{source}"):
            files[place] = (_SOURCES / source).read_text(encoding="utf-8")
            waiting += _IMPORT.findall(files[place])
        for folder in Path(place).parents[:-1]:
            files.setdefault(f"{folder}/__init__.py", "")
    renamed = {file: _IMPORT.sub(rf"from {package}.{_LOADER}.\1 import", text) for file, text in files.items()}
    return renamed | {"py.typed": ""}


def _digest(content: bytes | memoryview) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
