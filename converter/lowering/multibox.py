"""SSD's anchors and detections."""

import math

import numpy as np

from symserve.converter.builder import Builder
from symserve.converter.lowering.boxes import Boxes, decode, pixel_grid, take_rows
from symserve.converter.lowering.suppression import best, compacted, survivors
from symserve.converter.registry import lowering
from symserve.converter.sizes import minimum
from symserve.converter.value import Value
from symserve.errors import ConversionError

Variances = tuple[float, float, float, float]
VARIANCES = (0.1, 0.1, 0.2, 0.2)


@lowering("_contrib_MultiBoxPrior", "MultiBoxPrior", "_npx_multibox_prior")
def multibox_prior(
    g: Builder,
    data: Value,
    *,
    sizes: tuple[float, ...] = (1,),
    ratios: tuple[float, ...] = (1,),
    clip: bool = False,
    steps: tuple[float, float] = (-1, -1),
    offsets: tuple[float, float] = (0.5, 0.5),
) -> Value:
    if not sizes or not ratios or min(ratios) <= 0:
        raise ConversionError("it needs at least one size and one ratio, and positive ratios")
    height, width = data.shape[2:4]
    # Every size at the first ratio, then every other ratio at the first size.
    kinds = [(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]]
    extents = np.array([(s * math.sqrt(r), s / math.sqrt(r)) for s, r in kinds], data.dtype)
    cells = g.tensor([width, height], data.dtype)
    step = steps[::-1] if min(steps) > 0 else 1 / cells
    centers = (pixel_grid(g, height, width, data) + offsets[::-1]) * step
    # Sizes are fractions of the height, so that a ratio of 1 is square on any image.
    anchors = Boxes.around(centers[:, :, None], extents * (cells[1] / cells)).rows()
    anchors = anchors.reshape(1, height * width * len(kinds), 4)
    return g.Clip(anchors, 0, 1) if clip else anchors


@lowering(
    "_contrib_MultiBoxDetection",
    "MultiBoxDetection",
    "_npx_multibox_detection",
    ignore={"background_id"},  # MXNet's kernels take class 0, whatever this says
)
def multibox_detection(
    g: Builder,
    cls_prob: Value,
    loc_pred: Value,
    anchor: Value,
    *,
    clip: bool = True,
    threshold: float = 0.01,
    nms_threshold: float = 0.5,
    force_suppress: bool = False,
    variances: Variances = VARIANCES,
    nms_topk: int = -1,
) -> Value:
    """Rows of (class, score, box). A suppressed row keeps its place, with a class of -1."""
    batch, _, count = cls_prob.shape
    anchor = anchor.expect([1, count, 4], "the anchors")
    offsets = loc_pred.expect([batch, count * 4], "the offsets").reshape(batch, count, 4)
    boxes = decode(g, offsets, anchor, "corner", variances, clip=0)
    top = g.multi("TopK", 2, cls_prob[:, 1:], [1], axis=1, shapes=[(batch, 1, count)] * 2)
    scores, classes = (column.reshape(batch, count, 1).astype(cls_prob.dtype) for column in top)
    rows = g.concat([classes, scores, g.Clip(boxes, 0, 1) if clip else boxes], -1)
    rows = compacted(g, rows, (scores[..., 0] >= threshold) & (scores[..., 0] > -1))
    if not 0 < nms_threshold <= 1:
        return rows

    candidates = minimum(nms_topk, count) if nms_topk > 0 else count
    scores, order = best(g, rows[..., 1], candidates)
    ranked = take_rows(g, rows, order)
    # Here an overlap that equals the threshold suppresses too.
    just_below = float(np.nextafter(np.float32(nms_threshold), np.float32(0)))
    groups = None if force_suppress else ranked[..., 0]
    kept = survivors(g, Boxes.of(ranked[..., 2:]), scores > -1, just_below, groups)
    labels = g.Where(kept[..., None], ranked[..., :1], -1)
    labels = g.Pad(labels, [0, count - candidates], -1, [1], shape=(batch, count, 1))
    # The ranked rows overwrite the first of the unsorted ones, and the rest stay behind them.
    return g.concat([labels, g.concat([ranked[..., 1:], rows[:, candidates:, 1:]], 1)], -1)
