"""Vision."""

from __future__ import annotations

import math

import mxnet as mx
import numpy as np
from mxnet.symbol import Symbol

from tests.recorder.draw import (
    OMIT,
    Draw,
    cases,
    on,
    table,
    window,
)


def roi_inputs(g: Draw, channels: int) -> tuple[list[Symbol], float]:
    scale, size = g.pick(1.0, 0.5, 0.25), g.n(5, 6)
    batch = 2 if channels < 4 else 1
    return [
        g.x((batch, channels, size, size + 1)),
        g.rois(batch, g.pick(0.9, 1.25) * size / scale),
    ], scale


@cases("ROIPooling", 6)
def roi_pooling(g: Draw) -> Symbol:
    inputs, scale = roi_inputs(g, 2)
    return g(*inputs, pooled_size=g.ns(2, 2, 3), spatial_scale=scale)


@cases("_contrib_ROIAlign", 9)
def roi_align(g: Draw) -> Symbol:
    sensitive = g.k >= 7
    inputs, scale = roi_inputs(g, 8 if sensitive else 2)
    return g(
        *inputs,
        pooled_size=(2, 2) if sensitive else g.ns(2, 2, 3),
        spatial_scale=scale,
        sample_ratio=g.cycle(OMIT, 2, 1),
        aligned=g.cycle(OMIT, True),
        position_sensitive=sensitive or OMIT,
    )


@cases("_contrib_PSROIPooling _contrib_DeformablePSROIPooling", 4)
def ps_roi_pooling(g: Draw) -> Symbol:
    depth, pooled = g.cycle(2, 1), g.cycle(2, 2, 2, 3)
    inputs, scale = roi_inputs(g, 4 * depth)
    attrs = {"spatial_scale": scale, "output_dim": depth, "pooled_size": pooled, "group_size": 2}
    if g.name == "_contrib_PSROIPooling":
        return g(*inputs, **{**attrs, "group_size": 2 if g.k else OMIT})
    shift = g.x((3, 2, pooled, pooled), -1, 1) if g.k else OMIT
    return g(
        *inputs,
        shift,
        no_trans=not g.k,
        trans_std=0.1,
        part_size=pooled,
        sample_per_part=g.n(1, 3),
        **attrs,
    )


@cases("_contrib_RROIAlign", 2)
def rotated_roi_align(g: Draw) -> Symbol:
    rois = np.c_[np.zeros(3), g.values((3, 4), 2, 4), g.values((3,), -90, 90)]
    return g(
        g.x((1, 2, 7, 7)),
        g.feed(rois),
        pooled_size=g.ns(2, 2, 3),
        spatial_scale=g.pick(1.0, 0.5),
        sampling_ratio=g.cycle(OMIT, 2),
    )


@cases("_contrib_Proposal", 6)
@cases("_contrib_MultiProposal", 3)
def proposal(g: Draw) -> Symbol:
    batch, (h, w), stride = 1 + ("Multi" in g.name), g.ns(2, 3, 4), g.cycle(16, 8)
    scales, ratios = g.cycle(((2, 4), (0.5, 2)), ((2,), (0.5, 1, 2)), ((1, 3), (1,)))
    anchors = len(scales) * len(ratios)
    scores, deltas = (
        g.feed(g.unique((batch, 2 * anchors, h, w), 0, 1)),
        g.x((batch, 4 * anchors, h, w), -0.2, 0.2),
    )
    return g(
        scores,
        deltas,
        g.feed([[h * stride, w * stride, 1]] * batch),
        scales=scales,
        ratios=ratios,
        feature_stride=stride,
        rpn_pre_nms_top_n=g.cycle(OMIT, 12),
        rpn_post_nms_top_n=g.n(4, 10),
        threshold=g.maybe(g.real(0.3, 0.7)),
        rpn_min_size=2,
        output_score=g.cycle(OMIT, True, True),
        iou_loss=g.k == 5 or OMIT,
    )


@cases("_contrib_MultiBoxDetection", 8)
def multibox_detection(g: Draw) -> Symbol:
    batch, classes, anchors = g.n(1, 2), g.n(3, 4), g.n(8, 12)
    scores = g.feed(g.unique((batch, classes, anchors), 0, 1))
    return g(
        scores,
        g.x((batch, 4 * anchors), -1, 1),
        g.feed(g.boxes((1, anchors))),
        clip=g.flag(),
        threshold=g.cycle(OMIT, g.real(0.5, 0.7)),
        nms_threshold=g.maybe(g.real(0.2, 0.5)),
        force_suppress=g.cycle(OMIT, OMIT, True),
        nms_topk=g.cycle(OMIT, OMIT, 400, 5),
        variances=g.pick(OMIT, (0.1, 0.1, 0.2, 0.2), (0.2, 0.1, 0.3, 0.4)),
    )


@cases("_contrib_MultiBoxTarget", 2)
def multibox_target(g: Draw) -> Symbol:
    labels = np.concatenate([g.rng.integers(0, 2, (2, 3, 1)), g.boxes((2, 3))], -1)
    labels[0, -1] = -1
    return g(
        g.feed(g.boxes((1, 8))),
        g.feed(labels),
        g.x((2, 3, 8)),
        overlap_threshold=g.cycle(OMIT, g.real(0.3, 0.6)),
    )


@cases("_contrib_box_nms", 14)
def box_nms(g: Draw) -> Symbol:
    shape = (*g.cycle((2,), (1,), (), (2, 1)), g.n(7, 10))
    ids, scores, boxes = (
        g.rng.integers(0, 3, (*shape, 1)),
        g.unique((*shape, 1), -0.1, 1),
        g.boxes(shape),
    )
    columns, attrs = g.cycle(
        ([ids, scores, boxes], {"id_index": 0}),
        ([ids, scores, boxes], {}),
        ([scores, boxes], {"score_index": 0, "coord_start": 1}),
        ([ids, scores, boxes], {"id_index": 0, "background_id": 0}),
        ([boxes, scores, ids], {"coord_start": 0, "score_index": 4, "id_index": 5}),
    )
    formats = g.cycle(
        *[{}] * 4,
        {"in_format": "center", "out_format": "center"},
        {"out_format": "center"},
        {"in_format": "center"},
    )
    return g(
        g.feed(np.concatenate(columns, -1)),
        overlap_thresh=g.maybe(g.real(0.2, 0.5)),
        valid_thresh=g.maybe(g.real(0.01, 0.3)),
        topk=g.pick(OMIT, -1, 5),
        force_suppress=g.pick(OMIT, False, True),
        **attrs,
        **formats,
    )


@cases("_contrib_DeformableConvolution _contrib_ModulatedDeformableConvolution", 5)
def deformable_convolution(g: Draw) -> Symbol:
    (size, attrs), groups, offset_groups, no_bias = (
        window(g, 2),
        g.cycle(1, 2),
        g.cycle(1, 1, 2),
        g.flag(),
    )
    out = g.op("Convolution", mx.sym.var("image"), num_filter=1, **attrs).infer_shape(
        image=(1, 1, *size)
    )[1][0][2:]
    taps = offset_groups * math.prod(attrs["kernel"])
    inputs = [
        g.x((1, 2, *size)),
        g.x((1, 2 * taps, *out), -1.5, 1.5),
        g.x((1, taps, *out), 0, 1) if "Modulated" in g.name else OMIT,
    ]
    return g(
        *inputs,
        g.w((2, 2 // groups, *attrs["kernel"])),
        OMIT if on(no_bias) else g.w((2,)),
        num_filter=2,
        num_group=groups,
        num_deformable_group=offset_groups,
        no_bias=no_bias,
        **attrs,
    )


def image(g: Draw) -> Symbol:
    return g.x((*g.cycle((), (2,)), *g.ns(2, 4, 5), 3), 0, 63)


table(
    "_contrib_MultiBoxPrior",
    8,
    lambda g: g(
        g.x((1, 1, *g.ns(2, 2, 3))),
        sizes=g.maybe([g.real(0.1, 0.9) for _ in range(g.n(1, 2))]),
        ratios=g.cycle(OMIT, (1, 2, 0.5), (1.0, 3.0), (2, 0.5)),
        clip=g.flag(),
        steps=g.pick(OMIT, (g.real(0.2, 0.4), g.real(0.2, 0.4))),
        offsets=g.pick(OMIT, (g.real(0, 1), g.real(0, 1))),
    ),
)
table(
    "_contrib_box_decode",
    6,
    lambda g: g(
        g.x((2, n := g.n(), 4), -1, 1),
        g.feed(g.boxes((1, n), 20)),
        format=g.cycle(OMIT, "corner"),
        clip=g.cycle(OMIT, OMIT, 0.1),
        **{f"std{i}": g.maybe(g.real(0.1, 0.5)) for i in range(4)},
    ),
)
table(
    "_contrib_box_encode",
    2,
    lambda g: g(
        g.among((1, -1, 0, 1), (2, 4)),
        g.index((2, 4), 0, 2),
        g.feed(g.boxes((2, 4))),
        g.feed(g.boxes((2, 3))),
        g.w((4,), 0, 0.1),
        g.w((4,), 0.1, 0.3),
    ),
)
table(
    "_contrib_box_iou",
    3,
    lambda g: g(
        g.feed(g.boxes(g.ns(g.cycle(1, 1, 2)))),
        g.feed(g.boxes(g.ns(1))),
        format=g.cycle(OMIT, "center", "corner"),
    ),
)
table(
    "_contrib_bipartite_matching",
    2,
    lambda g: g(
        g.feed(g.unique(g.ns(g.cycle(2, 3)), 0, 1)),
        threshold=g.real(0.3, 0.6),
        is_ascend=g.cycle(OMIT, True),
    ),
)
table(
    "Correlation",
    6,
    lambda g: g(
        g.x(s := (1, 2, *g.ns(2, 5, 6))),
        g.x(s),
        kernel_size=g.cycle(OMIT, 1, 3),
        max_displacement=(d := g.n(1, 2)),
        pad_size=d,
        stride1=g.maybe(g.n(1, 2)),
        stride2=d,
        is_multiply=g.cycle(OMIT, False),
    ),
)
table(
    "BilinearSampler",
    4,
    lambda g: g(
        g.x((n := g.n(1, 2), 2, *g.ns(2, 3, 5))),
        g.x((n, 2, *g.ns(2)), *g.cycle((-1, 1), (-1.6, 1.6))),
    ),
)
table(
    "GridGenerator",
    2,
    lambda g: g(g.x((g.n(1, 2), 6)), transform_type="affine", target_shape=g.ns(2)),
)
table("GridGenerator", 2, lambda g: g(g.x((g.n(1, 2), 2, *g.ns(2))), transform_type="warp"))
table(
    "SpatialTransformer",
    4,
    lambda g: g(
        g.x((n := g.n(1, 2), 2, *g.ns(2, 3, 5))),
        g.x((n, 6), *g.cycle((-0.33, 0.33), (-1, 1))),
        target_shape=g.ns(2),
        transform_type="affine",
        sampler_type="bilinear",
    ),
)
table("_image_to_tensor", 1, lambda g: g(image(g)), "u8 u8")
table(
    "_image_flip_left_right _image_flip_top_bottom",
    1,
    lambda g: g(g.x((g.pick(2, 4), g.pick(2, 4), 3), 0, 63)),
    "u8",
)
table(
    "_image_crop",
    2,
    lambda g: g(image(g), x=g.n(0, 1), y=g.n(0, 1), width=g.n(2, 3), height=g.n(2, 3)),
    "u8",
)
table(
    "_image_resize",
    6,
    lambda g: g(
        image(g),
        size=g.cycle(g.ns(2, 3, 7), g.ns(2, 3, 7), g.n(6, 7)),
        keep_ratio=g.k == 5 or OMIT,
        interp=g.cycle(OMIT, 1, 0, 0, OMIT, 1),
    ),
)
table(
    "_image_normalize",
    3,
    lambda g: g(
        g.x((*g.cycle((), (2,)), 3, *g.ns(2)), 0, 1),
        **{
            key: tuple(g.real(0.2, 0.6) for _ in range(g.cycle(3, 3, 1))) for key in ("mean", "std")
        },
    ),
)
table(
    "_image_adjust_lighting",
    1,
    lambda g: g(image(g), alpha=tuple(g.real(-0.2, 0.2) for _ in range(3))),
)
