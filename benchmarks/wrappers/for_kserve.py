import asyncio
import logging
import warnings

import uvicorn
import uvloop
from inference import address, run
from kserve import InferOutput, InferResponse, Model, ModelServer

HOST, PORT = address()


class Config(uvicorn.Config):
    """KServe has no setting for the host, and would listen on every interface."""

    def __init__(self, app, **options):
        super().__init__(app, **options | {"host": HOST, "access_log": False})


class Inference(Model):
    async def predict(self, request, headers=None):
        y = run(request.inputs[0].as_numpy())
        output = InferOutput("y", list(y.shape), "FP32", y)
        return InferResponse(
            request.id or "", self.name, [output], use_binary_outputs=request.use_binary_outputs
        )


if __name__ == "__main__":
    uvicorn.Config = Config
    uvloop.install()
    asyncio.set_event_loop(asyncio.new_event_loop())
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    model = Inference("model")
    model.ready = True
    ModelServer(http_port=PORT, enable_grpc=False, enable_latency_logging=False).start([model])
