"""Machine code from LLVM IR, through llvmlite.

Run as a script, this file is a worker process of objects.py. It imports nothing from burnish, so as to start quickly.
"""

import pickle
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from llvmlite import binding

_llvm = threading.Lock()
_BASELINE_CPUS = {"x86_64": "x86-64", "aarch64": "generic", "wasm32": "generic"}


@cache
def _machine(triple: str, architecture: str, features: tuple[str, ...]) -> Any:
    """A machine builds its tables of instructions for its first function, which takes as long as a small kernel.

    So it is kept, and used only by the holder of the lock.
    """
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    return binding.Target.from_triple(triple).create_target_machine(
        cpu=_BASELINE_CPUS[architecture],
        features=",".join(f"+{feature}" for feature in features),
        opt=2,
        reloc="static" if architecture == "wasm32" else "pic",
        codemodel="small",
    )


@contextmanager
def _optimised(source: str, architecture: str, features: Sequence[str]) -> Iterator[tuple[Any, Any]]:
    with _llvm, binding.create_context() as context, binding.parse_assembly(source, context) as module:
        machine = _machine(module.triple, architecture, tuple(features))
        module.data_layout = str(machine.target_data)
        module.verify()
        # The kernels come vectorised, unrolled and hoisted. LLVM's whole optimiser would double the time for no gain.
        passes = binding.ModulePassManager()
        passes.add_sroa_pass()  # moves the accumulators from the stack to registers
        passes.add_sccp_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
        yield machine, module


def compile_object(source: str, architecture: str, features: Sequence[str]) -> bytes:
    with _optimised(source, architecture, features) as (machine, module):
        return bytes(machine.emit_object(module))


def compile_assembly(source: str, architecture: str, features: Sequence[str]) -> str:
    with _optimised(source, architecture, features) as (machine, module):
        machine.set_asm_verbosity(True)  # marks loops and spills
        return str(machine.emit_assembly(module))


if __name__ == "__main__":
    print(sys.argv[1], end="", flush=True)
    with suppress(EOFError):
        while True:
            pickle.dump(compile_object(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()
