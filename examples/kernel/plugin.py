"""A custom operator whose one kernel serves the CPU and CUDA: each row, scaled to unit length."""

import math

import symserve


@symserve.operator("normalize", batched=["x"])
def normalize(x, *, eps: float = 1e-12):
    if len(x.shape) != 2:
        raise ValueError(f"it takes a matrix, not {x}")
    return x


@normalize.kernel(axes=1)
def _(index, x, y, eps):
    (row,) = index
    total = eps
    for column in range(x.shape[1]):
        total += x[row, column] ** 2
    for column in range(x.shape[1]):
        y[row, column] = x[row, column] / math.sqrt(total)
