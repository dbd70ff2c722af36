"""The products that GluonNLP's transformers are made of."""

from symserve.converter.attributes import FLOAT32, INT64
from symserve.converter.builder import Builder
from symserve.converter.control import Step, loop
from symserve.converter.registry import lowering
from symserve.converter.value import Value


def _names(name: str) -> tuple[str, str]:
    return f"_contrib_{name}", f"_npx_{name}"


@lowering(*_names("interleaved_matmul_selfatt_qk"))
def self_attention_scores(g: Builder, queries_keys_values: Value, *, heads: int) -> Value:
    queries, keys = (by_head(queries_keys_values, heads, part, of=3) for part in (0, 1))
    return _scores(g, queries, keys)


@lowering(*_names("interleaved_matmul_selfatt_valatt"))
def self_attention_context(
    g: Builder, queries_keys_values: Value, attention: Value, *, heads: int
) -> Value:
    return _context(attention, by_head(queries_keys_values, heads, 2, of=3))


@lowering(*_names("interleaved_matmul_encdec_qk"))
def cross_attention_scores(g: Builder, queries: Value, keys_values: Value, *, heads: int) -> Value:
    keys_values = keys_values.expect([None, queries.shape[1], 2 * queries.shape[2]], "the keys")
    return _scores(g, by_head(queries, heads), by_head(keys_values, heads, 0, of=2))


@lowering(*_names("interleaved_matmul_encdec_valatt"))
def cross_attention_context(
    g: Builder, keys_values: Value, attention: Value, *, heads: int
) -> Value:
    return _context(attention, by_head(keys_values, heads, 1, of=2))


def by_head(packed: Value, heads: int, part: int = 0, *, of: int = 1) -> Value:
    """One part of (time, batch, heads * parts * width), as (batch, heads, time, width)."""
    steps, batch, size = packed.expect([None] * 3, "the projection").shape
    width = size // (heads * of)
    interleaved = packed.reshape(steps, batch, heads, of * width)
    return interleaved[..., part * width : (part + 1) * width].transpose(1, 2, 0, 3)


def _scores(g: Builder, queries: Value, keys: Value) -> Value:
    batch, heads, _, width = queries.shape
    scores = (queries / g.Sqrt(g.tensor(width, queries.dtype))) @ keys.transpose(0, 1, 3, 2)
    return scores.reshape(batch * heads, *scores.shape[2:])


def _context(attention: Value, values: Value) -> Value:
    batch, heads, keys, width = values.shape
    _, queries, _ = attention.expect([batch * heads, None, keys], "the attention").shape
    context = attention.reshape(batch, heads, queries, keys) @ values
    return context.transpose(2, 0, 1, 3).reshape(queries, batch, heads * width)


# Sliding windows. Tensors are (batch, time, heads, width or window), and each head has a dilation.
# The loops run over the window, so that no tensor is as large as width times window.


@lowering(*_names("sldwin_atten_score"), outputs=["score"])
def window_scores(
    g: Builder, query: Value, key: Value, dilation: Value, *, w: int, symmetric: bool
) -> Value:
    def step(place: Value, _: list[Value]) -> Step:
        keys = _shifted(g, key.expect(query.shape, "the key"), dilation, place - w)
        return Step(outputs=[g.ReduceSum(query * keys, [3], keepdims=0)])

    _, (scores,) = loop(g, w + 1 + w * symmetric, step)
    return scores.moveaxis(0, 3)


@lowering(*_names("sldwin_atten_context"), outputs=["context_vec"])
def window_context(
    g: Builder, score: Value, value: Value, dilation: Value, *, w: int, symmetric: bool
) -> Value:
    window = w + 1 + w * symmetric
    score = score.expect([*value.shape[:3], window], "the score")

    def step(place: Value, sums: list[Value]) -> Step:
        weight = g.Gather(score, place[None], axis=3)
        return Step([sums[0] + weight * _shifted(g, value, dilation, place - w)])

    (context,), _ = loop(g, window, step, [g.full(value.shape, 0, value.dtype)])
    return context


@lowering(*_names("sldwin_atten_mask_like"), outputs=["mask"])
def window_mask(
    g: Builder, score: Value, dilation: Value, valid_length: Value, *, w: int, symmetric: bool
) -> Value:
    batch, steps, heads, window = score.expect([*[None] * 3, w + 1 + w * symmetric], "score").shape
    time = g.arange(steps)[:, None, None]
    stride = dilation.expect([heads], "the dilation").astype(INT64)[:, None]
    length = valid_length.expect([batch], "valid_length").astype(INT64)[:, None, None, None]
    seen = time + stride * (g.arange(window) - w)
    return ((seen >= 0) & (seen < length) & (time < length)).astype(FLOAT32)


def _shifted(g: Builder, data: Value, dilation: Value, offset: Value) -> Value:
    """What each head sees `offset` dilated steps ahead; zero beyond the ends."""
    _, steps, heads, _ = data.shape
    stride = dilation.expect([heads], "the dilation").astype(INT64)
    seen = (g.arange(steps)[:, None] + stride * offset)[..., None]
    inside = (seen >= 0) & (seen < steps)
    index = g.Where(inside, seen, 0).broadcast_to(*data.shape)
    return g.Where(inside, g.GatherElements(data, index, axis=1), 0)
