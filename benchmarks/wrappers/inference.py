"""What the peers' wrappers share. They run in the peers' environments, and read MODEL and BATCH."""

import argparse
import os

import numpy as np
import onnxruntime
import orjson

BATCH = int(os.environ["BATCH"])
_options = onnxruntime.SessionOptions()
_options.intra_op_num_threads = 1
_session = onnxruntime.InferenceSession(os.environ["MODEL"], _options)


def address():
    parser = argparse.ArgumentParser()
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", required=True, type=int)
    arguments, _ = parser.parse_known_args()
    return arguments.host, arguments.port


def run(x):
    return _session.run(None, {"x": x})[0]


def run_together(arrays):
    """For requests of one row each, or a lone request."""
    return [run(arrays[0])] if len(arrays) == 1 else run(np.concatenate(arrays))[:, None]


def decode(data):
    """For a server that speaks no protocol: the input, and whether it came as binary."""
    # A mosec worker sees no headers, so it finds the end of a binary request's JSON by itself.
    if b"binary_data_size" in data[:200]:
        end = data.index(b"}]}") + 3
        shape = orjson.loads(data[:end])["inputs"][0]["shape"]
        return np.frombuffer(data, np.float32, offset=end).reshape(shape), True
    tensor = orjson.loads(data)["inputs"][0]
    return np.array(tensor["data"], np.float32).reshape(tensor["shape"]), False


def answer(requests):
    arrays, binary = zip(*requests, strict=True)
    return list(zip(run_together(arrays), binary, strict=True))


def encode(array, binary):
    output = {"name": "y", "datatype": "FP32", "shape": array.shape}
    output |= (
        {"parameters": {"binary_data_size": array.nbytes}} if binary else {"data": array.ravel()}
    )
    text = orjson.dumps(
        {"model_name": "model", "outputs": [output]}, option=orjson.OPT_SERIALIZE_NUMPY
    )
    return text + array.tobytes() if binary else text
