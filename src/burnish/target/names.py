"""Parses a target's name: `native`, a preset, a CPU or a triple, then optionally a CPU and features, after commas.

Every word is checked against burnish's own tables, because LLVM only warns of an unknown name and carries on.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches

from burnish.errors import OptionError, suggest
from burnish.target.catalogue import CPUS, PRESETS, PRODUCTS, best_preset, with_features
from burnish.target.cores import usable_cores
from burnish.target.description import FEATURES, OLDEST_GLIBC, Target
from burnish.target.host import native_target

_TRIPLE = re.compile(
    r"(x86_64|aarch64|arm64)(?:-[a-z]\w*)?-linux(?:-(gnu(?:\.(\d+)\.(\d+))?|musl|android(?:[1-9][0-9])?))?"
)
_TRIPLES = [
    f"{architecture}-linux-{libc}" for architecture in ("x86_64", "aarch64") for libc in ("gnu", "musl", "android")
]
_WINDOWS = re.compile(r"x86_64(?:-[a-z]\w*)?-windows(?:-gnu|-msvc)?")  # One DLL serves both compilers.
# The calling conventions, or the kernels, need these.
_MANDATORY_FEATURES = {"x86_64": ("sse", "sse2"), "aarch64": ("fp-armv8", "neon"), "wasm32": ("simd128",)}
_EXAMPLE = "aarch64-linux-gnu,cortex-a76,+dotprod"


def find_target(name: str, threads: int | None = None) -> Target:
    first, *rest = (word.strip() for word in str(name).split(","))
    target = _parse_base(first)
    if rest and not rest[0].startswith(("+", "-")):
        target = _with_cpu(target, rest.pop(0))
    for change in rest:
        target = with_features(target, _changed_features(target, change), target.environment)
    if target.architecture == "wasm32":
        if threads not in (None, 1):
            raise OptionError(f"WebAssembly runs on one thread, not on {threads}", fix="leave out the thread count")
        threads = 1
    return replace(target, threads=threads or usable_cores())


def _parse_base(word: str) -> Target:
    if word == "native":
        return native_target()
    if named := PRESETS.get(word) or CPUS.get(word):
        return named
    if triple := _TRIPLE.fullmatch(word):
        architecture = triple[1].replace("arm64", "aarch64")
        if triple[3] and not OLDEST_GLIBC <= (int(triple[3]), int(triple[4])) < (3, 0):
            fix = "name a version from {}.{} on".format(*OLDEST_GLIBC)
            raise OptionError(f"burnish cannot link for glibc {triple[3]}.{triple[4]}", fix=fix)
        return best_preset(architecture, _MANDATORY_FEATURES[architecture], triple[2] or "gnu")
    if _WINDOWS.fullmatch(word):
        return replace(PRESETS["x86-64"], environment="windows")
    if re.search(r"[\s:+=]", word):
        fix = f"put commas between a triple, its CPU and each feature, as in {_EXAMPLE}"
    elif re.match(r"(arm(?!64)|thumb|i[3-6]86|riscv|powerpc|wasm64)\w*-|.*-(darwin|macos|ios|windows)", word):
        fix = "burnish makes code for x86_64 and aarch64 on Linux and Android, for x86_64-windows, and for wasm32"
    else:
        vendors = (triple.replace("-", "-unknown-", 1) for triple in _TRIPLES)
        fix = _suggest(
            word.replace("arm64", "aarch64").replace("amd64", "x86-64"),
            ["native", *PRESETS, *PRODUCTS],
            [*CPUS, *_TRIPLES, *vendors, "x86_64-windows"],
        )
    raise OptionError(f"there is no target {word!r}", fix=fix)


def _with_cpu(target: Target, word: str) -> Target:
    """Switch to the named CPU and its features. As in LLVM, x86-64-v2 and the like count as CPUs."""
    levels = {name: preset for name, preset in PRESETS.items() if name.startswith("x86-64")}
    known = {"generic": best_preset(target.architecture, target.features, target.environment)} | levels | CPUS
    cpu = known.get(word)
    if cpu is None:
        fitting = [name for name, each in known.items() if each.architecture == target.architecture]
        fix = f"write a feature as +{word}" if word in FEATURES[target.architecture] else _suggest(word, fitting)
        raise OptionError(f"there is no CPU {word!r} for {target.architecture}", fix=fix)
    if cpu.architecture != target.architecture:
        raise OptionError(f"{word} is a CPU for {cpu.architecture}, not for {target.architecture}", fix="name it alone")
    return with_features(cpu, cpu.features, target.environment)


def _changed_features(target: Target, change: str) -> set[str]:
    """Apply "+name" or "-name". As in LLVM, "+" adds all that it implies, and "-" removes all that implies it."""
    implied = FEATURES[target.architecture]
    sign, name = change[:1], change[1:]
    features = set(target.features)
    if sign not in ("+", "-"):
        raise OptionError(f"{change!r} is out of place in a target", fix=f"write it as in {_EXAMPLE}")
    if name in _MANDATORY_FEATURES[target.architecture]:
        if sign == "-":
            raise OptionError(f"code for {target.architecture} cannot do without {name}", fix=f"leave out {change}")
    elif name not in implied:
        cause = f"there is no feature {name!r} that burnish uses on {target.architecture}"
        raise OptionError(cause, fix=suggest(name, implied))
    elif sign == "+":
        features.add(name)
        for each in reversed(implied):  # One pass is enough, as a feature implies only earlier ones.
            if each in features:
                features.update(implied[each])
    else:
        features.discard(name)
        for each in implied:
            if not features.issuperset(implied[each]):
                features.discard(each)
    return features


def _suggest(word: str, listed: Iterable[str], others: Iterable[str] = ()) -> str:
    """Write the fix for an unknown word. `others` may be suggested as close matches, but are too many to list."""
    word = word.lower()
    listed = list(listed)
    containing = [name for name in listed if word == name or word in name.split("-")]
    if containing:
        return f"did you mean {min(containing, key=len)!r}?"
    return suggest(word, get_close_matches(word, [*listed, *others], n=1) or listed)
