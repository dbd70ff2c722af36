"""The parts of compact bilinear pooling. Complex numbers alternate real and imaginary parts."""

from symserve.converter.attributes import INT64
from symserve.converter.builder import Builder
from symserve.converter.registry import lowering
from symserve.converter.value import Value


@lowering("_contrib_fft", ignore={"compute_size"})
def fft(g: Builder, data: Value) -> Value:
    spectrum = g.DFT(data[..., None], shape=(*data.shape, 2))
    return spectrum.reshape(*data.shape[:-1], 2 * data.shape[-1])


@lowering("_contrib_ifft", ignore={"compute_size"})
def inverse_fft(g: Builder, data: Value) -> Value:
    """The real part, and as in cuFFT not divided by the length."""
    length = g.axes.divide(data.shape[-1], 2)
    spectrum = data.reshape(*data.shape[:-1], length, 2)
    return g.DFT(spectrum, inverse=1, shape=spectrum.shape)[..., 0] * length


@lowering("_contrib_count_sketch", ignore={"processing_batch_size"})
def count_sketch(g: Builder, data: Value, buckets: Value, signs: Value, *, out_dim: int) -> Value:
    row = [1, data.shape[-1]]
    places = buckets.expect(row, "h").astype(INT64).broadcast_to(*data.shape)
    empty = g.full([*data.shape[:-1], out_dim], 0, data.dtype)
    return g.ScatterElements(empty, places, data * signs.expect(row, "s"), axis=-1, reduction="add")
