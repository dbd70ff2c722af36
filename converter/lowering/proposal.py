"""The region proposals of Faster R-CNN. Its boxes include their last pixel, hence each `+ 1`."""

import math

import numpy as np

from symserve.converter.attributes import Floats, parse_attribute
from symserve.converter.builder import Builder
from symserve.converter.lowering.boxes import Boxes, halves, pixel_grid, take_rows
from symserve.converter.lowering.suppression import best, chosen_first, survivors
from symserve.converter.registry import lowering
from symserve.converter.sizes import minimum
from symserve.converter.symbol import Node
from symserve.converter.value import Value
from symserve.errors import ConversionError


def _output_names(node: Node) -> list[str]:
    scored = parse_attribute(node.attrs.get("output_score", "False"), bool)
    return ["output", "score"] if scored else ["output"]


@lowering("_contrib_Proposal", "Proposal", "_contrib_MultiProposal", outputs=_output_names)
def proposal(
    g: Builder,
    cls_prob: Value,
    bbox_pred: Value,
    im_info: Value,
    *,
    rpn_pre_nms_top_n: int = 6000,
    rpn_post_nms_top_n: int = 300,
    threshold: float = 0.7,
    rpn_min_size: int = 16,
    scales: Floats = (4, 8, 16, 32),
    ratios: Floats = (0.5, 1, 2),
    feature_stride: int = 16,
    output_score: bool = False,
    iou_loss: bool = False,
) -> list[Value]:
    """Rows of (image, box), and their scores. `im_info` has rows of (height, width, scale)."""
    if rpn_post_nms_top_n < 1:
        raise ConversionError("rpn_post_nms_top_n must be positive")
    kinds = len(scales) * len(ratios)
    batch, _, height, width = cls_prob.expect([None, 2 * kinds, None, None], "the scores").shape
    bbox_pred = bbox_pred.expect([batch, 4 * kinds, height, width], "the offsets")
    im_info = im_info.expect([batch, 3], "im_info")[:, None]
    image_size, least = im_info[..., 1::-1], im_info[..., 2:] * rpn_min_size

    count = height * width * kinds
    cells = pixel_grid(g, height, width, cls_prob)[:, :, None]
    cells = cells.broadcast_to(height, width, kinds, 2).reshape(count, 2)
    sizes = g.constant(_anchor_sizes(feature_stride, scales, ratios), cls_prob.dtype)
    sizes = sizes.broadcast_to(height * width, kinds, 2).reshape(count, 2)
    centers = cells * feature_stride + (feature_stride - 1) / 2
    first, second = halves(bbox_pred.moveaxis(1, -1).reshape(batch, count, 4))
    if iou_loss:  # the offsets move the corners
        anchors = Boxes.around(centers, sizes - 1)
        boxes = Boxes(anchors.low + first, anchors.high + second)
    else:
        boxes = Boxes.around(first * sizes + centers, g.Exp(second) * sizes - 1)
    boxes = Boxes(*(g.Relu(g.Min(corner, image_size - 1)) for corner in boxes))

    # Boxes that are too small, or stem from the image's padding, go last. The small ones grow.
    small = _either(boxes.size + 1 < least)
    outside = _either(cells >= g.Floor(image_size / feature_stride))
    scores = g.Where(small | outside, -1, cls_prob[:, kinds:].moveaxis(1, -1).reshape(batch, count))
    margin = g.Where(small[..., None], least / 2, 0)
    corners = Boxes(boxes.low - margin, boxes.high + margin).rows()

    candidates = minimum(rpn_pre_nms_top_n, count) if rpn_pre_nms_top_n > 0 else count
    scores, order = best(g, scores, candidates)
    corners = take_rows(g, corners, order)
    low, high = halves(corners)
    everything = g.full(scores.shape, True, bool)
    kept = survivors(g, Boxes(low, high + 1), everything, threshold, limit=rpn_post_nms_top_n)
    order, found = chosen_first(g, kept)
    # Too few survivors are repeated until the result is full.
    chosen = take_rows(g, order, g.Mod(g.arange(rpn_post_nms_top_n), found))
    images = g.arange(batch, corners.dtype)[:, None, None].broadcast_to(*chosen.shape, 1)
    rois = g.concat([images, take_rows(g, corners, chosen)], -1).reshape(-1, 5)
    return [rois, take_rows(g, scores, chosen).reshape(-1, 1)] if output_score else [rois]


def _anchor_sizes(stride: int, scales: Floats, ratios: Floats) -> list[tuple[float, float]]:
    """The width and height of each anchor: a cell's area at each ratio, in whole pixels, scaled."""
    sizes = []
    for ratio in map(np.float32, ratios):
        if not ratio > 0:
            raise ConversionError("its ratios must be positive")
        width = math.floor(math.sqrt(math.floor(stride * stride / ratio)) + 0.5)
        height = math.floor(width * ratio + 0.5)
        sizes += [(width * scale, height * scale) for scale in scales]
    return sizes


def _either(pairs: Value) -> Value:
    return pairs[..., 0] | pairs[..., 1]
