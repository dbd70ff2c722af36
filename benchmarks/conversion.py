"""Time and peak memory of the whole `symserve convert` command, its trial run included."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.tables import print_head, print_row
from tests.checkpoints import Sketch

ROUNDS = 3
#: Measures from a small parent, because a child's peak memory starts at that of its parent.
MEASURE = """import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def resnet50(s):
    def block(x, channels, filters, size, stride=1):
        return s.batch_norm(s.convolution(x, channels, filters, size, stride), filters)

    def relu(x):
        return s.add("Activation", x, act_type="relu")

    x = s.add(
        "Pooling", relu(block(s.variable(), 3, 64, 7, 2)), kernel=(3, 3), stride=(2, 2), pad=(1, 1)
    )
    channels = 64
    for width, units in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for unit in range(units):
            stride = 2 if unit == 0 and width > 64 else 1
            y = relu(block(relu(block(x, channels, width, 1, stride)), width, width, 3))
            shortcut = x if unit else block(x, channels, 4 * width, 1, stride)
            x, channels = (
                relu(s.add("elemwise_add", block(y, width, 4 * width, 1), shortcut)),
                4 * width,
            )
    s.dense(s.add("Pooling", x, global_pool=True, pool_type="avg"), channels, 1000)
    return "N,3,224,224"


def unrolled(nodes):
    """A recurrent cell written out step by step, which is how graphs get this large."""

    def draw(s):
        state = data = s.variable()
        weights = s.weight(16, 16), s.weight(16)
        while len(s.nodes) < nodes:
            gate = s.add("FullyConnected", state, *weights, num_hidden=16)
            update = s.add("elemwise_mul", s.add("Activation", gate, act_type="sigmoid"), state)
            state = s.add("Activation", s.add("elemwise_add", update, data), act_type="tanh")
        return "N,16"

    return draw


def seconds_and_megabytes(*arguments, cwd=None):
    """Of Python, run with these arguments."""
    command = [sys.executable, "-S", "-c", MEASURE, sys.executable, *arguments]
    seconds, kilobytes = map(float, subprocess.check_output(command, cwd=cwd).split())
    return seconds, kilobytes * 1024 / 1e6


def main(rounds=ROUNDS):
    print_head("Model", "Weights, MB", "Seconds", "Peak memory, MB")
    chains = {f"{nodes:,} nodes": unrolled(nodes) for nodes in (5, 5_000, 15_000, 50_000)}
    for name, draw in {"ResNet-50": resnet50, **chains}.items():
        sketch = Sketch()
        shape = draw(sketch)
        with tempfile.TemporaryDirectory() as folder:
            convert = "convert", sketch.save(Path(folder)), "--shape", f"data={shape}"
            runs = [
                seconds_and_megabytes("-m", "symserve", *convert, cwd=folder) for _ in range(rounds)
            ]
        seconds, peak = map(statistics.median, zip(*runs, strict=True))
        weights = sum(array.nbytes for array in sketch.weights.values()) / 1e6
        print_row(name, f"{weights:.0f}", f"{seconds:.2f}", f"{peak:.0f}")
