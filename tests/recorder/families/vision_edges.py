"""Vision: ties, borders, empty results, and the attributes that few models set."""

from __future__ import annotations

import numpy as np
from mxnet.symbol import Symbol

from tests.recorder.draw import OMIT, Draw, cases, table, window


def lattice_boxes(g: Draw, shape: tuple[int, ...]) -> np.ndarray:
    """Boxes on a coarse grid: some equal, empty or inverted, many overlapping by exactly half."""
    corner = g.rng.integers(-1, 2, (*shape, 2))
    return np.concatenate([corner, corner + g.rng.choice([-1, 0, 1, 2, 2, 2, 4], corner.shape)], -1)


@cases("_contrib_box_nms", 12, "f64")
def box_nms(g: Draw) -> Symbol:
    shape = (3, 30)
    ids, scores = g.rng.integers(-1, 3, (*shape, 1)), g.rng.integers(0, 5, (*shape, 1)) / 4
    scores[0, 0] = np.nan
    scores[1] = 0
    return g(
        g.feed(np.concatenate([ids, scores, lattice_boxes(g, shape), ids], -1)),
        id_index=g.cycle(0, 0, 6, OMIT),
        overlap_thresh=g.cycle(0.5, 0, 0.25, 0.5, 1.5),
        valid_thresh=g.cycle(OMIT, -1, OMIT, 0.25, OMIT, 2),
        topk=g.cycle(OMIT, 12, 100),
        in_format=g.pick("corner", "corner", "center"),
        out_format=g.pick("corner", "center"),
    )


@cases("_contrib_MultiBoxDetection", 8)
def multibox_detection(g: Draw) -> Symbol:
    scores = g.rng.integers(0, 5, (3, g.cycle(3, 2), 30)) / 4
    scores[1] = 0
    return g(
        g.feed(scores),
        g.feed(np.zeros((3, 120))),
        g.feed(lattice_boxes(g, (1, 30))),
        clip=False,
        threshold=g.cycle(OMIT, 0.5, 0, 0.25, 2),
        nms_threshold=g.cycle(0.5, 0.25, 1, 0.5, 0.5, -1),
        nms_topk=g.cycle(OMIT, 10, OMIT),
        background_id=g.maybe(1),
    )


@cases("_contrib_MultiBoxTarget", 4)
def multibox_target(g: Draw) -> Symbol:
    labels = np.concatenate([g.rng.integers(0, 2, (3, 3, 1)), g.boxes((3, 3))], -1)
    labels[0, 1:] = labels[1] = -1
    return g(
        g.feed(g.boxes((1, 40))),
        g.feed(labels),
        g.x((3, 3, 40)),
        overlap_threshold=g.cycle(0.7, 0),
        ignore_label=g.maybe(-2),
        negative_mining_ratio=g.cycle(1.5, 3, OMIT),
        negative_mining_thresh=0.6,
        minimum_negative_samples=g.maybe(20),
        variances=g.maybe((0.2, 0.1, 0.3, 0.4)),
    )


@cases("_contrib_MultiProposal", 4)
def proposal(g: Draw) -> Symbol:
    """Padded images, boxes below the least size, and fewer survivors than rows."""
    return g(
        g.among((0.1, 0.5, 0.9), (2, 12, 3, 4)),
        g.x((2, 24, 3, 4), -1, 1),
        g.feed([[48, 64, 1], [35, 50, 1.5]]),
        scales=(1, 2.5),
        ratios=(0.3, 1, 2),
        rpn_pre_nms_top_n=g.cycle(-1, 20),
        rpn_post_nms_top_n=g.cycle(80, 30),
        rpn_min_size=g.cycle(12, 12, 100),
        iou_loss=g.k == 3,
        output_score=True,
    )


def border_regions(g: Draw, images: tuple[int, ...] = (0, 1)) -> Symbol:
    """Regions on half pixels of a 6x7 map: on its border, beyond it, and without extent."""
    corner = g.rng.integers(-6, 16, (12, 2)) / 2
    corner[:3] = 0
    far = corner + g.rng.integers(0, 16, (12, 2)) / 2
    return g.feed(np.c_[g.rng.choice(images, 12), corner, far])


@cases("_contrib_DeformablePSROIPooling", 6)
def deformable_ps_roi_pooling(g: Draw) -> Symbol:
    group, pooled, parts = g.cycle((2, 2, 0), (1, 3, 2), (2, 4, 3))
    classes = g.cycle(0, 2, 0, 4, 0, 1)
    return g(
        g.x((2, 4 * group**2, 6, 7)),
        border_regions(g),
        g.x((12, 2 * classes, parts or pooled, parts or pooled)) if classes else OMIT,
        no_trans=not classes,
        trans_std=0.2,
        spatial_scale=g.cycle(1, 0.5, every=3),
        output_dim=4,
        group_size=group,
        pooled_size=pooled,
        part_size=parts,
        sample_per_part=g.n(1, 4),
    )


@cases("_contrib_DeformableConvolution _contrib_ModulatedDeformableConvolution", 2)
def deformable_convolution(g: Draw) -> Symbol:
    """A batch, with samples exactly on the border."""
    return g(
        g.x((2, 4, 4, 5)),
        g.among((-2, -1, -0.5, 0, 0.5, 1, 2), (2, 24, 4, 4)),
        g.x((2, 12, 4, 4), 0, 1) if "Modulated" in g.name else OMIT,
        g.w((2, 4 // g.cycle(1, 2), 3, 2)),
        g.w((2,)),
        kernel=(3, 2),
        pad=(1, 0),
        num_filter=2,
        num_group=g.cycle(1, 2),
        num_deformable_group=2,
    )


@cases("col2im", 4)
def overlapping_patches(g: Draw) -> Symbol:
    size, attrs = window(g, 2)
    return g(g.op("im2col", g.x((2, 3, *size)), **attrs), output_size=size, **attrs)


table(
    "ROIPooling",
    3,
    lambda g: g(
        g.x((2, 2, 6, 7)),
        border_regions(g, (-1, 0, 1, 2)),
        pooled_size=g.ns(2, 1, 7),
        spatial_scale=g.cycle(1, 0.5),
    ),
    "f64",
)
table(
    "_contrib_ROIAlign",
    4,
    lambda g: g(
        g.x((2, 8, 6, 7)),
        border_regions(g),
        pooled_size=g.pick((2, 2), (1, 4)),
        spatial_scale=g.pick(1, 0.5),
        sample_ratio=g.cycle(OMIT, 2),
        position_sensitive=g.cycle(False, True, every=2),
    ),
)
table(
    "_contrib_PSROIPooling",
    3,
    lambda g: g(
        g.x((2, 8, 6, 7)),
        border_regions(g),
        spatial_scale=g.pick(1, 0.5),
        output_dim=2,
        group_size=2,
        pooled_size=g.cycle(2, 3, 7),
    ),
)
table(
    "_contrib_RROIAlign",
    2,
    lambda g: g(
        g.x((2, 2, 6, 7)),
        g.feed(np.c_[[0, 1, 1, 0], g.values((4, 4), 0, 9), g.values((4,), -180, 180)]),
        pooled_size=g.ns(2, 1, 3),
        spatial_scale=1,
        sampling_ratio=g.cycle(OMIT, 3),
    ),
)
table(
    "_contrib_bipartite_matching",
    4,
    lambda g: g(
        g.among((0, 0.25, 0.5, 1), (2, *g.ns(2, 3, 6))),
        threshold=g.cycle(0.25, 0.5, 0, 2),
        is_ascend=g.cycle(False, True),
        topk=g.cycle(OMIT, OMIT, 1, 2),
    ),
)
table(
    "_contrib_box_iou",
    2,
    lambda g: g(
        g.feed(lattice_boxes(g, (9,))),
        g.feed(lattice_boxes(g, (2, 5))),
        format=g.cycle("corner", "center"),
    ),
)
table(
    "Correlation",
    4,
    lambda g: g(
        g.x((2, 3, 11, 12)),
        g.x((2, 3, 11, 12)),
        kernel_size=g.cycle(1, 3),
        max_displacement=3,
        pad_size=g.cycle(0, 1, 5, 4),
        stride1=g.n(1, 3),
        stride2=g.n(1, 2),
    ),
)
table(
    "_contrib_BilinearResize2D",
    4,
    lambda g: g(
        g.x((2, 1, 10, 7)),
        scale_height=g.cycle(0.7, 1 / 3, 0.125, 1.1),
        scale_width=g.cycle(1.3, 1, 2, 0.3),
        mode=g.pick("size", "odd_scale"),
        align_corners=g.cycle(False, False, True),
    ),
)
table(
    "_image_resize",
    4,
    lambda g: g(
        g.x((*g.pick((), (2,)), *g.ns(2, 5, 12), g.pick(1, 3)), 10, 63),
        size=g.pick(g.ns(2, 2, 20), g.n(3, 14)),
        keep_ratio=True,
        interp=g.cycle(2, 2, 2, 1, 1, 1, 1, 0),
    ),
    "u8 u8 u8 u8",
)
table(
    "_image_adjust_lighting",
    0,
    lambda g: g(g.x((4, 5, 3), 0, 63), alpha=(g.cycle(-2, 2), 0.3, 0.1)),
    "u8 u8",
)
