"""Which batches are sampled, what that may cost, and what is kept."""

import gc
import logging
import math
import threading
import weakref

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import symserve
from symserve.monitor_settings import MonitorSettings
from symserve.runtime.monitoring import sampler as sampling
from symserve.runtime.monitoring.probe import Probe
from symserve.runtime.monitoring.sampler import Budget, Sampler
from tests.support import SLOW, model, wait_until

LOG = "(float[N, C] x) => (float[N, C] y) { twice = Add(x, x) log = Log(twice) y = Neg(log) }"


@pytest.fixture(autouse=True)
def no_other_models(monkeypatch):
    monkeypatch.setattr(sampling, "_shared", sampling._Shared())


class Served:
    def __init__(self, source=None, **settings):
        self.session = symserve.Session(source or model(LOG), threads=1)
        self.sampler = Sampler("m", self.session, MonitorSettings(**settings), by_rows=True)

    def send(self, x):
        feed = {"x": np.asarray(x, "f4")}
        self.sampler.observe(feed, ["y"], self.session.execute(feed, ["y"]))

    def findings(self):
        sampling._shared.worker.submit(int).result()
        return self.sampler.findings


@given(st.lists(st.tuples(st.floats(0, 100), st.floats(0, 3)), max_size=50), st.floats(0, 2))
def test_a_budget_is_overdrawn_by_one_sample_at_most(arrivals, reserve):
    budget, now, spent = Budget(0.01, reserve), 0, 0
    for pause, cost in arrivals:
        now += pause
        if now >= budget.open_from:
            assert spent <= reserve + 0.01 * now + 1e-9
            budget.charge(now, now := now + cost)
            spent += cost


def test_building_the_tapped_session_is_charged_and_happens_off_the_callers_thread(monkeypatch):
    clock, threads, build = [0], [], Probe.__init__

    def slow_build(*arguments):
        threads.append(threading.current_thread())
        clock[0] += 2
        build(*arguments)

    monkeypatch.setattr(sampling, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(Probe, "__init__", slow_build)
    served = Served()
    assert not threads
    for clock[0], samples in ((0, 1), (199, 1), (201, 2)):
        served.send([[1]])
        assert served.findings().samples == samples
    assert served.sampler.seconds == 2
    assert threads != [threading.current_thread()]


def test_models_in_use_share_one_budget_and_one_thread(monkeypatch):
    clock, threads, read = [0], set(), Probe.read

    def slow_read(*arguments):
        clock[0] += 1
        threads.add(threading.current_thread())
        return read(*arguments)

    monkeypatch.setattr(sampling, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(Probe, "read", slow_read)
    models = [Served() for _ in range(4)]
    models[0].send([[1]])
    models[0].findings()
    models[0].sampler.close()
    for clock[0] in range(100, 3100, 50):
        for served in models[1:]:
            served.send([[1]])
            served.findings()
    # Routine samples get 1% of 3,000 s, and each model may be one sample ahead.
    assert 27 <= sum(served.sampler.seconds for served in models[1:]) <= 33
    assert len(threads) == 1


def test_an_interval_samples_every_nth_batch_whole():
    served = Served(interval=3)
    for batch in range(8):
        served.send([[3 * batch + 3], [1]])
    findings = served.findings()
    assert findings.samples == 3
    assert findings.statistics["twice"]["mean"] == pytest.approx(22)
    assert (findings.nonfinite, findings.faults) == (dict.fromkeys(findings.statistics, 0), {})


@pytest.mark.parametrize("settings", [{"budget": 1e-9}, {"interval": 1000}])
def test_a_faulty_reply_is_sampled_out_of_turn(settings, caplog):
    served = Served(**settings)
    served.send([[1]])
    served.findings()
    served.send([[1]])
    x = np.ones((9, 1 << 16))  # more rows than a sample takes
    x[7, 5] = -1
    served.send(x)
    findings = served.findings()
    assert findings.samples == 2
    assert findings.nonfinite == {"x": 0, "twice": 0, "log": 1, "y": 1}
    assert (list(findings.faults), served.sampler.nonfinite_batches) == (["log"], 1)
    assert "first in 'log'" in caplog.text


def test_a_sample_of_a_few_values_is_shown_only_among_others(monkeypatch):
    monkeypatch.setattr(Budget, "charge", lambda budget, *_: setattr(budget, "open_from", 0))
    served, means = Served(), []
    for row in ([1], [2], [3, 4], [10], [4711], [1, 2, 3, 4, 5]):
        served.send([row])
        means.append(served.findings().statistics["x"].get("mean"))
    assert means == pytest.approx([None, None, None, 4, 4, 3])


def test_a_storm_of_faults_keeps_to_the_budget(monkeypatch):
    monkeypatch.setattr(sampling, "FAULT_RESERVE_SECONDS", 0)
    served = Served(budget=1e-9)
    for _ in range(50):
        served.send([[-1]])
        served.findings()
    assert (served.findings().samples, served.sampler.nonfinite_batches) == (2, 50)


def test_waiting_samples_are_bounded_and_then_forgotten(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_WAITING_SAMPLES", 3)
    go, held, read = threading.Event(), [], Probe.read

    def held_up(probe, feed, reply, options):
        held.extend(map(weakref.ref, (feed["x"], reply["y"])))
        go.wait()
        return read(probe, feed, reply, options)

    monkeypatch.setattr(Probe, "read", held_up)
    served = Served(interval=1)
    for _ in range(10):
        served.send([[1]])
    go.set()
    assert (served.findings().samples, served.sampler.missed) == (3, 7)
    assert [each() for each in held] == [None] * 6


def test_a_failure_is_logged_once_without_the_requests_values(monkeypatch, caplog):
    monkeypatch.setattr(Probe, "read", lambda probe, feed, *_: int(str(feed)))
    served = Served(interval=1)
    for _ in range(3):
        served.send([[4711]])
    assert (served.findings().samples, served.sampler.missed) == (0, 3)
    assert caplog.messages == ["'m': the monitor failed on a sample (ValueError)"]


@pytest.mark.parametrize("cause", ["max_weight_bytes", "has changed"])
def test_without_a_second_copy_the_ends_are_still_watched(cause, tmp_path, caplog):
    onnx.save(model(LOG), path := tmp_path / "log.onnx")
    served = Served(path, **({cause: 10} if cause == "max_weight_bytes" else {}))
    if cause == "has changed":
        path.write_bytes(path.read_bytes()[:20])
    served.send([[-1, *[math.e / 2] * 5]])
    findings = served.findings()
    assert findings.nonfinite == {"x": 0, "y": 1}
    assert findings.statistics["y"]["max"] == pytest.approx(-1)
    assert cause in caplog.text


def test_the_cap_is_logged(caplog):
    caplog.set_level(logging.INFO, "symserve")
    served = Served(max_tensors=3)
    served.send([[1]])
    assert len(served.findings().statistics) == 3
    assert "3 of 4 tensors" in caplog.text


def test_closing_ends_a_long_sample_and_frees_the_model():
    session = symserve.Session(model(SLOW), threads=1)
    sampler = Sampler("m", session, MonitorSettings(), by_rows=False)
    feed, reply = {"turns": np.array([1 << 60])}, [np.zeros(1, "f4")]
    gc.disable()
    try:
        sampler.observe(feed, ["y"], reply)
        wait_until(lambda sampler=sampler: sampler._probe)
        sampler.close()
        sampler.observe(feed, ["y"], [np.full(1, math.nan)])
        gone = weakref.ref(session)
        del session, sampler
        wait_until(lambda: gone() is None)
    finally:
        gc.enable()


@pytest.mark.parametrize("wrong", [{"interval": 0}, {"budget": 0}, {"pattern": "("}])
def test_wrong_settings(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        MonitorSettings(**wrong)
