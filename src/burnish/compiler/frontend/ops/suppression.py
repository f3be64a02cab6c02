"""NonMaxSuppression: an argsort by score, in which a box conflicts with the better ones that it overlaps."""

from burnish.compiler.frontend.context import Context, Piece
from burnish.compiler.frontend.ops.arguments import choice, require_rank, require_shape
from burnish.compiler.frontend.ops.rankings import sort_key
from burnish.compiler.frontend.ops.selections import positions_where
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import reshaped
from burnish.compiler.frontend.sweeps import argsort
from burnish.compiler.ir.expr import TRUE, Expr, Tensor, cast, const, op, select, value_of
from burnish.compiler.ir.index import Index, Shape, unflatten
from burnish.compiler.ir.scalars import INT64
from burnish.compiler.ir.sweeps import NO_PLACE

Span = tuple[Expr, Expr]  # the low and the high end of a box, along one axis


def _smaller(a: Expr, b: Expr) -> Expr:
    """Like the operation "larger", this may lose a NaN."""
    return select(a < b, a, b)


def _spans(boxes: Tensor, batch: Index, box: Index, is_centred: bool) -> list[Span]:
    """Read a box, which is a centre and a size, or any two opposite corners."""
    pairs = [(boxes[batch, box, axis], boxes[batch, box, axis + 2]) for axis in (0, 1)]
    if is_centred:
        return [(centre - size * 0.5, centre + size * 0.5) for centre, size in pairs]
    return [(_smaller(a, b), op("larger", b, a)) for a, b in pairs]


def _overlap(first: list[Span], second: list[Span], threshold: Expr) -> Expr:
    """Whether the intersection over the union exceeds `threshold`. It never does for a box that has a NaN."""

    def area(spans: list[Span]) -> Expr:
        (top, bottom), (left, right) = spans
        return (bottom - top) * (right - left)

    common = [(op("larger", a[0], b[0]), _smaller(a[1], b[1])) for a, b in zip(first, second, strict=True)]
    (top, bottom), (left, right) = common
    return (top < bottom) & (left < right) & (area(common) / (area(first) + area(second) - area(common)) > threshold)


@operator("NonMaxSuppression")
def non_max_suppression(
    node: Context,
    boxes: Tensor,
    scores: Tensor,
    max_output: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
) -> Tensor:
    require_rank(node, scores, "scores", 3, 3)
    batch, classes, length = scores.shape
    require_shape(node, boxes, "boxes", (batch, length, 4))
    is_centred = bool(choice(node, "center_point_box", (0, 1)))
    most_overlap = const(0, boxes.dtype) if iou_threshold is None else node.scalar(iou_threshold, "iou_threshold")
    is_valid = node.late_size(cast((most_overlap >= 0) & (most_overlap <= 1), INT64), 1)
    node.require(is_valid - 1, "its iou_threshold must be from 0 to 1")

    def passes(i: Shape) -> Expr:
        return TRUE if score_threshold is None else scores[i] > node.scalar(score_threshold, "score_threshold")

    def conflict(i: Shape, earlier: Shape) -> Expr:
        first, second = (_spans(boxes, each[0], each[2], is_centred) for each in (i, earlier))
        return _overlap(first, second, most_overlap)

    # Detectors pass a huge max_output. Room is made only for as many boxes as pass the threshold in any one class.
    room = value_of(length)
    if score_threshold is not None:
        passed = node.reduce("add", (batch, classes), [length], lambda i, r: cast(passes(i + r), INT64))
        room = node.scalar(node.reduce("max", (), passed.shape, lambda _, r: passed[r]), "count")
    allowed = value_of(0) if max_output is None else node.scalar(max_output, "max_output_boxes_per_class")
    count = node.late_size(op("max", op("min", allowed, room), 0), length)
    kept = argsort(
        node,
        scores.shape,
        2,
        count,
        key=lambda i: sort_key(scores[i], descending=True),
        wanted=passes,
        conflict=conflict,
    )
    flat = reshaped(node, kept, [kept.size])
    offsets = positions_where(node, kept.size, lambda i: flat[i] > NO_PLACE)

    def column(number: int) -> Piece:
        def element(i: Shape) -> Expr:
            offset = node.lookup(offsets[i], kept.size)
            return flat[offset] if number == 2 else value_of(unflatten(offset, kept.shape)[number])

        return Piece(offsets.shape, lambda i: (*i, number), element)

    return node.assemble((offsets.size, 3), list(map(column, range(3))))
