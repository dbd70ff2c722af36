"""Likelihoods of whole sequences, which models also use to score at inference."""

from typing import Literal

from symserve.converter.attributes import INT64
from symserve.converter.builder import Builder
from symserve.converter.control import Step, loop
from symserve.converter.registry import lowering
from symserve.converter.value import Value
from symserve.errors import ConversionError

#: The logarithm of zero. It is finite, so that sums of exponentials never meet inf - inf.
_IMPOSSIBLE = -1e30


@lowering(
    *("CTCLoss", "ctc_loss", "_npx_ctc_loss", "_contrib_CTCLoss", "_contrib_ctc_loss"),
    outputs=["output0"],
)
def ctc_loss(
    g: Builder,
    data: Value,
    label: Value,
    *lengths: Value,
    use_data_lengths: bool = False,
    use_label_lengths: bool = False,
    blank_label: Literal["first", "last"] = "first",
) -> Value:
    if len(lengths) != use_data_lengths + use_label_lengths:
        raise ConversionError(f"it has {len(lengths)} inputs of lengths, against its attributes")
    steps, batch, classes = data.expect([None] * 3, "the data").shape
    label = label.expect([batch, None], "the label").astype(INT64)
    given = [each.expect([batch], "a length").astype(INT64)[:, None] for each in lengths]
    blank, padding = (0, 0) if blank_label == "first" else (classes - 1, -1)
    if use_label_lengths:
        letters = given[-1]
    else:
        ended = g.CumSum(g.Equal(label, padding).astype(INT64), 1)
        letters = g.ReduceSum(g.Equal(ended, 0).astype(INT64), [1])

    # A path walks through the label with a blank around every letter.
    blanks = g.tensor(blank).broadcast_to(batch, label.shape[1] + 1)
    pairs = g.stack([blanks[:, 1:], g.Clip(label, 0, classes - 1)], 2)
    path = g.concat([pairs.reshape(batch, -1), blanks[:, :1]], 1)
    places = g.arange(path.shape[1])

    def behind(values: Value, by: int, fill: float) -> Value:
        padded = g.Pad(values, [0, by, 0, 0], fill, shape=(batch, path.shape[1] + by))
        return padded[:, : path.shape[1]]

    may_skip = ~g.Equal(path, behind(path, 2, -1)) & ~g.Equal(path, blank)
    scores = g.LogSoftmax(data, axis=2)

    def advance(time: Value, states: list[Value]) -> Step:
        (old,) = states
        skipping = g.Where(may_skip, behind(old, 2, _IMPOSSIBLE), _IMPOSSIBLE)
        arriving = g.stack([old, behind(old, 1, _IMPOSSIBLE), skipping], 2)
        emitted = g.GatherElements(g.Gather(scores, time), path, axis=1)
        new = g.ReduceLogSumExp(arriving, [2], keepdims=0) + emitted
        return Step([g.Where(time < given[0], new, old) if use_data_lengths else new])

    start = (places > 0).astype(data.dtype) * _IMPOSSIBLE
    (reached,), _ = loop(g, steps, advance, [start.broadcast_to(*path.shape)])
    complete = (places >= 2 * letters - 1) & (places <= 2 * letters)
    total = g.ReduceLogSumExp(g.Where(complete, reached, _IMPOSSIBLE), [1], keepdims=0)
    return g.Where(total < _IMPOSSIBLE / 2, 0, -total)  # MXNet's answer to a label too long


@lowering("_contrib_hawkesll", outputs=["output", "out_state"])
def hawkes_log_likelihood(
    g: Builder,
    background: Value,
    alpha: Value,
    beta: Value,
    state: Value,
    lags: Value,
    marks: Value,
    valid_length: Value,
    max_time: Value,
) -> list[Value]:
    batch, kinds = background.shape
    alpha, beta = alpha.expect([kinds], "alpha"), beta.expect([kinds], "beta")
    state = state.expect([batch, kinds], "the state")
    times = g.CumSum(lags.expect([batch, None], "lags"), 1)
    marks = marks.expect(times.shape, "marks").astype(INT64)
    length = valid_length.expect([batch], "valid_length")[:, None]

    def wait(memory: Value, duration: Value) -> tuple[Value, Value]:
        """What is left of the memory, and the intensity integrated meanwhile."""
        left = memory * g.Exp(-beta * duration)
        return left, background * duration + alpha * (memory - left)

    def observe(turn: Value, states: list[Value]) -> Step:
        total, memory, last = states
        now, mark = (g.Gather(each, turn[None], axis=1) for each in (times, marks))
        hit = g.Equal(mark, g.arange(kinds)) & (turn.astype(length.dtype) < length)
        left, exposure = wait(memory, now - last)
        gained = g.Log(background + alpha * beta * left) - exposure
        updated = (total + gained, left + 1, now)
        return Step([g.Where(hit, new, old) for new, old in zip(updated, states, strict=True)])

    zeros = g.full(state.shape, 0, state.dtype)
    (total, memory, last), _ = loop(g, times.shape[1], observe, [zeros, state, zeros])
    left, exposure = wait(memory, max_time.expect([batch], "max_time")[:, None] - last)
    return [g.ReduceSum(total - exposure, [1], keepdims=0), left]
