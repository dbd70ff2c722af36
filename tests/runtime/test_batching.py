import asyncio
import threading
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from symserve import InputError, Session
from symserve.errors import OverloadError, UnavailableError
from symserve.limits import Limits
from symserve.runtime import batching
from symserve.runtime.batching import Batcher, Job
from symserve.runtime.rows import examine
from tests.support import SLOW, model

TABLE = [10, 20, 30]
LOOKUP = """(int64[N, T] x, float[M, 1] offset) => (float[N, T] y, int64[N, T] negated)
    <float[3] table = {10, 20, 30}> { t = Gather(table, x) y = Add(t, offset) negated = Neg(x) }"""


class Waiter(Job):
    def __init__(self, inputs, outputs=("y",), abandoned=False):
        self.inputs, self.outputs, self.abandoned = inputs, outputs, abandoned
        self.outcomes = []

    def is_abandoned(self):
        return self.abandoned

    def drop(self):
        self.outcomes.append("dropped")

    def finish(self, outcome):
        self.outcomes.append(outcome)


@cache
def loaded(text):
    session = Session(model(text), threads=1)
    return session, examine(session)


def run_all(batcher, *waves):
    async def submit():
        for jobs in waves:
            for job in jobs:
                batcher.submit(job)
            async with asyncio.timeout(30):
                while not all(job.outcomes for job in jobs):
                    await asyncio.sleep(0)

    asyncio.run(submit())
    batcher.close()


def lookup(indices, offsets=None, **options):
    x = np.array(indices, np.int64)
    offset = np.zeros((len(x), 1)) if offsets is None else offsets
    return Waiter({"x": x, "offset": np.float32(offset)}, **options)


@st.composite
def requests(draw):
    rows, width = draw(st.sampled_from([0, 1, 1, 1, 2, 5, 70])), draw(st.integers(1, 2))
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    return lookup(
        random.integers(0, draw(st.sampled_from([3, 3, 3, 5])), (rows, width)),
        random.integers(0, 9, (draw(st.sampled_from([rows, rows, 1])), 1)),
        outputs=draw(st.sampled_from([("y",), ("y",), ("negated", "y")])),
        abandoned=draw(st.sampled_from([False] * 5 + [True])),
    )


@given(st.lists(st.lists(requests(), max_size=20), max_size=3))
def test_every_request_gets_what_it_would_get_alone(waves):
    run_all(Batcher(*loaded(LOOKUP)), *waves)
    for job in (job for jobs in waves for job in jobs):
        (outcome,) = job.outcomes
        x = job.inputs["x"]
        if job.abandoned:
            assert outcome == "dropped"
        elif (x >= len(TABLE)).any():
            assert isinstance(outcome, InputError)
        else:
            expected = {"y": np.take(TABLE, x) + job.inputs["offset"], "negated": -x}
            assert [a.tolist() for a in outcome] == [expected[n].tolist() for n in job.outputs]


def test_what_is_queued_runs_together_up_to_the_limit():
    batcher = Batcher(*loaded(LOOKUP))
    run_all(batcher, [lookup([[1]]) for _ in range(batching.MAX_BATCH_ROWS + 1)])
    assert batcher.statistics.batch_size.count == 2


def test_a_model_that_mixes_rows_takes_one_request_a_run():
    batcher = Batcher(*loaded("(float[N] x) => (float[N] y) { y = Softmax(x) }"))
    jobs = [Waiter({"x": np.float32([value])}) for value in range(5)]
    run_all(batcher, jobs)
    assert [job.outcomes[0][0].item() for job in jobs] == [1] * 5


def test_a_full_queue_refuses():
    with pytest.raises(OverloadError):
        run_all(Batcher(*loaded(LOOKUP), Limits(queue_length=3)), [lookup([[1]]) for _ in range(4)])


def test_the_observer_sees_each_run_that_succeeds():
    batcher, seen = Batcher(*loaded(LOOKUP)), []
    batcher.observer = lambda feed, names, results: seen.append((names, results[0].tolist()))
    run_all(batcher, [lookup([[0]]), lookup([[1]])], [lookup([[9]]), lookup([[2]])])
    assert seen == [(("y",), [[10], [20]]), (("y",), [[30]])]
    assert batcher.statistics.rows == 3


def test_a_closed_batcher_still_answers():
    batcher, jobs = Batcher(*loaded(SLOW)), [Waiter({"turns": np.array([0])}) for _ in range(2)]
    for job in jobs:
        run_all(batcher, [job])
        assert job.outcomes[0][0].tolist() == [1]


def test_a_thread_that_cannot_start_fails_one_batch_and_not_the_model():
    batcher, first, second = Batcher(*loaded(LOOKUP)), lookup([[0]]), lookup([[1]])
    with patch.object(threading.Thread, "start", side_effect=RuntimeError):
        run_all(batcher, [first])
    run_all(batcher, [second])
    assert list(map(type, first.outcomes)) == [UnavailableError]
    assert second.outcomes[0][0].item() == 20


def threads_used(text, jobs, monkeypatch):
    monkeypatch.setattr(batching, "INLINE_SECONDS", 60)
    session, behaviour = loaded(text)
    on_loop, execute = [], session.execute

    def spy(*arguments):
        on_loop.append(threading.current_thread() is threading.main_thread())
        return execute(*arguments)

    monkeypatch.setattr(session, "execute", spy)
    run_all(Batcher(session, behaviour), *([job] for job in jobs))
    return on_loop


def test_only_shapes_seen_to_be_quick_run_on_the_event_loop(monkeypatch):
    jobs = [lookup(np.zeros(shape)) for shape in [(2, 1), (2, 1), (1, 1), (3, 1), (1, 2)]]
    assert threads_used(LOOKUP, jobs, monkeypatch) == [False, True, True, False, False]


def test_a_model_whose_time_depends_on_values_never_does(monkeypatch):
    jobs = [Waiter({"turns": np.array([1])}) for _ in range(3)]
    assert threads_used(SLOW, jobs, monkeypatch) == [False] * 3


@pytest.mark.parametrize("company", [1, 3])
def test_the_model_is_never_fed_an_unaligned_tensor(company, monkeypatch):
    session, behaviour = loaded(LOOKUP)
    fed, execute = [], session.execute
    monkeypatch.setattr(session, "execute", lambda x, y: fed.extend(x.values()) or execute(x, y))
    jobs = [lookup([[index]]) for index in range(company)]
    for job in jobs:
        job.inputs["x"] = np.ndarray((1, 1), np.int64, b"\0" + job.inputs["x"].tobytes(), 1)
        assert not job.inputs["x"].flags.aligned
    run_all(Batcher(session, behaviour), jobs)
    assert [job.outcomes[0][0].item() for job in jobs] == TABLE[:company]
    assert [array.flags.aligned for array in fed] == [True, True]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_lone_requests_run_at_once_and_company_is_still_noticed(monkeypatch):
    monkeypatch.setattr(batching, "INLINE_SECONDS", 60)
    batcher, at_once = Batcher(*loaded(LOOKUP)), []
    for wave in [1, 1, 1, 30, 30]:
        jobs = [lookup([[index % 3]]) for index in range(wave)]
        for job in jobs:
            batcher.submit(job)
        at_once.append(sum(len(job.outcomes) for job in jobs))
        while batcher.busy:
            await asyncio.sleep(0)
        assert [job.outcomes[0][0].item() for job in jobs] == (TABLE * 10)[:wave]
    assert at_once == [0, 0, 1, batching._LONE_RUNS - 1, 0]
    batcher.close()
