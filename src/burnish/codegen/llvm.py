"""LLVM IR for whole kernels. Each has the signature that runtime/c/program.h calls `burnish_kernel`."""

from collections.abc import Sequence
from dataclasses import dataclass

from burnish.codegen.expressions import READ_ONLY, Expressions
from burnish.codegen.writer import Value, Writer
from burnish.ir.index import Index, Symbol, Var, ceil_div
from burnish.ir.loops import Assign, Block, For, Function, If, Let, Prefetch, Store
from burnish.ir.scalars import INT64
from burnish.target import CACHE_LINE_BYTES, Target


def scratch_offsets(function: Function) -> list[Index]:
    """Where each scratch tensor starts, in bytes, and last where they all end."""
    offsets: list[Index] = [0]
    for tensor in function.scratch:
        offsets.append(offsets[-1] + ceil_div(tensor.size * tensor.dtype.itemsize, CACHE_LINE_BYTES) * CACHE_LINE_BYTES)
    return offsets


@dataclass(frozen=True, slots=True)
class Definition:
    text: str
    declarations: tuple[str, ...]  # of what it calls


def emit_module(definitions: Sequence[Definition], target: Target) -> str:
    declarations = dict.fromkeys(line for definition in definitions for line in definition.declarations)
    bits = 8 * target.vector_bytes
    attributes = f'"tune-cpu"="{target.tune_cpu}" "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    parts = [f'target triple = "{target.triple}"', *(each.text for each in definitions), "\n".join(declarations)]
    return "\n\n".join([*parts, f"attributes #0 = {{ nounwind {attributes} }}\n"])


def emit_function(name: str, function: Function, symbols: Sequence[Symbol], target: Target) -> Definition:
    """`symbols` are in the order of the runtime's array of dimensions."""
    out = Writer({target.architecture, *target.features})

    def element(array: str, kind: str, position: int) -> str:
        return out.name(f"load {kind}, ptr {out.name(f'getelementptr {kind}, ptr {array}, i64 {position}')}{READ_ONLY}")

    pointers = {tensor: element("%arguments", "ptr", n) for n, tensor in enumerate(function.parameters)}
    code = Expressions(out, pointers, {function.parameters[0], *function.scratch})
    code.values.update((symbol, Value(element("%dims", "i64", n), INT64)) for n, symbol in enumerate(symbols))
    for tensor, offset in zip(function.scratch, scratch_offsets(function), strict=False):
        pointers[tensor] = out.name(f"getelementptr i8, ptr %scratch, {code.evaluate(offset)}")
    _emit_loop(code, function.task, Value("%begin", INT64), Value("%end", INT64), function.body)
    out.emit("ret i32 0")
    body = "\n".join(line if line.endswith(":") else f"  {line}" for line in ("entry:", *out.entry, *out.lines))
    parameters = "ptr %arguments, ptr %dims, i64 %begin, i64 %end, ptr noalias %scratch, ptr %detail"
    return Definition(f"define hidden i32 @{name}({parameters}) #0 {{\n{body}\n}}", tuple(out.declarations))


def _emit_loop(code: Expressions, var: Var, start: Value, stop: Value, body: Block) -> None:
    out = code.out
    head, inside, latch, done = map(out.label, ("loop", "body", "next", "done"))
    before = out.block
    out.jump(head)
    out.start(head)
    index = out.value(f"phi i64 [{start.name}, %{before}], [%{latch}.index, %{latch}]", INT64)
    out.branch(out.compare("icmp slt", index, stop), inside, done)
    out.start(inside)
    with code.scope():
        code.values[var] = index
        _emit_block(code, body)
    out.jump(latch)
    out.start(latch)
    out.emit(f"%{latch}.index = add nsw {index}, 1")
    out.jump(head)
    out.start(done)


def _emit_block(code: Expressions, block: Block) -> None:
    out = code.out
    for statement in block:
        match statement:
            case For(var, start, stop, body):
                _emit_loop(code, var, code.evaluate(start), code.evaluate(stop), body)
            case Let(var, index):
                code.values[var] = code.evaluate(index)
            case If(condition, body, otherwise):
                holds = code.evaluate(condition)
                yes, no, done = map(out.label, ("then", "else", "done"))
                with code.scope(holds):
                    code.enter_if(holds, yes, no)
                    _emit_block(code, body)
                out.jump(done)
                out.start(no)
                with code.scope():
                    _emit_block(code, otherwise)
                out.jump(done)
                out.start(done)
            case Assign(local, expr):
                value = out.splat(code.evaluate(expr), local.lanes)
                if code.mask is not None and local.lanes > 1 and code.is_assigned(local):
                    value = out.select(code.mask, value, code.evaluate(local))
                out.emit(f"store {value}, ptr {code.slot(local)}")
            case Store(tensor, offset, expr):
                code.store(tensor, offset, code.evaluate(expr))
            case Prefetch(tensor, offset):
                head = out.declare("void", "llvm.prefetch.p0", ["ptr", "i32", "i32", "i32"])
                out.emit(f"{head}({code.address(tensor, offset)}, i32 0, i32 2, i32 1)")
