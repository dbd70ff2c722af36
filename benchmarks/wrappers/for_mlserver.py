import asyncio
import logging

import uvloop
from inference import BATCH, address, run
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Inference(MLModel):
    async def predict(self, request):
        y = run(NumpyCodec.decode_input(request.inputs[0]))
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", y)])


async def main(host, port):
    # gRPC cannot be turned off. It takes any free port of the same host.
    ports = {"host": host, "http_port": port, "grpc_port": 0, "metrics_endpoint": None}
    server = MLServer(Settings(debug=False, gzip_enabled=False, parallel_workers=0, **ports))
    batching = {"max_batch_size": BATCH, "max_batch_time": 0.001} if BATCH > 1 else {}
    await server.start([ModelSettings(name="model", implementation=Inference, **batching)])


if __name__ == "__main__":
    uvloop.install()
    logging.disable(logging.INFO)
    asyncio.run(main(*address()))
