"""Passes sequences and optional values through loops and branches, which know only tensors.

Where two values meet, they are given a common form, and each becomes the same number of tensors:

    a list, if both have one length    its elements
    any other sequence                 an empty tensor, whose extents are its place in a store and its length
    an optional value                  a bool, and then its content, or else zeros
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice
from typing import Literal, NoReturn

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.control_flow import Branch, Surroundings, join_branches, while_loop
from burnish.compiler.frontend.sequences import (
    ElementType,
    Stored,
    TensorSequence,
    common_type,
    holding,
    listed,
    stored_in,
    type_of,
)
from burnish.compiler.frontend.stores import Store
from burnish.compiler.frontend.values import NOTHING, AnyRank, Maybe, Value, tensor_of
from burnish.compiler.ir.expr import TRUE, Tensor, const
from burnish.compiler.ir.index import Index


@dataclass(frozen=True, slots=True)
class _Form:
    kind: Literal["nothing", "tensor", "list", "stored"]
    is_optional: bool
    count: int = 0  # of the tensors that its content becomes
    types: Sequence[ElementType] = field(default=(), compare=False)  # of those tensors, unless it is stored
    element_type: ElementType | None = None  # if it is stored
    store: Store | None = None

    def with_store(self, node: Context) -> "_Form":
        if self.element_type is None or self.store is not None:
            return self
        return replace(self, store=Store(node, self.element_type.dtype, len(self.element_type.extents)))

    def as_tensors(self, node: Context, value: Value) -> list[Tensor]:
        assert not isinstance(value, AnyRank)
        is_present, content = (value.is_present, value.content) if isinstance(value, Maybe) else (TRUE, value)
        flag = [node.compute((), lambda _: is_present)] if self.is_optional and self.kind != "nothing" else []
        if isinstance(content, Tensor):
            return [*flag, content]
        if self.store is not None and self.element_type is not None:
            stored = stored_in(node, content or listed([]), self.store, self.element_type)
            return [*flag, holding(node, stored.first, stored.length)]
        return [*flag, *(content.items(node) if content else (_zeros(node, each) for each in self.types))]

    def from_tensors(self, tensors: Iterator[Tensor]) -> Value:
        """Rebuild a value from the next of `tensors`."""
        if self.kind == "nothing":
            return NOTHING
        flag = next(tensors) if self.is_optional else None
        content: Tensor | TensorSequence
        if self.store is not None and self.element_type is not None:
            _, first, length = next(tensors).shape
            content = Stored(length, self.element_type, self.store, first)
        else:
            content = next(tensors) if self.kind == "tensor" else listed(list(islice(tensors, self.count)))
        return content if flag is None else Maybe(flag[()], content)


def _zeros(node: Context, like: ElementType) -> Tensor:
    return node.compute([0 if extent is None else extent for extent in like.extents], lambda _: const(0, like.dtype))


def _common_form(node: Context, values: Sequence[Value], outside: Surroundings) -> _Form:
    """Find a form that suits all of `values`, and that refers to nothing which is unknown `outside`."""

    def seen_outside(each: ElementType) -> ElementType:
        return ElementType(each.dtype, tuple(None if n is None or outside.varies(n) else n for n in each.extents))

    for value in values:
        if isinstance(value, AnyRank):
            value.refuse()
    is_optional = any(isinstance(value, Maybe) for value in values)
    contents = [value.content if isinstance(value, Maybe) else value for value in values]
    tensors = [each for each in contents if isinstance(each, Tensor)]
    sequences = [each for each in contents if isinstance(each, TensorSequence)]
    if tensors and sequences:
        node.fail("one of its results is a tensor in one case and a sequence in another")
    if tensors:
        return _Form("tensor", is_optional, 1, [seen_outside(type_of(tensors[0]))])
    if not sequences:
        return _Form("nothing", is_optional)
    if all(each.is_listable for each in sequences) and len({each.length for each in sequences}) == 1:
        types = list(map(seen_outside, sequences[0].types()))
        return _Form("list", is_optional, len(types), types)
    element_type = seen_outside(common_type(node, (one for each in sequences for one in each.types())))
    stores = (each.store for each in sequences if isinstance(each, Stored))
    store = next((each for each in stores if not each.is_sealed and not outside.varies(each.data.size)), None)
    return _Form("stored", is_optional, 1, element_type=element_type, store=store)


def _as_tensors(node: Context, forms: Sequence[_Form], values: Sequence[Value]) -> list[Tensor]:
    return [x for form, value in zip(forms, values, strict=True) for x in form.as_tensors(node, value)]


def _from_tensors(forms: Sequence[_Form], tensors: Sequence[Tensor]) -> list[Value]:
    """Rebuild a value for each form. Any further tensors are passed on as they are."""
    rest = iter(tensors)
    return [*(form.from_tensors(rest) for form in forms), *rest]


def join_values(
    node: Context,
    outside: Surroundings,
    branches: Sequence[Branch[Value]],
    refuse_ranks: Callable[[], NoReturn],
) -> list[Value]:
    """As `join_branches`, for two branches. `refuse_ranks` is called if their tensors differ in rank."""
    pairs = zip(*(branch.results for branch in branches), strict=True)
    forms = [_common_form(node, pair, outside).with_store(node) for pair in pairs]
    first, second = (branch.continued(node, lambda values: _as_tensors(node, forms, values)) for branch in branches)
    if [x.dtype for x in first.results] != [x.dtype for x in second.results]:
        node.fail("its branches differ in the types of their outputs")
    if [x.rank for x in first.results] != [x.rank for x in second.results]:
        refuse_ranks()
    return _from_tensors(forms, join_branches(node, first, second))


class _FormsChanged(Exception):
    def __init__(self, forms: list[_Form]) -> None:
        self.forms = forms


def loop_over_values(
    node: Context,
    count: Index,
    initial: Sequence[Value],
    step: Callable[[Index, list[Value]], Sequence[Value]],
    *,
    is_conditional: bool = False,
    unread: Container[int] = (),
) -> list[Value]:
    """As `while_loop`. Each state starts in the form of its first value, and takes a wider one if the body needs it."""
    outside = Surroundings(node.builder)
    forms = [_common_form(node, [value], outside) for value in initial]

    def step_on_tensors(t: Index, tensors: list[Tensor]) -> list[Tensor]:
        states = _from_tensors(forms, tensors)
        results = step(t, states)
        if (needed := [_common_form(node, pair, outside) for pair in zip(states, results, strict=False)]) != forms:
            raise _FormsChanged(needed)
        scanned = [tensor_of(node, result, "a scan output") for result in results[len(states) :]]
        return [*_as_tensors(node, forms, results[: len(states)]), *scanned]

    while True:
        forms = [form.with_store(node) for form in forms]
        groups = [form.as_tensors(node, value) for form, value in zip(forms, initial, strict=True)]
        tensors = [x for group in groups for x in group]
        initial = _from_tensors(forms, tensors)  # so that another attempt does not store them again
        ends = enumerate(accumulate(map(len, groups)))
        places = [end - 1 for number, end in ends if number in unread and forms[number].kind == "tensor"]
        outside = Surroundings(node.builder)
        try:
            finals = while_loop(node, count, tensors, step_on_tensors, is_conditional=is_conditional, unread=places)
        except _FormsChanged as change:
            forms = change.forms
        else:
            return _from_tensors(forms, finals)
