"""Greedy matching of rows to columns, and the SSD training targets that build on it."""

import math

from symserve.converter.attributes import INT64
from symserve.converter.builder import Builder
from symserve.converter.control import Step, loop
from symserve.converter.lowering.boxes import Boxes, encode, overlap, take_rows
from symserve.converter.lowering.multibox import VARIANCES, Variances
from symserve.converter.lowering.suppression import best
from symserve.converter.registry import lowering, numbered
from symserve.converter.sizes import Dim, minimum, product
from symserve.converter.value import Value


def _match(g: Builder, scores: Value, threshold: float, limit: Dim | None = None) -> list[Value]:
    """Pair the best free row and column, again and again. Returns each one's partner, or -1."""
    batch, height, width = scores.shape

    def pair(_turn: Value, states: list[Value]) -> Step:
        of_row, of_column = states
        free = (of_row < 0)[:, :, None] & (of_column < 0)[:, None] & (scores > threshold)
        score, place = best(g, g.Where(free, scores, -math.inf).reshape(batch, height * width), 1)
        row, column, found = place / width, g.Mod(place, width), score > -math.inf
        of_row = g.Where(found & g.Equal(g.arange(height), row), column, of_row)
        of_column = g.Where(found & g.Equal(g.arange(width), column), row, of_column)
        return Step([of_row, of_column], proceed=g.ReduceMax(score, keepdims=0) > -math.inf)

    turns = minimum(height, width)
    unmatched = [g.full((batch, size), -1, INT64) for size in (height, width)]
    return loop(g, turns if limit is None else minimum(turns, limit), pair, unmatched)[0]


@lowering("_contrib_bipartite_matching", "_npx_bipartite_matching", outputs=numbered(2))
def bipartite_matching(
    g: Builder, data: Value, *, threshold: float, is_ascend: bool = False, topk: int = -1
) -> list[Value]:
    *batch, height, width = data.shape
    scores = data.reshape(product(batch), height, width)
    if is_ascend:
        scores, threshold = -scores, -threshold
    partners = _match(g, scores, threshold, topk + 1 if topk > 0 else None)  # MXNet stops one late
    return [side.astype(data.dtype).reshape(*batch, side.shape[1]) for side in partners]


@lowering(
    "_contrib_MultiBoxTarget",
    "MultiBoxTarget",
    "_npx_multibox_target",
    outputs=("loc_target", "loc_mask", "cls_target"),
    ignore={"minimum_negative_samples"},  # MXNet's CPU kernel does not read it
)
def multibox_target(
    g: Builder,
    anchor: Value,
    label: Value,
    cls_pred: Value,
    *,
    overlap_threshold: float = 0.5,
    ignore_label: float = -1,
    negative_mining_ratio: float = -1,
    negative_mining_thresh: float = 0.5,
    variances: Variances = VARIANCES,
) -> list[Value]:
    batch, _, count = cls_pred.shape
    anchor = anchor.expect([1, count, 4], "the anchors")
    label = label.expect([batch, None, None], "the label")
    # The first row of -1 ends an image's objects.
    real = g.Equal(g.CumSum(g.Equal(label[..., 0], -1).astype(INT64), 1), 0)
    overlaps = overlap(g, Boxes.of(anchor[:, :, None]), Boxes.of(label[:, None, :, 1:5]))
    overlaps = g.Where(real[:, None], overlaps, -1)

    # Each object takes its best anchor. Other anchors join an object that they overlap enough.
    partner, _ = _match(g, overlaps, 1e-6)
    closeness = g.ReduceMax(overlaps, [2], keepdims=0)
    positive = partner >= 0
    nearest = g.Where(positive, partner, g.ArgMax(overlaps, axis=2, keepdims=0))
    if overlap_threshold > 0:
        positive |= closeness > overlap_threshold
    negative = ~positive & real[:, :1]
    if negative_mining_ratio > 0:
        quota = g.Floor(g.ReduceSum(positive.astype(label.dtype), [1]) * negative_mining_ratio)
        negative = _hardest(g, cls_pred, negative & (closeness < negative_mining_thresh), quota)

    objects = take_rows(g, label, nearest)
    offsets = encode(g, Boxes.of(objects[..., 1:5]), Boxes.of(anchor)) / variances
    mask = positive[..., None].broadcast_to(batch, count, 4)
    others = g.Where(negative, 0, g.tensor(ignore_label, label.dtype))
    return [
        g.Where(mask, offsets, 0).reshape(batch, count * 4),
        mask.astype(label.dtype).reshape(batch, count * 4),
        g.Where(positive, objects[..., 0] + 1, others),
    ]


def _hardest(g: Builder, logits: Value, eligible: Value, quota: Value) -> Value:
    """The eligible anchors that look least like background, `quota` of them for each image."""
    count = eligible.shape[1]
    _, order = best(g, g.Where(eligible, -g.Softmax(logits, axis=1)[:, 0], -math.inf), count)
    within = g.arange(count) < quota.astype(INT64)
    return g.ScatterElements(eligible, order, within, axis=1) & eligible
