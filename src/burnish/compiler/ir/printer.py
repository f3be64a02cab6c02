"""The IR as text, for people."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from burnish.compiler.ir.expr import (
    FALSE,
    TRUE,
    Cast,
    Choose,
    Const,
    Divisor,
    Expr,
    FastSum,
    Guard,
    IndexValue,
    Inside,
    Load,
    Op,
    Reduce,
    Tensor,
)
from burnish.compiler.ir.graph import ControlRegion, External, Graph, Origin, Stage, enclosing
from burnish.compiler.ir.index import Index, Var
from burnish.compiler.ir.loops import (
    Across,
    Amx,
    Assign,
    Block,
    For,
    Function,
    If,
    Let,
    Local,
    Prefetch,
    Run,
    Shuffle,
    Store,
)
from burnish.compiler.ir.program import Call, Program, results
from burnish.compiler.ir.sweeps import Argsort, PrefixScan

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "and": "&", "or": "|"}
_INDENT = "    "


def _format(expr: Expr, names: Mapping[Expr, str]) -> str:
    def text(operand: Expr) -> str:
        return names.get(operand) or _format(operand, names)

    match expr:
        case Const():
            return str(expr.value)
        case Local(name):
            return name
        case IndexValue(index):
            return f"int64({index})"
        case Load(tensor, indices):
            return f"{tensor}[{_commas(indices)}]"
        case Op(name, (left, right)) if name in _INFIX:
            return f"({text(left)} {_INFIX[name]} {text(right)})"
        case Op(name, operands):
            return f"{name}({_commas(map(text, operands))})"
        case Cast(operand, dtype, keep_bits):
            prefix = "bits_as_" if keep_bits else ""
            return f"{prefix}{dtype}({text(operand)})"
        case Inside(index, extent):
            return f"(0 <= {index} < {extent})"
        case Guard(condition, value, otherwise):
            return f"({text(value)} if {text(condition)} else {text(otherwise)})"
        case Choose(index, options):
            return f"choose({index}; {_commas(map(text, options))})"
        case Reduce(operation, axes, body):
            return f"reduce_{operation}({text(body)} for {_ranges(axes)})"
        case FastSum(fast, is_sound, axes, term):
            return f"({text(fast)} if {text(is_sound)} else reduce_add({text(term)} for {_ranges(axes)}))"
        case PrefixScan(index, place, operation, term):
            return f"scan_{operation}({text(term)} for {_ranges([place])})[{index}]"
        case Argsort(index, place, key, wanted, conflict):
            chosen = "" if wanted is TRUE else f" if {text(wanted)}"
            passed_over = "" if conflict is FALSE else f" unless {text(conflict)} for an earlier {expr.earlier}"
            return f"argsort({text(key)} for {_ranges([place])}{chosen}{passed_over})[{index}]"
        case Divisor(operand):
            return f"nonzero({text(operand)})"
        case Across(operation, vector):
            return f"lanes_{operation}({text(vector)})"
        case Shuffle(first, second, picks):
            return f"shuffle({text(first)}, {text(second)}, {picks})"
    raise AssertionError(type(expr))


def _commas(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _ranges(axes: Iterable[Var]) -> str:
    return _commas(f"{axis} < {axis.extent}" for axis in axes)


def _shared(expr: Expr) -> tuple[list[str], str]:
    """Return lines that name the repeated subexpressions, and the expression's text in terms of those names.

    Written out as a tree, an expression could be exponentially long.
    """
    uses: dict[Expr, int] = {}  # operands first

    def count(node: Expr) -> None:
        if node not in uses:
            for child in node.children:
                if isinstance(child, Expr) and not isinstance(child, (Load, Local, Const)):
                    count(child)
        uses[node] = uses.get(node, 0) + 1

    count(expr)
    names: dict[Expr, str] = {}
    definitions = []
    for node, times in uses.items():
        if times > 1 and isinstance(node, (Op, Guard, Reduce)):
            definitions.append(f"e{len(names)} = {_format(node, names)}")
            names[node] = f"e{len(names)}"
    return definitions, _format(expr, names)


def format_inline(expr: Expr) -> str:
    definitions, text = _shared(expr)
    return f"({text} where {'; '.join(definitions)})" if definitions else text


def _assignment(target: str, value: Expr) -> list[str]:
    definitions, text = _shared(value)
    return [*definitions, f"{target} = {text}"]


def _declare(tensor: Tensor) -> str:
    return f"{tensor}: {tensor.dtype}[{_commas(tensor.shape)}]"


def _comment(origins: Iterable[Origin]) -> str:
    text = _commas(f"{origin.op_type} {origin.name!r}" for origin in origins)
    return f"  # {text}" if text else ""


def format_region(region: ControlRegion | None) -> str:
    text = ""
    for each in enclosing(region):
        if each.counter is None:
            text += f"[if {each.condition or each.count}] "
        elif each.condition is None:
            text += f"[{each.counter} < {each.count}] "
        else:
            text += f"[{each.counter} < {each.count} while {each.condition}] "
    return text


def format_stage(stage: Stage) -> str:
    head = "" if stage.backend == "native" else f"{stage.backend} "
    head += f"{stage.family} {_declare(stage.output)} for {_ranges(stage.axes) or 'one point'}"
    head += ":" if stage.where is TRUE else f" if {stage.where}:"
    lines = _assignment(f"{stage.output}[{_commas(stage.index)}]", stage.body)
    if stage.assumed:
        lines.append(f"unless {' and '.join(f'{stride} is 1' for stride in stage.assumed)}:")
        lines += (_INDENT + line for other in stage.otherwise for line in format_stage(other).splitlines())
    return f"\n{_INDENT}".join([head + _comment(stage.origins), *lines])


def _external(external: External) -> str:
    return f"{external.backend}({_commas(external.inputs)})"


def format_graph(graph: Graph) -> str:
    used = dict.fromkeys(tensor for stage in graph.stages for tensor in stage.inputs if tensor in graph.constants)
    lines = [f"input {_declare(port.tensor)}  # {port.name!r}" for port in graph.inputs]
    lines += [f"constant {_declare(tensor)}  # {graph.labels.get(tensor.name, '')!r}" for tensor in used]
    lines += [f"late {symbol} = {symbol.source}[0]" for symbol in graph.late_symbols]
    lines += [f"{format_region(carry.region)}carry {carry.state} = {carry.update}" for carry in graph.carries]
    lines += [f"check {check.margin} >= 0" for check in graph.checks]
    lines += (format_region(stage.region) + format_stage(stage) for stage in graph.stages)
    for external in graph.externals:
        lines.append(f"{_commas(map(_declare, external.outputs))} = {_external(external)}{_comment(external.origins)}")
    lines += [f"output {_declare(port.tensor)}  # {port.name!r}" for port in graph.outputs]
    return "\n".join(lines)


def format_dimensions(values: Sequence[Index]) -> str:
    """The values that a call gives its kernel's dimensions."""
    return f"<{_commas(f'd{number}={value}' for number, value in enumerate(values))}>" if values else ""


def format_program(program: Program) -> str:
    numbers = {kernel: number for number, kernel in enumerate(program.kernels)}
    lines = [f"kernel {number}: {format_stage(stage)}" for kernel, number in numbers.items() for stage in kernel.stages]
    for step in program.steps:
        if isinstance(step, Call):
            text = f"kernel {numbers[step.kernel]}{format_dimensions(step.dimensions)}({_commas(step.arguments[1:])})"
        else:
            text = _external(step)
        lines.append(f"{format_region(step.region)}{_commas(results(step))} = {text}{_comment(step.origins)}")
    return "\n".join(lines)


def format_function(name: str, function: Function) -> str:
    lines = ["flush subnormals"] if function.flushes else []
    lines += [f"scratch {_declare(tensor)}" for tensor in function.scratch]
    lines += [f"parallel for {_ranges([function.task])}:", *_indented(function.body)]
    return f"\n{_INDENT}".join([f"def {name}({_commas(map(_declare, function.parameters))}):", *lines])


def _indented(block: Block) -> Iterator[str]:
    return (_INDENT + line for line in _lines(block))


def _lines(block: Block) -> Iterator[str]:
    for statement in block:
        match statement:
            case For(var, start, stop, body):
                yield f"for {var} in range({start}, {stop}):"
                yield from _indented(body)
            case If(condition, body, otherwise):
                yield f"{'if' if condition.lanes == 1 else 'in the lanes where'} {condition}:"
                yield from _indented(body)
                if otherwise:
                    yield "else:"
                    yield from _indented(otherwise)
            case Let(name, value):
                yield f"{name} = {value}"
            case Assign(local, value):
                yield from _assignment(local.name, value)
            case Store(tensor, offset, value):
                yield from _assignment(f"{tensor}[{offset}]", value)
            case Prefetch(tensor, offset):
                yield f"prefetch {tensor}[{offset}]"
            case Amx(instruction, registers, memory, stride):
                place = [] if memory is None else [f"{memory} by {stride}"]
                yield f"{instruction} {_commas([*(f'tmm{number}' for number in registers), *place])}".strip()
            case Run(function):
                yield from (f"scratch {_declare(tensor)}" for tensor in function.scratch)
                yield f"for {_ranges([function.task])}:"
                yield from _indented(function.body)
