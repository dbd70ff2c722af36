"""The SDK's own serializers and deserializers, against the server at the given URL."""

import sys
import urllib.request

import numpy as np
from sagemaker import base_deserializers as deserializers
from sagemaker import base_serializers as serializers


def predict(name, data, serializer, deserializer):
    body = serializer.serialize(data)
    request = urllib.request.Request(
        f"{sys.argv[1]}/invocations?model_name={name}",
        body.encode() if isinstance(body, str) else body,
        {"Content-Type": serializer.CONTENT_TYPE, "Accept": ", ".join(deserializer.ACCEPT)},
    )
    reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
    return deserializer.deserialize(reply, reply.headers["Content-Type"])


x, as_json = np.arange(8.0).reshape(2, 2, 2) / 4, deserializers.JSONDeserializer()
for writer in (serializers.JSONSerializer, serializers.NumpySerializer, serializers.CSVSerializer):
    for reader in (as_json, deserializers.NumpyDeserializer(), deserializers.CSVDeserializer()):
        y = np.array(predict("double", x, writer(), reader), float)
        np.testing.assert_array_equal(y.reshape(x.shape), 2 * x)
image = serializers.IdentitySerializer("application/x-image")
assert predict("unlabelled", sys.stdin.buffer.read(), image, as_json) == [1, 2, 3]
