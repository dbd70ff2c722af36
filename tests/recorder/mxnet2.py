"""Record the products and fused layers that only MXNet 2 has. Needs mxnet==2.0.0b1.

python -m tests.recorder.mxnet2        writes tests/recorded/mxnet2.zip
"""

import tempfile
import zipfile
from functools import partial
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import gluon, npx
from mxnet.gluon import nn

from tests.recorder.recording import Recording, write_case

npx.set_np()
mx.random.seed(2)
rng = np.random.default_rng(2)


class Network(gluon.HybridBlock):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.HybridSequential()
        self.layers.add(*layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def noise(*shapes):
    return [mx.np.array(rng.uniform(-1, 1, shape)) for shape in shapes]


def sliding_window(query, key, value, dilation, length, **window):
    score = npx.sldwin_atten_score(query, key, dilation, **window)
    mask = npx.sldwin_atten_mask_like(score, dilation, length, **window)
    return score, mask, npx.sldwin_atten_context(score, value, dilation, **window)


def residual(conv, norm, second, pool, hidden, last, x):
    y = npx.activation(norm(conv(x)), "relu")
    return last(hidden(pool(npx.activation(second(y) + y, "relu"))))


def attention(project, x):
    parts = mx.np.split(project(x), 3, axis=-1)
    query, key, value = (mx.np.swapaxes(npx.reshape(p, (-2, -2, 2, -1)), 1, 2) for p in parts)
    context = npx.batch_dot(npx.softmax(npx.batch_dot(query, key, transpose_b=True)), value)
    return npx.reshape(mx.np.transpose(context, (0, 2, 1, 3)), (-2, -2, -1))


def fused(network, inputs):
    network.optimize_for(*inputs, backend="ONEDNN")
    return network


def quantized(network, inputs):
    samples = gluon.data.DataLoader(gluon.data.ArrayDataset(*inputs), batch_size=len(inputs[0]))
    return mx.contrib.quantization.quantize_net(
        network, calib_mode="naive", calib_data=samples, quantize_mode="full", num_calib_batches=1
    )


def record(network, inputs, rewrite=None):
    network.initialize(mx.init.Normal(0.3))
    network.hybridize()
    network(*inputs)
    network = rewrite(network, inputs) if rewrite else network
    results = network(*inputs)
    results = results if isinstance(results, list | tuple) else [results]
    with tempfile.TemporaryDirectory() as folder:
        symbol, _ = network.export(f"{folder}/model")
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        outputs = mx.sym.load(symbol).list_outputs()
    names = ["data"] if len(inputs) == 1 else [f"data{i}" for i in range(len(inputs))]
    arrays = {name: x.asnumpy() for name, x in zip(names, inputs, strict=True)}
    return Recording(files, arrays, [result.asnumpy() for result in results], outputs)


def recordings():
    yield "kron", record(Network(mx.np.kron), noise((2, 3), (2, 2, 4)))
    yield "dot", record(Network(mx.np.dot), noise((2, 3), (4, 3, 2)))
    yield "cross", record(Network(partial(mx.np.cross, axisa=0, axisc=0)), noise((3, 4), (4, 2)))
    yield "cross_in_a_plane", record(Network(mx.np.cross), noise((4, 2), (2,)))
    yield "qr_tall", record(Network(mx.np.linalg.qr), noise((2, 5, 3)))
    yield "qr_wide", record(Network(mx.np.linalg.qr), noise((2, 4)))
    integers = [mx.np.array(values, "int32") for values in ((1, 2), (7, 4))]
    for name, symmetric in (("symmetric", True), ("causal", False)):
        network = Network(partial(sliding_window, w=2, symmetric=symmetric))
        tensors = noise((2, 7, 2, 3), (2, 7, 2, 3), (2, 7, 2, 4))
        yield f"{name}_window", record(network, [*tensors, *integers])
    for rewrite in (fused, quantized):
        layers = (nn.Conv2D(4, 3, padding=1), nn.BatchNorm(), nn.Conv2D(4, 3, padding=1))
        head = (nn.GlobalAvgPool2D(), nn.Dense(5, "relu"), nn.Dense(3))
        for name, network, shapes in (
            ("residual", Network(residual, *layers, *head), [(2, 4, 5, 5)]),
            ("attention", Network(attention, nn.Dense(24, flatten=False)), [(2, 3, 5)]),
            (
                "batch_dot",
                Network(partial(npx.batch_dot, transpose_b=True)),
                [(2, 3, 4), (2, 5, 4)],
            ),
        ):
            yield f"{rewrite.__name__}_{name}", record(network, noise(*shapes), rewrite)


with zipfile.ZipFile(Path(__file__).parents[1] / "recorded/mxnet2.zip", "w") as archive:
    for name, recording in recordings():
        write_case(archive, name, name, recording)
