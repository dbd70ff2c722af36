"""Einstein sums, and products that are not sums over a shared axis."""

import string
from collections import Counter
from functools import reduce

from symserve.converter.builder import Builder
from symserve.converter.control import Step, loop
from symserve.converter.lowering.casts import promoted
from symserve.converter.registry import lowering
from symserve.converter.sizes import Dim
from symserve.converter.value import Value
from symserve.errors import ConversionError


@lowering("_npi_einsum", ignore={"num_args", "optimize"})
def einsum(g: Builder, *operands: Value, subscripts: str) -> Value:
    terms, result = _explicit(subscripts, [operand.rank for operand in operands])
    sizes: dict[str, Dim] = {}
    for term, operand in zip(terms, operands, strict=True):
        for label, size in zip(term, operand.shape, strict=True):
            sizes[label] = g.axes.broadcast(sizes.get(label, 1), size)
    inputs = list(promoted(*operands))
    for index, (term, operand) in enumerate(zip(terms, inputs, strict=True)):
        # ONNX does not broadcast, and an axis that is stretched may as well be absent.
        kept = {i: c for i, c in enumerate(term) if operand.shape[i] != 1 or sizes[c] == 1}
        terms[index] = "".join(kept.values())
        inputs[index] = operand.reshape(*(operand.shape[i] for i in kept))
    scalars = [value for value in inputs if value.rank == 0]
    if tensors := [value for value in inputs if value.rank]:
        equation = f"{','.join(filter(None, terms))}->{result}"
        scalars.append(g.Einsum(*tensors, equation=equation, shape=[sizes[c] for c in result]))
    return reduce(g.Mul, scalars)


def _explicit(subscripts: str, ranks: list[int]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with nothing implied or elided."""
    inputs, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not set((inputs + result).replace("...", "")) <= {*string.ascii_letters, ","}:
        raise ConversionError(f"{subscripts!r} is not an Einstein sum")
    elided = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(c for c in string.ascii_letters if c not in subscripts)[: max(elided)]
    if not arrow:
        result = "..." + "".join(
            sorted(c for c, n in Counter(inputs).items() if n == 1 and c != ",")
        )
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, elided, strict=True)]
    return terms, result.replace("...", spare)


@lowering("_npi_kron")
def kronecker(g: Builder, a: Value, b: Value) -> Value:
    rank = max(a.rank, b.rank)
    a, b = promoted(a, b)
    pairs = list(zip(*((1,) * (rank - x.rank) + x.shape for x in (a, b)), strict=True))
    outer = a.reshape(*(dim for size, _ in pairs for dim in (size, 1)))
    inner = b.reshape(*(dim for _, size in pairs for dim in (1, size)))
    return (outer * inner).reshape(*(m * n for m, n in pairs))


@lowering("khatri_rao", ignore={"num_args"})
def khatri_rao(g: Builder, first: Value, *others: Value) -> Value:
    _, columns = first.shape

    def pair(a: Value, b: Value) -> Value:
        return (a[:, None] * b.expect([None, columns], "a matrix")).reshape(-1, columns)

    return reduce(pair, others, first)


@lowering("_npi_cross")
def cross(
    g: Builder, a: Value, b: Value, *, axisa: int = -1, axisb: int = -1, axisc: int = -1
) -> Value:
    a, b = promoted(a.moveaxis(axisa, -1), b.moveaxis(axisb, -1))
    lengths = {g.axes.fixed(vectors.shape[-1], "the axis of the vectors") for vectors in (a, b)}
    if not lengths <= {2, 3}:
        raise ConversionError(f"{a} and {b} are not vectors of 2 or 3 elements")
    if lengths == {2}:
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]

    def rotated(vectors: Value, by: int) -> Value:
        spatial = vectors if vectors.shape[-1] == 3 else g.Pad(vectors, [0, 1], None, [-1])
        return g.Gather(spatial, [(i + by) % 3 for i in range(3)], axis=-1)

    return (rotated(a, 1) * rotated(b, 2) - rotated(a, 2) * rotated(b, 1)).moveaxis(-1, axisc)


@lowering("_npi_polyval")
def polyval(g: Builder, coefficients: Value, x: Value) -> Value:
    coefficients, x = promoted(coefficients.reshape(-1), x)

    def horner(turn: Value, sums: list[Value]) -> Step:
        return Step([sums[0] * x + g.Gather(coefficients, turn)])

    (result,), _ = loop(g, coefficients.size, horner, [g.full(x.shape, 0, x.dtype)])
    return result
