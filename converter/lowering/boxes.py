"""Bounding boxes: their two formats, their overlap, and their coding as offsets from anchors."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from symserve.converter.attributes import INT64
from symserve.converter.builder import Builder
from symserve.converter.registry import lowering, numbered
from symserve.converter.sizes import Dim
from symserve.converter.value import Value

Format = Literal["corner", "center"]


class Boxes(NamedTuple):
    """Boxes by their corners. Each has a last axis of (x, y)."""

    low: Value
    high: Value

    @classmethod
    def of(cls, rows: Value, format: Format = "corner") -> Self:
        """From a tensor whose last axis holds four coordinates."""
        return cls(*halves(rows)) if format == "corner" else cls.around(*halves(rows))

    @classmethod
    def around(cls, center: Value, size: Value) -> Self:
        reach = size * 0.5
        return cls(center - reach, center + reach)

    @property
    def center(self) -> Value:
        return (self.low + self.high) * 0.5

    @property
    def size(self) -> Value:
        return self.high - self.low

    def rows(self, format: Format = "corner") -> Value:
        return self.low.g.concat(self if format == "corner" else [self.center, self.size], -1)


def halves(rows: Value) -> tuple[Value, Value]:
    rows = rows.expect([*[None] * (rows.rank - 1), 4], "the boxes")
    return rows[..., :2], rows[..., 2:]


def pixel_grid(g: Builder, height: Dim, width: Dim, like: Value) -> Value:
    """The (x, y) of every pixel, of shape (height, width, 2)."""
    x, y = g.arange(width, like.dtype), g.arange(height, like.dtype)[:, None]
    return g.stack([x.broadcast_to(height, width), y.broadcast_to(height, width)], -1)


def take_rows(g: Builder, rows: Value, indices: Value) -> Value:
    """`rows[b, indices[b]]` for each image b."""
    shape = (*indices.shape, *rows.shape[2:])
    return g.GatherND(rows, indices[..., None], batch_dims=1, shape=shape)


def overlap(g: Builder, a: Boxes, b: Boxes) -> Value:
    """Intersection over union, with broadcasting."""

    def area(size: Value) -> Value:
        return size[..., 0] * size[..., 1]

    shared = area(g.Relu(g.Min(a.high, b.high) - g.Max(a.low, b.low)))
    return g.Where(shared > 0, shared / (area(a.size) + area(b.size) - shared), 0)


def encode(g: Builder, boxes: Boxes, anchors: Boxes) -> Value:
    size = anchors.size
    return g.concat([(boxes.center - anchors.center) / size, g.Log(boxes.size / size)], -1)


def decode(
    g: Builder, offsets: Value, anchors: Value, format: Format, scale: Sequence[float], clip: float
) -> Value:
    """The corners of the boxes that `encode` would turn into `offsets * scale`."""
    center, size = halves(Boxes.of(anchors).rows("center") if format == "corner" else anchors)
    shift, growth = halves(offsets * scale)
    if clip > 0:
        growth = g.Min(growth, clip)
    return Boxes.around(shift * size + center, g.Exp(growth) * size).rows()


@lowering("_contrib_box_iou", "_npx_box_iou")
def box_iou(g: Builder, lhs: Value, rhs: Value, *, format: Format = "corner") -> Value:
    each = lhs.reshape(*lhs.shape[:-1], *[1] * (rhs.rank - 1), lhs.shape[-1])
    return overlap(g, Boxes.of(each, format), Boxes.of(rhs, format))


@lowering("_contrib_box_encode", "_npx_box_encode", outputs=numbered(2))
def box_encode(
    g: Builder,
    samples: Value,
    matches: Value,
    anchors: Value,
    refs: Value,
    means: Value,
    stds: Value,
) -> list[Value]:
    anchors = anchors.expect([*samples.shape, 4], "the anchors")
    matches = matches.expect(samples.shape, "the matches")
    refs = refs.expect([samples.shape[0], None, 4], "the reference boxes")
    positive = samples > 0.5
    matched = take_rows(g, refs, g.Where(positive, matches, 0).astype(INT64))
    offsets = encode(g, Boxes.of(matched), Boxes.of(anchors))
    targets = (offsets - means.expect([4], "the means")) / stds.expect([4], "the deviations")
    mask = positive[..., None].broadcast_to(*anchors.shape)
    return [g.Where(mask, targets, 0), mask.astype(anchors.dtype)]


@lowering("_contrib_box_decode", "_npx_box_decode")
def box_decode(
    g: Builder,
    data: Value,
    anchors: Value,
    *,
    std0: float = 1,
    std1: float = 1,
    std2: float = 1,
    std3: float = 1,
    clip: float = -1,
    format: Format = "center",
) -> Value:
    data = data.expect([None, None, 4], "the data")
    # MXNet reads the anchors as one row for all images, in whatever shape they come.
    anchors = anchors.reshape(1, data.shape[1], 4)
    return decode(g, data, anchors, format, (std0, std1, std2, std3), clip)
