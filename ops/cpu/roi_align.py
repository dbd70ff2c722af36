"""ONNX's RoiAlign with averaging. Channels-last, each sample's weights serve whole vectors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from symserve.errors import InputError
from symserve.ops.cpu.elementwise import workers_for
from symserve.ops.cpu.operands import Operands
from symserve.ops.cpu.reorder import reorder
from symserve.ops.cpu.windows import Number, padded
from symserve.ops.graph import Group
from symserve.ops.jit.code import Int, Truth, Words, loop, when
from symserve.ops.jit.kernel import Worker, kernel
from symserve.ops.jit.vectors import Floats, Vector, lanes
from symserve.ops.program import Address, Call, Planner, Program, Shape, python_step

#: Along one side of a bin. A box that needs more is absurd, and would take for ever.
_MOST_SAMPLES = 1 << 12


class _Maps(NamedTuple):
    address: Number
    count: Number
    rows: Number
    columns: Number
    pitch: Number


class RoiAlign(Planner):
    def __init__(self, group: Group) -> None:
        self._operands, self._attributes = Operands(group), group.nodes[0].attributes

    def plan(self, shapes: Sequence[Shape], threads: int) -> Program:
        maps, boxes, owners = self._operands.given(shapes)
        if len(maps.shape) != 4 or 0 in maps.shape[1:] or boxes.shape != (*owners.shape, 4):
            raise InputError(f"boxes {list(boxes.shape)} do not match the images or their indices")
        images, channels, rows, columns = maps.shape
        bins = self._attributes["output_height"], self._attributes["output_width"]
        result = (math.prod(owners.shape), channels, *bins)
        source = _Maps(Address.scratch(0), images, rows, columns, padded(channels))
        floats = math.prod(source[1:])
        target = _Maps(Address.scratch(4 * floats), result[0], *bins, source.pitch)
        workers = workers_for(math.prod(result), threads)
        mode = self._attributes.get("coordinate_transformation_mode")
        constants = {
            "scale": self._attributes["spatial_scale"],
            "samples": self._attributes["sampling_ratio"],
            "half_pixel": mode == "half_pixel",
        }
        output = Address.tensor(len(shapes))
        steps = [
            reorder(
                workers, maps.address, source[0], images, channels, rows * columns, inward=True
            ),
            _align(workers, source, boxes.address, owners.address, target, **constants),
            python_step(_refuse, is_rescue=True),
            reorder(workers, output, target[0], *result[:2], math.prod(bins), inward=False),
        ]
        return Program([result], steps, 4 * (floats + math.prod(target[1:])))


def _refuse(call: Call) -> None:
    raise InputError("a box of RoiAlign belongs to no image, or is far larger than any")


class _Side:
    """How a box is sampled along one axis. The arithmetic is in onnxruntime's order."""

    def __init__(self, ends: Sequence[Vector], bins: Int, size: Int, samples: int, least: float):
        self._start, self._size = ends[0], size
        self._bin = (ends[1] - ends[0]).at_least(least) / Vector.of(bins)
        self.samples = Int.of(samples) if samples else self._bin.call("ceil").whole().at_least(0)

    def neighbours(self, bin_: Int, sample: Int) -> tuple[Truth, list[tuple[Int, Vector]]]:
        """Whether the sample counts, and the pixels on either side of it with their weights."""
        within = (Vector.of(sample) + 0.5) * self._bin / Vector.of(self.samples)
        place = self._start + Vector.of(bin_) * self._bin + within
        is_outside = ((place < -1) | (place > Vector.of(self._size))).anywhere()
        place = place.at_least(0).at_most(Vector.of(self._size - 1))
        low = place.whole().at_most(self._size - 1)
        past = place - Vector.of(low)
        return ~is_outside, [(low, 1 - past), ((low + 1).at_most(self._size - 1), past)]


@kernel
def _align(
    worker: Worker,
    source: _Maps,
    boxes: Floats,
    owners: Floats,
    target: _Maps,
    *,
    scale: float,
    samples: int,
    half_pixel: bool,
) -> None:
    shift, least = (0.5, -math.inf) if half_pixel else (0, 1)
    for box in loop(*worker.share(target.count)):
        x1, y1, x2, y2 = (boxes.spread(4 * box + i) * scale - shift for i in range(4))
        down = _Side((y1, y2), target.rows, source.rows, samples, least)
        across = _Side((x1, x2), target.columns, source.columns, samples, least)
        image = Words(owners.value)[box]
        is_sane = image.within(source.count) & (
            down.samples.at_least(across.samples) <= _MOST_SAMPLES
        )
        with when(~is_sane):
            worker.report_trouble()
        with when(is_sane):
            pixels = source.address + image * source.rows * source.columns * source.pitch
            for bin_ in loop(0, target.rows * target.columns):
                mean = target.address + (box * target.rows * target.columns + bin_) * source.pitch
                _average(source, pixels, (down, across), divmod(bin_, target.columns), mean)


def _average(
    source: _Maps, pixels: Floats, sides: Sequence[_Side], bins: Sequence[Int], mean: Floats
) -> None:
    down, across = sides
    share = 1 / Vector.of((down.samples * across.samples).at_least(1))
    for channel in loop(0, source.pitch, lanes()):
        mean[channel] = Vector.of(0)
    for i in loop(0, down.samples):
        row_counts, rows = down.neighbours(bins[0], i)
        for j in loop(0, across.samples):
            column_counts, columns = across.neighbours(bins[1], j)
            corners = [
                (pixels + (row * source.columns + column) * source.pitch, high * wide * share)
                for row, high in rows
                for column, wide in columns
            ]
            with when(row_counts & column_counts):
                for channel in loop(0, source.pitch, lanes()):
                    total = mean[channel]
                    for pixel, weight in corners:
                        total = pixel[channel].times_plus(weight, total)
                    mean[channel] = total
