"""What the CPU provider takes by default, and what it leaves."""

import os
import subprocess
import sys

import onnx
import pytest

import symserve
from tests.ops.random_networks import Sketch, needs_kernels

pytestmark = needs_kernels


def taken(model, **options):
    claims = symserve.Session(model, **options).claims
    return [[op for op, *_ in claim.nodes] for claim in claims]


def block(shape, kernel=(3, 3), **attributes):
    s = Sketch(0)
    x = s.input(shape)
    pads = [kernel[0] // 2] * 4
    inner = s.add("Relu", [s.conv(x, shape[1], kernel, pads=pads, **attributes)])
    return s.model([s.conv(inner, shape[1], (1, 1))], free=[0])


def test_a_region_takes_in_the_neighbours_of_its_3x3_convolutions():
    assert taken(block((1, 64, 28, 28))) == [["Conv", "Relu", "Conv"]]


@pytest.mark.parametrize(
    "model",
    [
        block((1, 64, 28, 28), (1, 1)),
        block((1, 64, 28, 28), strides=[2, 2]),
        block((1, 64, 1, 1)),
        block((1, 4, 28, 28)),
    ],
    ids=["1x1", "strided", "one pixel", "few channels"],
)
def test_where_winograd_saves_nothing_onnxruntime_keeps_the_layers(model):
    assert taken(model) == []


def test_the_switch():
    assert taken(block((1, 64, 28, 28)), accelerate=False) == []


@pytest.mark.parametrize(
    ("ops", "expected"),
    [
        ("Tanh Abs Sigmoid", [["Tanh", "Abs", "Sigmoid"]]),
        ("Tanh Abs Sin Sigmoid", []),
        ("Tanh Abs Sigmoid Erf", []),
    ],
)
def test_chains(ops, expected):
    s = Sketch(0)
    x = s.input((1, 8))
    for op in ops.split():
        x = s.add(op, [x])
    assert taken(s.model([x])) == expected


@pytest.mark.parametrize(("steps", "is_fused"), [(100, True), (1100, False)])
def test_an_unrolled_network_is_fused_step_by_step_unless_it_is_huge(steps, is_fused):
    s = Sketch(0)
    x = cell = s.input((1, 16))
    for _ in range(steps):
        x = s.add("Sin", [x])
        cell = s.add("Mul", [s.add("Sigmoid", [x]), cell])
        x = s.add("Tanh", [cell])
    assert taken(s.model([x])) == [["Sigmoid", "Mul", "Tanh"]] * steps * is_fused


def test_kernels_are_cached_and_a_damaged_or_unwritable_cache_does_no_harm(tmp_path):
    s = Sketch(0)
    onnx.save(
        s.model([s.add("Neg", [s.add("Abs", [s.add("Sqrt", [s.input((1,))])])])]), tmp_path / "m"
    )
    script = (
        "import sys, symserve; print(*symserve.Session(sys.argv[1]).run({'in0': [9]}).values())"
    )

    def run(cache):
        environment = os.environ | {"SYMSERVE_CACHE_DIR": str(cache)}
        command = [sys.executable, "-c", script, tmp_path / "m"]
        assert subprocess.check_output(command, env=environment, text=True) == "[-3.]\n"
        return {file: file.stat().st_mtime_ns for file in (cache / "kernels").glob("*")}

    written = run(tmp_path)
    assert written
    assert run(tmp_path) == written
    for file in written:
        file.write_bytes(file.read_bytes()[:-100])
    assert run(tmp_path).items().isdisjoint(written.items())
    assert not run(tmp_path / "m" / "under a file")
