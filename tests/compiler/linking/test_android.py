"""Libraries for Android, as far as they can be checked with no NDK and no phone."""

import re
import tarfile
from dataclasses import replace

import pytest
from cross import CROSS_GCC, CROSS_ROOT, QEMU, build_example, check_example, emulated, readelf
from models import convnet, dense, encoder, parse
from ndk import check_elf, make_ndk, needs_clang

import burnish
from burnish import tuning
from burnish.compiler.linking.ndk import NDK_VARIABLES, SDK_VARIABLES, ndk_command
from burnish.compiler.linking.toolchain import find_toolchain
from burnish.target import find_target

TRIPLE = find_target("aarch64-android").triple
pytestmark = [emulated, needs_clang]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return make_ndk(tmp_path_factory.mktemp("an ndk"))


@pytest.fixture(autouse=True)
def no_ndk(monkeypatch):
    for name in (*NDK_VARIABLES, *SDK_VARIABLES, "ANDROID_API"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def ndk(root, no_ndk, monkeypatch):
    monkeypatch.setenv("ANDROID_NDK_HOME", str(root))


def calls_libm():
    names = [f"{name}{end}" for name in ("Acos", "Asin", "Atan", "Cos", "Sin", "Tan") for end in ("", "h")]
    names += ["Erf", "Exp", "Log"]
    terms = " ".join(f"t{n} = {name}(x) u{n} = {name}(d)" for n, name in enumerate(names))
    singles, doubles = (", ".join(f"{letter}{n}" for n in range(len(names))) for letter in "tu")
    return parse(f"""g (float[8] x, double[8] d) => (y, z, h) {{ {terms}  p = Pow(x, x)  m = Mod<fmod=1>(x, p)
        y = Sum({singles}, m)  z = Sum({doubles})  half = Cast<to=10>(x)  h = Mul(half, half) }}""")


@pytest.mark.parametrize("build_func", ["default", "ndk"])
def test_a_library_is_aligned_for_16_kb_pages_and_imports_only_what_bionic_has(ndk, tmp_path, monkeypatch, build_func):
    monkeypatch.setenv("CC", "cc")  # for this machine, and so passed over
    burnish.compile(calls_libm(), target="aarch64-android").export_library(tmp_path / "libm1.so", build_func)
    assert {"pthread_create", "getauxval", "acosh", "tan", "fmod"} <= check_elf(tmp_path / "libm1.so")


@pytest.mark.parametrize("build_func", ["default", "ndk"])
def test_a_library_carries_its_own_name(ndk, tmp_path, build_func):
    burnish.compile(dense(), target="aarch64-android").export_library(tmp_path / "lib a,b.so", build_func)
    assert "Library soname: [lib a,b.so]" in readelf("--dynamic", tmp_path / "lib a,b.so")


def test_a_call_that_bionic_lacks_does_not_link(ndk, tmp_path):
    (tmp_path / "a.c").write_text("int get_nprocs(void); int f(void) { return get_nprocs(); }")  # from API 23
    with pytest.raises(burnish.BuildError, match=r"(?s)\$ .*bin/clang.* --target=aarch64-linux-android21 .*get_nprocs"):
        find_toolchain(TRIPLE).run("-shared", "a.c", "-Wl,-z,defs", folder=tmp_path)


@pytest.mark.parametrize("model", [convnet, encoder])
def test_results_with_glibc_in_bionics_place(ndk, tmp_path, model):
    burnish.compile(model(), target="aarch64-android,cortex-a55").export_library(tmp_path / "model.so")
    for name, glibc in {"libc.so": "libc.so.6", "libm.so": "libm.so.6", "libdl.so": "libdl.so.2"}.items():
        (tmp_path / name).symlink_to(CROSS_ROOT / "lib" / glibc)
    # Bionic exports it, and glibc has it only to link statically. The example never forks.
    (tmp_path / "atfork.c").write_text("int pthread_atfork(void *prepare, void *parent, void *child) { return 0; }")
    build_example(tmp_path, [CROSS_GCC, "atfork.c"])
    check_example(tmp_path, model(), *QEMU, "-E", "LD_LIBRARY_PATH=.")


def test_kernels_leave_androids_register_alone():
    def uses_x18(target):
        return bool(re.search(r"\b[xw]18\b", burnish.compile(convnet(), target=target).get_lib().get_source("asm")))

    assert (uses_x18("aarch64-linux"), uses_x18("aarch64-android")) == (True, False)


def test_the_tuners_candidates_are_built_the_same_way(ndk, tmp_path):
    (task,) = tuning.extract_tasks(parse("g (double[64] x) => (y) { y = Tan(x) }"), target="aarch64-android")
    with tuning.LocalBuilder(1, build_func="ndk") as builder:
        result = builder.build(tuning.BuildJob(task.workload, task.best)).result()
    (tmp_path / "kernel.so").write_bytes(result.artifact.content)
    assert check_elf(tmp_path / "kernel.so") == {"tan"}


def test_an_archive_links_with_the_ndk(ndk, tmp_path):
    burnish.compile(dense(), target="aarch64-android").export_library(tmp_path / "m.tar", "tar")
    with tarfile.open(tmp_path / "m.tar") as archive:
        archive.extractall(tmp_path, filter="data")
    find_toolchain(TRIPLE).run("-shared", *tmp_path.glob("*.o"), "-Wl,-z,defs", "-lm", "-o", "m.so", folder=tmp_path)
    assert "pthread_create" in check_elf(tmp_path / "m.so")


def test_kernels_in_several_objects_link_and_archive(ndk, tmp_path):
    code = burnish.compile(parse("g (double[8] x) => (y) { y = Tan(x) }"), target="aarch64-android")._store.code
    (tmp_path / "part.c").write_text("int one_more(void) { return 1; }")
    find_toolchain(TRIPLE).run("-fPIC", "-c", "part.c", folder=tmp_path)
    (root,) = code.modules
    code = replace(code, modules=[replace(root, objects=[*root.objects, (tmp_path / "part.o").read_bytes()])])
    for build_func in ("default", "tar"):
        code.link([], tmp_path / build_func, build_func, "m.so")
        assert b"one_more" in (tmp_path / build_func).read_bytes()
    assert "tan" in check_elf(tmp_path / "default")


def test_linux_refuses_to_load_one_even_on_the_same_cpu(ndk, tmp_path, monkeypatch):
    burnish.compile(dense(), target="aarch64-android").export_library(tmp_path / "m.so")
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    with pytest.raises(burnish.LibraryError, match="built for Android"):
        burnish.load(tmp_path / "m.so")


@pytest.mark.parametrize("variable", NDK_VARIABLES)
def test_each_usual_variable_finds_the_ndk(root, monkeypatch, variable):
    monkeypatch.setenv(variable, str(root))
    assert ndk_command(TRIPLE)[0] == f"{root}/toolchains/llvm/prebuilt/linux-x86_64/bin/clang"


@pytest.mark.parametrize("variable", SDK_VARIABLES)
def test_the_sdks_newest_ndk_serves(root, tmp_path, monkeypatch, variable):
    (tmp_path / "ndk/9.1.0").mkdir(parents=True)
    (tmp_path / "ndk/27.2.12479018").symlink_to(root)
    monkeypatch.setenv(variable, str(tmp_path))
    assert "/ndk/27.2.12479018/" in ndk_command(TRIPLE)[0]


@pytest.mark.parametrize(
    ("target", "variable", "chosen"),
    [
        ("aarch64-android", "", "aarch64-linux-android21"),
        ("aarch64-android", "24", "aarch64-linux-android24"),
        ("aarch64-android", "android-35", "aarch64-linux-android35"),
        ("aarch64-linux-android35", "24", "aarch64-linux-android35"),
        ("aarch64-linux-android25", "", "aarch64-linux-android24"),
        ("x86_64-linux-android", "", "x86_64-linux-android21"),
    ],
)
def test_the_compiler_follows_the_abi_and_the_api_level(ndk, monkeypatch, target, variable, chosen):
    monkeypatch.setenv("ANDROID_API", variable)
    assert f"--target={chosen}" in find_toolchain(find_target(target).triple).command


@pytest.mark.parametrize("level", ["19", "36", "Tiramisu"])
def test_a_level_that_the_ndk_lacks_is_refused(ndk, monkeypatch, level):
    monkeypatch.setenv("ANDROID_API", level)
    with pytest.raises(burnish.BuildError, match=f"no API level '{level}'.*from 21 to 35"):
        find_toolchain(TRIPLE)


@pytest.mark.parametrize(("target", "build_func"), [("aarch64-android", "default"), ("native", "ndk")])
def test_without_an_ndk_the_error_says_what_to_set(tmp_path, monkeypatch, target, build_func):
    model = burnish.compile(dense(), target=target)
    with pytest.raises(burnish.BuildError, match=r"none was found; set \$ANDROID_NDK_HOME"):
        model.export_library(tmp_path / "m.so", build_func)
    monkeypatch.setenv("ANDROID_NDK_ROOT", str(tmp_path))
    with pytest.raises(burnish.BuildError, match=r"\$ANDROID_NDK_ROOT leads to .* has no toolchains/llvm"):
        model.export_library(tmp_path / "m.so", build_func)


def test_code_for_linux_is_not_linked_for_android(ndk, tmp_path):
    with pytest.raises(burnish.BuildError, match="use the target aarch64-android"):
        burnish.compile(dense(), target="aarch64-linux").export_library(tmp_path / "m.so", "ndk")
