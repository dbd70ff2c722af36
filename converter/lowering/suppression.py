"""Non-maximum suppression, with MXNet's results of fixed size: unused rows hold -1."""

import math

from symserve.converter.attributes import FLOAT32, INT64
from symserve.converter.builder import Builder
from symserve.converter.lowering.boxes import Boxes, Format, take_rows
from symserve.converter.registry import lowering, numbered
from symserve.converter.sizes import Dim, minimum, product
from symserve.converter.value import Value
from symserve.errors import ConversionError


def best(g: Builder, scores: Value, count: Dim | Value) -> list[Value]:
    """The highest scores of each row, and their places. Ties keep their order."""
    limit, kept = (count, None) if isinstance(count, Value) else ([count], count)
    values, places = g.multi("TopK", 2, scores, limit, shapes=[(scores.shape[0], kept)] * 2)
    return [values, places.expect(values.shape, "the places")]


def chosen_first(g: Builder, chosen: Value) -> tuple[Value, Value]:
    """The stable order that brings each row's chosen entries to its front, and their number."""
    flags = chosen.astype(INT64)
    places = g.arange(chosen.shape[1]).broadcast_to(*chosen.shape)
    before, count = g.CumSum(flags, 1, exclusive=1), g.ReduceSum(flags, [1])
    destination = g.Where(chosen, before, count + places - before)
    return g.ScatterElements(places, destination, places, axis=1), count


def compacted(g: Builder, rows: Value, chosen: Value) -> Value:
    """The chosen rows of each image in their order, then rows of -1."""
    order, count = chosen_first(g, chosen)
    used = g.arange(chosen.shape[1]) < count
    return g.Where(used[..., None], take_rows(g, rows, order), -1)


def survivors(
    g: Builder,
    boxes: Boxes,
    valid: Value,
    threshold: float,
    classes: Value | None = None,
    limit: Dim | None = None,
) -> Value:
    """Which boxes no earlier survivor of their class overlaps by more than the threshold.

    The boxes of each image come best first, and the valid ones before the rest.
    """
    if not threshold >= 0:
        raise ConversionError(f"the overlap threshold {threshold} is negative")
    if threshold >= 1:
        return valid
    # An inverted box overlaps nothing in MXNet, whereas ONNX would turn it the right way round.
    corners = Boxes(boxes.low, g.Max(*boxes)).rows().astype(FLOAT32)
    if classes is None:
        places = _suppress(g, corners, valid, threshold, limit)
    else:
        members, present = _by_class(g, classes, valid)
        grouped = g.GatherND(corners, members, shape=(*present.shape, 4))
        kept = _suppress(g, grouped, present, threshold, limit)
        places = g.GatherND(members, kept, shape=(kept.shape[0], 2))
    marks = g.full(places.shape[:1], True, bool)
    return g.ScatterND(g.full(valid.shape, False, bool), places, marks) & valid


def _suppress(
    g: Builder, corners: Value, valid: Value, threshold: float, limit: Dim | None
) -> Value:
    """The (row, place) of each survivor."""
    count = valid.shape[1]
    # Ranks stand in for the scores, which leaves no tie for an engine to break.
    ranks = g.Where(valid, (count - g.arange(count)).astype(FLOAT32), 0)
    most = [count if limit is None else limit]
    selected = g.NonMaxSuppression(
        corners, ranks[:, None], most, [threshold], [0.5], shape=(None, 3)
    )
    return selected[:, ::2]


def _by_class(g: Builder, classes: Value, valid: Value) -> tuple[Value, Value]:
    """One row for each class of each image: the (image, place) of its boxes, and which are real.

    The usual trick, of moving each class's boxes apart, would round their coordinates and compare
    boxes that cannot suppress each other.
    """
    batch, count = valid.shape
    # The first box always takes part, so that no tensor is empty when nothing was detected.
    entrants = g.NonZero(valid | g.Equal(g.arange(count), 0), shape=(2, None)).transpose(1, 0)
    total = entrants.shape[0]
    keys = g.GatherND(classes, entrants, shape=[total]).astype(INT64) * batch + entrants[:, 0]
    _, order = g.multi("TopK", 2, keys, [total], largest=0, shapes=[[total]] * 2)
    *_, sizes = g.multi("Unique", 4, keys, shapes=[[None], [None], [total], [None]])
    slots = g.Range(0, g.ReduceMax(sizes, keepdims=0), 1, shape=[None])
    present = slots < sizes[:, None]
    positions = g.Where(present, g.CumSum(sizes, 0, exclusive=1)[:, None] + slots, 0)
    return g.Gather(entrants, g.Gather(order, positions)), present


@lowering(
    "_contrib_box_nms",
    "_contrib_box_non_maximum_suppression",
    "_npx_box_nms",
    outputs=numbered(2)[:1],
)
def box_nms(
    g: Builder,
    data: Value,
    *,
    overlap_thresh: float = 0.5,
    valid_thresh: float = 0,
    topk: int = -1,
    coord_start: int = 2,
    score_index: int = 1,
    id_index: int = -1,
    background_id: int = -1,
    force_suppress: bool = False,
    in_format: Format = "corner",
    out_format: Format = "corner",
) -> Value:
    if topk == 0:
        return data
    *images, count, width = data.shape
    rows = data.reshape(product(images), count, width)
    scores = rows[..., score_index]
    valid = scores > valid_thresh
    if id_index >= 0:
        valid &= ~g.Equal(rows[..., id_index], background_id)
    # Without topk, sorting only the valid boxes saves most of the work.
    candidates = minimum(topk, count) if topk > 0 else _most_in_a_row(g, valid)
    scores, order = best(g, g.Where(valid, scores, -math.inf), candidates)
    rows = take_rows(g, rows, order)
    boxes = Boxes.of(rows[..., coord_start : coord_start + 4], in_format)
    classes = None if force_suppress or id_index < 0 else rows[..., id_index]
    kept = survivors(g, boxes, scores > -math.inf, overlap_thresh, classes)
    if in_format != out_format:
        parts = [rows[..., :coord_start], boxes.rows(out_format), rows[..., coord_start + 4 :]]
        # MXNet takes a negative first coordinate for an unused row, and leaves that as it is.
        unused = rows[..., coord_start, None] < 0
        rows = g.Where(unused, rows, g.concat(parts, -1), shape=rows.shape)
    padding = [0, count - rows.shape[1]]
    result = g.Pad(compacted(g, rows, kept), padding, -1, [1], shape=(rows.shape[0], count, width))
    return result.reshape(*data.shape)


def _most_in_a_row(g: Builder, flags: Value) -> Value:
    return g.Max(g.ReduceMax(g.ReduceSum(flags.astype(INT64), [1], keepdims=0)), 1)
