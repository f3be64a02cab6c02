"""Parses a target's name: `native`, a preset, a CPU or a triple, then optionally a CPU and features, after commas.

A list of names, or a name such as `x86-64-any`, stands for several targets, which are the variants of one library.
Every word is checked against burnish's own tables, because LLVM only warns of an unknown name and carries on.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches

from burnish.errors import OptionError, suggest
from burnish.target.catalogue import ANY_CPU, CPUS, PRESETS, PRODUCTS, best_preset, with_features
from burnish.target.cores import usable_cores
from burnish.target.description import FEATURES, OLDEST_GLIBC, Target
from burnish.target.host import native_target, runs_here
from burnish.target.variants import chosen_variant, together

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


def find_target(name: str | Sequence[str], threads: int | None = None) -> Target:
    """If the name stands for several variants, return the one that this machine would run. It lists them all."""
    if not (names := target_names(name)):
        raise OptionError("the list of targets is empty", fix="name one, or leave the option out")
    target = chosen_variant(together(target for each in names for target in _parse(each)), runs_here)
    if target.system.is_engine:
        if threads not in (None, 1):
            cause = f"{target.system.name} runs on one thread, not on {threads}"
            raise OptionError(cause, fix="leave out the thread count")
        threads = 1
    return replace(target, threads=threads or usable_cores())


def target_names(name: str | Sequence[str]) -> list[str]:
    """The option `target` is one name or a list of them."""
    return [str(each) for each in (name if isinstance(name, list | tuple) else [name])]


def _parse(name: str) -> list[Target]:
    first, *rest = (word.strip() for word in name.split(","))
    if first in ANY_CPU:
        first, rest = ANY_CPU[first][0][0], [first, *rest]
    targets = [_parse_base(first)]
    if rest and not rest[0].startswith(("+", "-")):
        targets = _with_cpu(targets[0], rest.pop(0))
    for change in rest:
        targets = [with_features(each, _changed_features(each, change), each.environment) for each in targets]
    return targets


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
            ["native", *PRESETS, *ANY_CPU, *PRODUCTS],
            [*CPUS, *_TRIPLES, *vendors, "x86_64-windows"],
        )
    raise OptionError(f"there is no target {word!r}", fix=fix)


def _with_cpu(target: Target, word: str) -> list[Target]:
    """Switch to the named CPU and its features, or to several. As in LLVM, x86-64-v2 and the like count as CPUs."""
    levels = {name: preset for name, preset in PRESETS.items() if name.startswith("x86-64")}
    known = {"generic": best_preset(target.architecture, target.features, target.environment)} | levels | CPUS
    groups = {name: [cpu] for name, cpu in known.items()} | {
        name: [replace(PRESETS[preset], features=(*PRESETS[preset].features, *extras)) for preset, *extras in variants]
        for name, variants in ANY_CPU.items()
    }
    if word not in groups:
        fitting = [name for name, (each, *_) in groups.items() if each.architecture == target.architecture]
        fix = f"write a feature as +{word}" if word in FEATURES[target.architecture] else _suggest(word, fitting)
        raise OptionError(f"there is no CPU {word!r} for {target.architecture}", fix=fix)
    if (architecture := groups[word][0].architecture) != target.architecture:
        raise OptionError(f"{word} is a CPU for {architecture}, not for {target.architecture}", fix="name it alone")
    environment = target.environment
    if word in ANY_CPU and environment == "gnu":  # Machines with unknown CPUs have unknown systems too.
        environment = "gnu.{}.{}".format(*OLDEST_GLIBC)
    return [with_features(cpu, cpu.features, environment) for cpu in groups[word]]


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
