"""LLVM IR for whole kernels. Each has the signature that runtime/c/program.h calls `burnish_kernel`."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache

from burnish.compiler.codegen.amx import emit_amx
from burnish.compiler.codegen.expressions import READ_ONLY, Expressions
from burnish.compiler.codegen.writer import LlvmValue, Reach, Writer, literal
from burnish.compiler.ir.index import Symbol, Var
from burnish.compiler.ir.loops import Amx, Assign, Block, For, Function, If, Let, Prefetch, Run, Store, statements
from burnish.compiler.ir.scalars import INT32, INT64
from burnish.target import Target

_FLUSHING_MODES = 0x8040  # bits of x86's MXCSR register


@dataclass(frozen=True, slots=True)
class Definition:
    """The text of one LLVM function or global."""

    name: str
    text: str
    declarations: tuple[str, ...]  # of the functions that it refers to

    def renamed(self, old: str, new: str) -> "Definition":
        """Replace `old` by `new` in its own name, and in the names of the functions that it calls."""
        declarations = tuple(line.replace(old, new) for line in self.declarations)
        return Definition(self.name.replace(old, new), self.text.replace(old, new), declarations)


def emit_module(definitions: Sequence[Definition], target: Target) -> str:
    defined = {_declaration(definition.name) for definition in definitions}
    declarations = dict.fromkeys(line for each in definitions for line in each.declarations if line not in defined)
    bits = 8 * target.vector_bytes
    attributes = f'"tune-cpu"="{target.llvm_model}" "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    triple = target.triple.partition(".")[0]  # LLVM knows nothing of glibc's versions
    parts = [f'target triple = "{triple}"', *(each.text for each in definitions), "\n".join(declarations)]
    return "\n\n".join([*parts, f"attributes #0 = {{ noinline nounwind {attributes} }}\n"])


def _declaration(name: str) -> str:
    return f"declare hidden i32 @{name}(ptr, ptr, i64, i64, ptr, ptr)"


def emit_kernel(name: str, function: Function, symbols: tuple[Symbol, ...], target: Target) -> list[Definition]:
    """Emit `function`, followed by the stages that it calls if it is tiled. `symbols` are the kernel's dimensions."""
    inner = [
        _emit_function(_inner_name(name, run), run.function, symbols + run.symbols, target, is_inner=True)
        for run in function.body
        if isinstance(run, Run)
    ]
    return [_emit_function(name, function, symbols, target), *inner]


def emit_exports(name: str, functions: Sequence[str]) -> Definition:
    """Emit an exported array of pointers to `functions`."""
    pointers = ", ".join(f"ptr @{function}" for function in functions)
    return Definition(
        name, f"@{name} = constant [{len(functions)} x ptr] [{pointers}]", tuple(map(_declaration, functions))
    )


def _inner_name(name: str, run: Run) -> str:
    return f"{name}_{run.function.parameters[0].name}"


@lru_cache(maxsize=768)
def _emit_function(
    name: str, function: Function, symbols: tuple[Symbol, ...], target: Target, *, is_inner: bool = False
) -> Definition:
    """An inner function runs all its tasks, so its caller's code does not depend on its schedule."""
    out = Writer(name, {target.architecture, *target.features})

    def element(array: str, kind: str, position: int) -> str:
        return out.name(f"load {kind}, ptr {out.name(f'getelementptr {kind}, ptr {array}, i64 {position}')}{READ_ONLY}")

    pointers = {tensor: element("%arguments", "ptr", n) for n, tensor in enumerate(function.parameters)}
    assignments = Counter(each.local for each in statements(function.body) if isinstance(each, Assign))
    variables = (local for local, count in assignments.items() if count > 1)
    code = Expressions(out, pointers, {function.parameters[0], *function.scratch, *variables}, symbols)
    for n, symbol in enumerate(symbols):
        code.define(symbol, LlvmValue(element("%dims", "i64", n), INT64))
    for tensor, offset in zip(function.scratch, function.scratch_offsets, strict=False):
        pointers[tensor] = out.name(f"getelementptr i8, ptr %scratch, {code.evaluate(offset)}")
    if function.flushes and target.architecture == "x86_64":  # Arm's cores take subnormals at full speed
        _flush_until_return(out)
    if is_inner:
        _emit_block(code, (For(function.task, 0, function.task.extent, function.body),))
    else:
        begin, end = LlvmValue("%begin", INT64), LlvmValue("%end", INT64)
        _emit_loop(code, function.task, begin, end, function.body, may_be_empty=True)
    out.leave(literal(0, INT32))
    parameters = "ptr %arguments, ptr %dims, i64 %begin, i64 %end, ptr noalias %scratch, ptr %detail"
    return Definition(name, f"define hidden i32 @{name}({parameters}) #0 {{\n{out.text()}\n}}", tuple(out.declarations))


def _flush_until_return(out: Writer) -> None:
    """Set the thread's flush-to-zero and denormals-are-zero modes, and have every return restore them."""
    before, wanted = out.allocate("i32"), out.allocate("i32")
    read, write = (out.declare("void", f"llvm.x86.sse.{name}", ["ptr"]) for name in ("stmxcsr", "ldmxcsr"))
    out.emit(f"{read}(ptr {before})")
    mode = out.value(f"load i32, ptr {before}", INT32, reach=Reach.NOWHERE)
    out.emit(f"store {out.binary('or', mode, literal(_FLUSHING_MODES, INT32))}, ptr {wanted}")
    out.emit(f"{write}(ptr {wanted})")
    out.before_return.append(f"{write}(ptr {before})")


def _emit_loop(
    code: Expressions, var: Var, start: LlvmValue, stop: LlvmValue, body: Block, *, may_be_empty: bool
) -> None:
    out, done = code.out, code.out.label("skipped")
    guard = code.only_if(out.compare("icmp slt", start, stop), done) if may_be_empty else nullcontext()
    with guard, code.loop(var, start, stop):
        _emit_block(code, body)
    out.jump(done)
    out.start(done)


def _emit_block(code: Expressions, block: Block) -> None:
    out = code.out
    for statement in block:
        match statement:
            case For(var, start, stop, body):
                is_fixed = isinstance(start, int) and isinstance(stop, int) and start < stop
                _emit_loop(code, var, code.evaluate(start), code.evaluate(stop), body, may_be_empty=not is_fixed)
            case Let(name, index):
                code.define(name, code.evaluate(index))
            case If(condition, body, otherwise, is_rare):
                no, done = out.label("else"), out.label("done")
                with code.only_if(code.evaluate(condition), no if otherwise else done, is_rare=is_rare):
                    _emit_block(code, body)
                out.jump(done)
                if otherwise:
                    out.start(no)
                    with code.scope():
                        _emit_block(code, otherwise)
                    out.jump(done)
                out.start(done)
            case Assign(local, expr):
                code.assign(local, code.evaluate(expr))
            case Store(tensor, offset, expr):
                code.store(tensor, offset, code.evaluate(expr))
            case Prefetch(tensor, offset):
                head = out.declare("void", "llvm.prefetch.p0", ["ptr", "i32", "i32", "i32"])
                out.emit(f"{head}({code.address(tensor, offset)}, i32 0, i32 2, i32 1)")
            case Amx():
                emit_amx(code, statement)
            case Run():
                _emit_run(code, statement)


def _emit_run(code: Expressions, run: Run) -> None:
    """Call one stage of a tiled chain, and pass on any fault.

    The callee is never inlined. Its loads are marked invariant, which holds only within a call: each tile rewrites
    the buffers.
    """
    out = code.out

    def array(kind: str, items: Sequence[object]) -> str:
        pointer = out.allocate(kind, len(items))
        for position, item in enumerate(items):
            out.emit(f"store {item}, ptr {out.name(f'getelementptr {kind}, ptr {pointer}, i64 {position}')}")
        return pointer

    arguments = array("ptr", [f"ptr {code.pointers[tensor]}" for tensor in run.function.parameters])
    dims = array("i64", [code.evaluate(symbol) for symbol in code.symbols + run.symbols])
    callee = _inner_name(out.function, run)
    out.declarations[_declaration(callee)] = None
    given = f"ptr {arguments}, ptr {dims}, i64 0, i64 0, ptr {code.pointers[run.workspace]}, ptr %detail"
    status = out.value(f"call i32 @{callee}({given})", INT32, reach=Reach.NOWHERE)
    stop, proceed = out.label("fault"), out.label("ran")
    out.branch(out.compare("icmp ne", status, literal(0, INT32)), stop, proceed)
    out.start(stop)
    out.leave(status)
    out.start(proceed)
