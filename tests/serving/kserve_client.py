"""Run by the Python that has KServe: prints what its client makes of the server at a URL."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig


async def main(url):
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        seen = {
            "live": await client.is_server_live(url),
            "ready": await client.is_server_ready(url),
            "models": [await client.is_model_ready(url, name) for name in ("FP32", "absent")],
        }
        for binary in (False, True):
            tensor = InferInput("x", [2, 1], "FP32")
            tensor.set_data_from_numpy(np.float32([[1.5], [-2]]), binary_data=binary)
            request = InferRequest("FP32", [tensor], "7", parameters={"binary_data_output": binary})
            reply = await client.infer(url, request, "FP32")
            seen["binary" if binary else "json"] = [reply.id, reply.outputs[0].as_numpy().tolist()]
        try:
            await client.infer(url, request, "INT8")
        except Exception as error:
            seen["error"] = str(error)
    print(json.dumps(seen))


asyncio.run(main(sys.argv[1]))
