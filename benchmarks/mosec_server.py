"""mosec, serving an ONNX file to the same requests as Symserve. MODEL and BATCH configure it."""

import os
import warnings

import numpy as np
import onnxruntime
import orjson
from mosec import Server, Worker

BATCH = int(os.environ["BATCH"])
warnings.filterwarnings("ignore", "IPC data")


class Inference(Worker):
    def __init__(self):
        super().__init__()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(os.environ["MODEL"], options)

    def deserialize(self, data):
        # A worker sees no headers, so it finds the end of a binary request's JSON by itself.
        if b"binary_data_size" in data[:200]:
            end = data.index(b"}]}") + 3
            shape = orjson.loads(data[:end])["inputs"][0]["shape"]
            return np.frombuffer(data, np.float32, offset=end).reshape(shape), True
        tensor = orjson.loads(data)["inputs"][0]
        return np.array(tensor["data"], np.float32).reshape(tensor["shape"]), False

    def forward(self, data):
        if BATCH == 1:
            return self.session.run(None, {"x": data[0]})[0], data[1]
        (rows,) = self.session.run(None, {"x": np.concatenate([array for array, _ in data])})
        return [(rows[i : i + 1], binary) for i, (_, binary) in enumerate(data)]

    def serialize(self, data):
        array, binary = data
        output = {"name": "y", "datatype": "FP32", "shape": array.shape}
        output |= (
            {"parameters": {"binary_data_size": array.nbytes}}
            if binary
            else {"data": array.ravel()}
        )
        text = orjson.dumps(
            {"model_name": "model", "outputs": [output]}, option=orjson.OPT_SERIALIZE_NUMPY
        )
        return text + array.tobytes() if binary else text


if __name__ == "__main__":
    server = Server()
    server.append_worker(Inference, max_batch_size=BATCH, max_wait_time=int(BATCH > 1))
    server.run()
