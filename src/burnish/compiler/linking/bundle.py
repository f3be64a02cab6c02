"""Everything that goes into a library, and the link that turns it into a file."""

import math
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from burnish import progress
from burnish.compiler.ir.scalars import Array
from burnish.compiler.linking.build_functions import (
    Archive,
    BuildFunction,
    BuildFunctionLike,
    SharedLibrary,
    find_build_function,
)
from burnish.compiler.linking.constants import ConstantTable, table_chunks
from burnish.compiler.linking.data_object import write_data_object
from burnish.compiler.linking.link_inputs import (
    KERNELS_ARCHIVE,
    Chunks,
    data_sections,
    link_arguments,
    program_source,
    write_module_objects,
)
from burnish.compiler.linking.modules import Module
from burnish.compiler.linking.platforms import other_platform
from burnish.compiler.linking.platforms.base import Link, Platform
from burnish.compiler.linking.rows import StepRow
from burnish.compiler.linking.source_bundle import bundle_header, write_source_bundle
from burnish.compiler.linking.splicing import FILLER_BYTE, Skeleton, as_skeleton
from burnish.compiler.linking.tables import ProgramTables
from burnish.compiler.linking.toolchain import C_FLAGS, Toolchain, find_toolchain
from burnish.errors import BuildError, OptionError
from burnish.files import make_executable, self_removing_folder
from burnish.runtime.header import C_FOLDER, header_text
from burnish.runtime.manifest import Manifest
from burnish.target import system_of

_TABLE_FLAGS = (*C_FLAGS, "-O0", "-pipe")  # program.c is tables, and a little code that runs once per inference


@dataclass(frozen=True, slots=True)
class LibraryCode:
    """All of a library but its weights."""

    manifest: Manifest
    modules: Sequence[Module]  # in the manifest's order
    kernel_symbols: Sequence[str]
    tables: ProgramTables
    sources: dict[str, dict[str, str]]  # by format and function; under "modules", by module number

    def is_source_bundle(self, build_func: BuildFunctionLike) -> bool:
        """Whether the export is an archive of C sources, as it is for "tar" if all the code is the C back end's."""
        return build_func == "tar" and [module.kind for module in self.modules] == ["c"]

    def header(self, build_func: BuildFunctionLike) -> str:
        is_bundle = self.is_source_bundle(build_func)
        return bundle_header(self.manifest, self.tables) if is_bundle else header_text(self.manifest)

    def link(self, arrays: Iterable[Array], path: Path, build_func: BuildFunctionLike, file_name: str) -> None:
        """Write to `path`, which may be an unnamed file. `file_name` is what the file will be called in the end.

        `arrays` are the manifest's constants, whole or in pieces, and are read once, in order.
        A failure to write `path` is an OSError.
        """
        progress.begin("link")
        table = table_chunks(self.manifest.constants, arrays)
        if platform := other_platform(self.manifest.triple):
            self._check_for(platform, build_func)
            self._link_for(platform, table, path, file_name)
            return
        function = find_build_function(build_func, self.manifest.triple)
        skeleton = self._link_skeleton(function.toolchain, file_name) if isinstance(function, SharedLibrary) else None
        if skeleton:  # the weights are streamed straight into the file, and the linker never sees them
            with path.open("wb") as file:
                skeleton.write(file, table)
            make_executable(path)
            return
        with self_removing_folder() as folder:
            with _writing_in(folder):
                output = self._build_with_weights(function, self.is_source_bundle(build_func), table, folder, file_name)
            if not output.is_file() or not output.stat().st_size:
                raise BuildError("the build function did not write its output")
            shutil.copyfile(output, path)
            if output.stat().st_mode & stat.S_IXUSR:
                make_executable(path)

    def _check_for(self, platform: Platform, build_func: BuildFunctionLike) -> None:
        system, weights = system_of(self.manifest.triple).name, self.manifest.weight_bytes
        if build_func != "default":
            raise OptionError(f"a library for {system} takes no build function", fix="leave it out")
        if kinds := [module.kind for module in self.modules if module.kind != "native"]:
            raise OptionError(f"a library for {system} cannot hold the back end {kinds[0]!r}", fix="leave it out")
        ports = (*self.manifest.inputs, *self.manifest.outputs)
        fixed = (port for port in ports if all(isinstance(extent, int) for extent in port.shape))
        port_bytes = sum(math.prod(map(int, port.shape)) * port.dtype.itemsize for port in fixed)
        for what, size, limit in [
            ("weights", weights, platform.most_weight_bytes),
            ("weights and tensors", weights + port_bytes + self.tables.least_memory_bytes, platform.most_memory_bytes),
        ]:
            if size > limit:
                cause = f"the model's {what} take {size / 1e9:.2f} GB, and {system} allows {limit / 1e9:.2f} GB"
                raise BuildError(cause, fix="quantise the model, or split it")

    def _link_for(self, platform: Platform, table: Chunks, path: Path, file_name: str) -> None:
        toolchain = find_toolchain(self.manifest.triple)
        with self_removing_folder() as folder:
            with _writing_in(folder):
                self._write_program(folder)
                objects = link_arguments(write_module_objects(self.modules, toolchain, folder))
                flags = (*_TABLE_FLAGS, "-O1")  # at -O0 zig would link a debug build of its C library
                arguments = [*flags, "program.c", *objects, str(toolchain.runtime_object(folder))]
            sections = data_sections(self.manifest, self.modules, self.sources, table)
            platform.link(Link(self.manifest, toolchain, folder, file_name, arguments, sections), path)

    def _link_skeleton(self, toolchain: Toolchain, file_name: str) -> Skeleton | None:
        """Link everything but the weights, with a linker script that lets them be spliced in afterwards.

        Return None if that fails: gold and mold refuse the script. Any other failure recurs in the ordinary link that
        follows, which reports it.
        """
        with tempfile.TemporaryDirectory(prefix="burnish-") as name, _writing_in(folder := Path(name)):
            objects = self._write_inputs(toolchain, [FILLER_BYTE], folder)
            with suppress(BuildError):
                self._link_shared(toolchain, objects, folder, file_name, "-T", C_FOLDER / "constants.ld")
                return as_skeleton((folder / "library.so").read_bytes())
        return None

    def _build_with_weights(
        self, function: BuildFunction, is_source_bundle: bool, table: Chunks, folder: Path, file_name: str
    ) -> Path:
        """Write all the inputs in `folder`, the weights included, and build from them. Return the result's path."""
        if isinstance(function, SharedLibrary):
            objects = self._write_inputs(function.toolchain, table, folder)
            self._link_shared(function.toolchain, objects, folder, file_name)
            return folder / "library.so"
        if is_source_bundle:
            with (folder / f"{self.manifest.name}.weights").open("wb") as file:
                file.writelines(table)
            files = write_source_bundle(self.manifest, list(self.sources["c"].values()), self.tables, folder)
        else:
            files = self._write_objects(find_toolchain(self.manifest.triple), table, folder)
            if isinstance(function, Archive):
                files += self._write_notes(folder)
        output = Path(tempfile.mkdtemp(dir=folder), file_name)
        function(str(output), [str(folder / file) for file in files])
        return output

    @property
    def _link_flags(self) -> list[str]:
        lists = dict.fromkeys(tuple(module.link_flags) for module in reversed(self.modules))
        return [*(flag for flags in lists for flag in flags), "-lm", "-pthread"]

    def _link_shared(
        self, toolchain: Toolchain, objects: Sequence[str], folder: Path, file_name: str, *flags: str | Path
    ) -> None:
        """Compile program.c and link it with `objects` into library.so, in one run of the compiler."""
        if system_of(self.manifest.triple).holds_file_name:
            # If a library has no soname, Android looks for it at the path that it had when the app was linked.
            flags += ("-Xlinker", "-soname", "-Xlinker", file_name)
        inputs = ("program.c", *link_arguments(objects), str(toolchain.runtime_object(folder)))
        linking = ("-shared", "-o", "library.so", "-Wl,-z,defs", "-Wl,--no-gc-sections", *flags, *self._link_flags)
        toolchain.run(*_TABLE_FLAGS, *inputs, *linking, folder=folder)

    def _write_program(self, folder: Path) -> None:
        source = program_source(self.manifest, self.kernel_symbols, self.tables)
        (folder / "program.c").write_text(source, encoding="utf-8")

    def _write_inputs(self, toolchain: Toolchain, table: Chunks, folder: Path) -> list[str]:
        """Write program.c and every object file except the runtime's. Return the object files' names."""
        self._write_program(folder)
        sections = data_sections(self.manifest, self.modules, self.sources, table)
        with (folder / "data.o").open("wb") as file:
            write_data_object(file, self.manifest.architecture, sections)
        return ["data.o", *write_module_objects(self.modules, toolchain, folder)]

    def _write_objects(self, toolchain: Toolchain, table: Chunks, folder: Path) -> list[str]:
        """Write the object files for a build function. The kernels are merged, to keep its command line short."""
        objects = self._write_inputs(toolchain, table, folder)
        if KERNELS_ARCHIVE in objects:
            toolchain.run("-r", "-nostdlib", *link_arguments([KERNELS_ARCHIVE]), "-o", "kernels.o", folder=folder)
            objects[objects.index(KERNELS_ARCHIVE)] = "kernels.o"
        toolchain.run(*_TABLE_FLAGS, "-c", "program.c", "-o", "program.o", folder=folder)
        shutil.copyfile(toolchain.runtime_object(folder), folder / "runtime.o")
        return ["program.o", *objects, "runtime.o"]

    def _write_notes(self, folder: Path) -> list[str]:
        """Write the header and the linker flags, which the user of an archive needs to link it."""
        flags = "\n".join([*self._link_flags, ""])
        notes = {f"{self.manifest.name}.h": header_text(self.manifest), "link_flags.txt": flags}
        for file, text in notes.items():
            (folder / file).write_text(text)
        return list(notes)


@contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(str(error.strerror), where=f"cannot write in {folder}", fix="set $TMPDIR") from error


@dataclass(frozen=True, slots=True)
class Bundle:
    """A compiled model that has not been linked yet. It implements `burnish.model.Contents`."""

    code: LibraryCode
    constants: ConstantTable
    variant_rows: Sequence[Sequence[StepRow]]  # in the manifest's order

    @property
    def manifest(self) -> Manifest:
        return self.code.manifest

    @property
    def rows(self) -> Sequence[StepRow]:
        """The steps that the runtime times, in a library with one variant."""
        (rows,) = self.variant_rows
        return rows

    def read_constants(self) -> list[Array]:
        return self.constants.arrays()

    def stream_constants(self) -> Iterable[Array]:
        return self.constants.pieces()

    def read_data(self, module: int) -> bytes:
        return self.code.modules[module].data or b""

    def read_sources(self) -> dict[str, dict[str, str]]:
        return self.code.sources

    def write_library(self, path: Path) -> None:
        self.code.link(self.stream_constants(), path, "default", "model.so")
