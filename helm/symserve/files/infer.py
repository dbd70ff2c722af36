"""`helm test`: run an inference on every model. Takes the address, and requests by model name."""

import json
import math
import os
import sys
import urllib.error
import urllib.parse
import urllib.request

#: For a free axis after the first: enough to outlast the strides of an image model.
FREE_SIZE = 64

address, requests = sys.argv[1], json.loads(sys.argv[2])
lines = map(str.strip, os.environ.get("KEYS", "").lstrip("\ufeff").splitlines())
key = next((line for line in lines if line and not line.startswith("#")), None)
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def call(path, body=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    data = None if body is None else json.dumps(body).encode()
    try:
        with opener.open(urllib.request.Request(address + path, data, headers), timeout=120) as r:
            return json.load(r)
    except urllib.error.HTTPError as error:
        sys.exit(f"{path}: {error.code} {error.read().decode(errors='replace')}")
    except OSError as error:
        sys.exit(f"{address}: {error}")


def zeros(tensor):
    shape = [n if n >= 0 else FREE_SIZE if axis else 1 for axis, n in enumerate(tensor["shape"])]
    zero = {"BOOL": False, "BYTES": ""}.get(tensor["datatype"], 0)
    return tensor | {"shape": shape, "data": [zero] * math.prod(shape)}


names = {model["name"] for model in call("/v2/repository/index", {})} | set(requests)
if not names:
    sys.exit("the server has no model")
for name in sorted(names):
    path = f"/v2/models/{urllib.parse.quote(name, safe='')}"
    request = requests.get(name) or {"inputs": [zeros(tensor) for tensor in call(path)["inputs"]]}
    outputs = call(f"{path}/infer", request)["outputs"]
    print(f"{name}:", ", ".join(f"{output['name']} {output['shape']}" for output in outputs))
