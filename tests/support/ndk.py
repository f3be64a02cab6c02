"""A stand-in for the Android NDK: a real clang and lld in the NDK's layout, which find a sysroot by their own rules.

The headers are glibc's. The libraries are stubs, as the NDK's are, and export only names that Bionic has at API 21.
"""

import re
import shutil
import subprocess
from pathlib import Path

from cross import CROSS_GCC, CROSS_ROOT, readelf
from needs import needs

CLANG, LLD = shutil.which("clang"), shutil.which("ld.lld")
needs_clang = needs("clang", "lld")

# Add a name only if Bionic's symbol map (libc.map.txt, libm.map.txt) has it, and not as introduced after 21.
_LIBC = """
    __errno __sched_cpucount __stack_chk_fail __stack_chk_guard _exit abort alarm atoi atol calloc clock_gettime
    close exit fclose fflush fgets fopen fork fprintf fputs fread free fscanf fseek fstat ftell fwrite getauxval
    getenv getpagesize getpid kill madvise malloc memcmp memcpy memmove memset mmap mprotect munmap nanosleep open
    pipe posix_memalign printf pthread_atfork pthread_cond_broadcast pthread_cond_destroy pthread_cond_init
    pthread_cond_wait pthread_create pthread_join pthread_mutex_destroy pthread_mutex_init pthread_mutex_lock
    pthread_mutex_timedlock pthread_mutex_unlock pthread_once pthread_sigmask puts qsort read realloc
    sched_getaffinity sched_yield sigaction sigfillset snprintf sscanf strchr strcmp strcpy strcspn strerror strlen
    strncmp strstr strtol strtoll sysconf vsnprintf waitpid write"""
_LIBM = """
    acos acosh asin asinh atan atanh ceil cos cosh erf exp exp2 expm1 floor fma fmod log log1p pow rint sin sincos sinh
    sqrt tan tanh"""
BIONIC = {
    "libc.so": _LIBC.split(),
    "libm.so": [name + suffix for name in _LIBM.split() for suffix in ("", "f")],
    "libdl.so": ["dlclose", "dlerror", "dlopen", "dlsym"],
}

# What glibc's headers and gcc's helpers call some of them.
RENAMED = {
    "__errno_location": "__errno",
    "__getauxval": "getauxval",
    "__isoc99_fscanf": "fscanf",
    "__isoc99_sscanf": "sscanf",
}


def _output(*command):
    return subprocess.check_output(command, text=True).strip()


def make_ndk(root, levels=(21, 24, 35)):
    prebuilt = root / "toolchains/llvm/prebuilt/linux-x86_64"
    libraries = prebuilt / "sysroot/usr/lib/aarch64-linux-android"
    for folder in (prebuilt / "bin", libraries):
        folder.mkdir(parents=True)
    clang = shutil.copy(CLANG, prebuilt / "bin/clang")  # through a link, it would look beside the original
    for name in ("ld", "ld.lld"):
        (prebuilt / "bin" / name).symlink_to(LLD)
    (prebuilt / "sysroot/usr/include").symlink_to(CROSS_ROOT / "include")

    resources = Path(_output(clang, "-print-resource-dir"))
    assert resources.is_relative_to(prebuilt)
    (resources / "lib/linux").mkdir(parents=True)
    (resources / "include").symlink_to(Path(_output(CLANG, "-print-resource-dir"), "include"))
    for helpers in (libraries / "libgcc.a", resources / "lib/linux/libclang_rt.builtins-aarch64-android.a"):
        helpers.symlink_to(_output(CROSS_GCC, "-print-libgcc-file-name"))  # a clang asks for one or the other
    (libraries / "libunwind.a").write_text("!<arch>\n")

    def assemble(name, symbols, *flags):
        source = "".join(f".globl {symbol}\n.type {symbol}, %function\n{symbol}: ret\n" for symbol in symbols)
        command = [clang, "--target=aarch64-linux-android21", "-x", "assembler", "-", *flags, "-o", first / name]
        subprocess.run(command, input=source, text=True, check=True)

    (first := libraries / str(levels[0])).mkdir()
    for name in ("crtbegin_so.o", "crtend_so.o"):
        assemble(name, [], "-c")
    for name, symbols in BIONIC.items():
        aliases = [alias for alias, symbol in RENAMED.items() if symbol in symbols]
        assemble(name, [*symbols, *aliases], "-shared", "-nostdlib", f"-Wl,-soname,{name}")
    for level in levels[1:]:
        shutil.copytree(first, libraries / str(level))
    return root


def check_elf(path):
    """Returns the names that it imports."""
    assert re.search(r"Type:\s+DYN.*\s+Machine:\s+AArch64", readelf("--file-header", path))
    loads = [line.split() for line in readelf("--segments", path).splitlines() if line.startswith("  LOAD")]
    assert {int(load[-1], 16) for load in loads} == {16384}
    assert all((int(offset, 16) - int(address, 16)) % 16384 == 0 for _, offset, address, *_ in loads)
    assert not any("W" in (flags := "".join(load[6:-1])) and "E" in flags for load in loads)  # Android refuses these
    dynamic = readelf("--dynamic", path)
    assert {*re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)} <= BIONIC.keys()
    assert "TEXTREL" not in dynamic
    assert "(HASH)" in dynamic  # the loader reads GNU's kind only from API 23
    imported = {RENAMED.get(name, name) for name in re.findall(r" UND (\w+)", readelf("--dyn-syms", path))}
    assert imported <= {name for names in BIONIC.values() for name in names}
    return imported
