"""Finds and runs the C compiler that builds the runtime and links libraries."""

import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import platformdirs

from burnish.compiler.linking.ndk import ndk_command
from burnish.errors import BuildError
from burnish.files import replacing
from burnish.runtime.elf import is_elf
from burnish.runtime.header import C_FOLDER
from burnish.target import HOST_TRIPLE
from burnish.target.systems import LINUX, is_android, system_of

C_FLAGS = ("-std=c11", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", f"-I{C_FOLDER}")
_ZIG = (sys.executable, "-m", "ziglang", "cc")
# At -O0 zig turns this sanitiser on, and links in 4 MB of its runtime.
_ZIG_NO_SANITISER = "-fno-sanitize=undefined"

# The runtime is built for the architecture's baseline (its oldest CPU), whatever the compiler defaults to or $CC names,
# so that it can report an unsuitable CPU instead of crashing on it. On x86-64 a later -march does not undo a flag such
# as -mavx2, so each extension that compilers use on their own is turned off by name. -mno-sse3 also turns off every
# later vector extension.
_X86_EXTENSIONS = ("sse3", "popcnt", "lzcnt", "bmi", "bmi2", "tbm", "movbe", "cx16", "sahf", "adx", "prfchw")
_BASELINE_FLAGS = {
    "x86_64": ("-march=x86-64", *(f"-mno-{name}" for name in _X86_EXTENSIONS)),
    "aarch64": ("-mcpu=generic", "-march=armv8-a"),
}
_ZIG_BASELINE_FLAGS = ("-mcpu=baseline",)
_EXTENSION_FLAG = re.compile(rf"-m(s?sse|avx|fma|f16c|{'|'.join(_X86_EXTENSIONS)})[\w.-]*")


@dataclass(frozen=True, slots=True)
class Toolchain:
    """A C compiler's command line."""

    command: tuple[str, ...]
    baseline_flags: tuple[str, ...] = ()  # They follow the command, and so override the CPU that it names.

    def run(self, *arguments: str | Path, folder: Path) -> None:
        command = [*self.command, *self.baseline_flags, *map(str, arguments)]
        # Without a scratch cache, zig keeps every object that it makes, weights included, in the user's home.
        with tempfile.TemporaryDirectory(prefix="burnish-") as scratch:
            variables = os.environ | {"ZIG_LOCAL_CACHE_DIR": scratch}
            try:
                done = subprocess.run(command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
            except OSError as error:
                raise BuildError(f"cannot run {shlex.join(command)}: {error.strerror}", fix="check $CC") from error
        if done.returncode:
            raise BuildError(f"the C compiler {describe_failure(done)}")

    def runtime_object(self, folder: Path) -> Path:
        return self.cached_object(C_FOLDER / "runtime.c", folder)

    def cached_object(self, source: Path, folder: Path, *includes: Path) -> Path:
        """Compile one of burnish's own C files in `folder`, unless the user's cache has its object already.

        It may include the files beside it, those of runtime/c, and those in the folders `includes`.
        """
        folders = dict.fromkeys((source.parent, C_FOLDER, *includes))
        sources = [path.read_bytes() for each in folders for path in sorted(each.glob("*.[ch]"))]
        flags = [flag for flag in C_FLAGS if not flag.startswith("-I")]  # Where burnish is installed does not matter.
        identity = (self.command, self.baseline_flags, flags, platform.machine(), platform.libc_ver(), sources)
        name = f"{source.stem}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}.o"
        cached = platformdirs.user_cache_path("burnish") / name
        if os.path.isfile(cached):
            return cached
        self.run(*C_FLAGS, "-c", source, "-o", name, folder=folder)
        with suppress(OSError, BuildError):  # a read-only home costs only time
            cached.parent.mkdir(parents=True, exist_ok=True)
            with replacing(cached) as draft:
                shutil.copyfile(folder / name, draft)
        return folder / name


def describe_failure(done: subprocess.CompletedProcess[bytes] | subprocess.CalledProcessError) -> str:
    """Describe a failed command by its status, its command line, and any output that was captured."""
    words = done.cmd if isinstance(done, subprocess.CalledProcessError) else done.args
    command = shlex.join(map(str, words)) if isinstance(words, list | tuple) else words
    streams = (
        text.decode(errors="replace") if isinstance(text, bytes) else text for text in (done.stdout, done.stderr)
    )
    return f"failed with status {done.returncode}:\n$ {command}\n{''.join(filter(None, streams))}".strip()


def ndk_toolchain(triple: str) -> Toolchain:
    return Toolchain(ndk_command(triple), _BASELINE_FLAGS[triple.partition("-")[0]])


def find_toolchain(triple: str) -> Toolchain:
    """The C compiler for a target, set to make code that runs on every CPU of the target's architecture."""
    if is_android(triple):
        return ndk_toolchain(triple)
    architecture, *_, environment = triple.split("-")
    has_zig, zig = importlib.util.find_spec("ziglang"), (*_ZIG, "-target", triple.replace("-unknown", ""))
    if system_of(triple) is not LINUX or environment.startswith("gnu."):  # Other compilers have only their own glibc.
        if not has_zig:
            raise BuildError(f"linking for {triple} needs ziglang", fix="`pip install ziglang`")
        return _zig_toolchain(zig)
    if chosen := _from_environment():
        machine = _triple_of(chosen)
        # Debian's musl-gcc is a wrapper, and reports glibc.
        has_libc = environment != "musl" or any("musl" in word for word in (machine, *chosen))
        if not machine or (machine.startswith(f"{architecture}-") and has_libc):
            return _for_baseline(chosen, architecture)
        if triple != HOST_TRIPLE:  # For this machine's own triple, a cross compiler in $CC is passed over.
            raise BuildError(
                f"$CC ({shlex.join(chosen)}) makes code for {machine}, and the target is {triple}",
                fix=f"set it to a compiler such as {architecture}-linux-{environment}-gcc, or unset it to use ziglang",
            )
    if triple == HOST_TRIPLE:
        for name in ("cc", "gcc", "clang"):
            if path := shutil.which(name):
                return _for_baseline((os.path.abspath(path),), architecture)
    if has_zig:
        return _zig_toolchain(zig)
    others = "install gcc or clang" if triple == HOST_TRIPLE else "set $CC to a cross compiler"
    raise BuildError(f"there is no C compiler for {triple} to link with", fix=f"`pip install ziglang`, or {others}")


def _for_baseline(command: tuple[str, ...], architecture: str) -> Toolchain:
    """Pair a compiler with the baseline flags that it understands. zig has its own names for CPUs."""
    flags = _BASELINE_FLAGS[architecture]
    if _is_gcc_or_clang(command[0]) or _accepts(command, flags):
        return Toolchain(command, flags)
    if _accepts(command, _ZIG_BASELINE_FLAGS):
        return _zig_toolchain(command)
    return Toolchain(command, flags)  # A broken compiler: its first real run will report why.


def _zig_toolchain(command: tuple[str, ...]) -> Toolchain:
    # In zig no later flag undoes -mavx2 and the like, so they are dropped.
    words = [word for word in command if not _EXTENSION_FLAG.fullmatch(word)]
    if not any(word.startswith("-fsanitize=") for word in words):
        words.append(_ZIG_NO_SANITISER)
    return Toolchain(tuple(words), _ZIG_BASELINE_FLAGS)


def _is_gcc_or_clang(program: str) -> bool:
    """Recognise these without the 10 ms that a trial run takes. A script of such a name may wrap zig, so is not one."""
    path = Path(os.path.realpath(shutil.which(program) or program))
    if not re.search(r"(^|-)(gcc|clang)(-[0-9.]+)?$", path.name):
        return False
    try:
        with path.open("rb") as file:
            return is_elf(file.read(4))
    except OSError:
        return False


@cache
def _accepts(command: tuple[str, ...], flags: tuple[str, ...]) -> bool:
    try:
        subprocess.run([*command, *flags, "-E", "-x", "c", "-"], input=b"", capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


def _from_environment() -> tuple[str, ...]:
    """Split $CC into words. A relative path becomes absolute, because the compiler runs in another folder."""
    try:
        words = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise BuildError(
            str(error).lower(), where="cannot read $CC", fix="write it as a shell would take it"
        ) from error
    if not words:
        return ()
    program, *flags = words
    return (os.path.abspath(program) if os.sep in program else program, *flags)


@cache
def _triple_of(command: tuple[str, ...]) -> str:
    """Ask a compiler for its target triple. One that does not answer gives "", and is then trusted to fit."""
    try:
        done = subprocess.run([*command, "-dumpmachine"], stdin=subprocess.DEVNULL, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    machine = done.stdout.decode(errors="replace").strip()
    return machine if re.fullmatch(r"\w+(-[\w.]+)+", machine) else ""
