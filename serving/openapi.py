"""The OpenAPI document of the routes in routes.py."""

from collections.abc import Sequence
from typing import Any

import symserve
from symserve.serving.datatypes import DATATYPES

_Json = dict[str, Any]

_TEXT, _FLAG, _INTEGER = {"type": "string"}, {"type": "boolean"}, {"type": "integer"}
_SIZE = {"type": "integer", "minimum": 0}
_FILE = {"type": "string", "format": "binary"}
_DATATYPE = {"type": "string", "enum": list(DATATYPES.values())}
_BYTES = "application/octet-stream"
_MEANINGS = {
    400: "The request is not valid, or does not suit the model",
    401: "The key is missing or wrong",
    403: "Model control is off",
    404: "There is no such model or version",
    406: "The reply cannot take the form that Accept asks for",
    408: "The request came too slowly",
    413: "The request is over a limit",
    415: "The body's type or encoding is not understood",
    429: "The server is full; see Retry-After",
    431: "The headers are too large",
    503: "Not ready, or the request waited too long",
}
_ANY_ROUTE, _ANY_MODEL = (400, 401, 408, 413, 429, 431), (404, 503)


def _object(required: _Json, **optional: _Json) -> _Json:
    return {"type": "object", "required": list(required), "properties": required | optional}


def _list(item: _Json) -> _Json:
    return {"type": "array", "items": item}


def _ref(name: str) -> _Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _schemas() -> _Json:
    tensor = {"name": _TEXT, "datatype": _DATATYPE, "shape": _list(_SIZE)}
    data = _list({"type": ["number", "string", "boolean", "array"]})
    about = 'Flat, or nested as the shape says. "NaN", "Infinity" and "-Infinity" are strings.'
    ends = _list(_object(tensor | {"shape": _list(_INTEGER)}))
    configured = _list(_object({"name": _TEXT, "data_type": _TEXT, "dims": _list(_INTEGER)}))
    wanted = _object({}, binary_data=_FLAG, classification=_SIZE)
    duration = _object({"count": _SIZE, "ns": _SIZE})
    statistics = {
        "name": _TEXT,
        "version": _TEXT,
        **dict.fromkeys(["last_inference", "inference_count", "execution_count"], _SIZE),
        "inference_stats": {"type": "object", "additionalProperties": duration},
        "batch_stats": _list(_object({"batch_size": _SIZE, "compute_infer": duration})),
    }
    return {
        "Error": _object({"error": _TEXT}),
        "DropInError": _object({"code": _INTEGER, "type": _TEXT, "message": _TEXT}),
        "Health": _object({"live": _FLAG, "ready": _FLAG}),
        "Ping": _object({"status": {"type": "string", "enum": ["Healthy", "Unhealthy"]}}),
        "Server": _object({"name": _TEXT, "version": _TEXT, "extensions": _list(_TEXT)}),
        "Model": _object(
            {"name": _TEXT, "platform": _TEXT, "inputs": ends, "outputs": ends},
            versions=_list(_TEXT),
        ),
        "ModelReady": _object({"name": _TEXT, "ready": _FLAG}),
        "Configuration": _object(
            {"name": _TEXT, "max_batch_size": _SIZE, "input": configured, "output": configured}
        ),
        "Statistics": _object({"model_stats": _list(_object(statistics))}),
        "Index": _list(_object(dict.fromkeys(["name", "version", "state", "reason"], _TEXT))),
        "Tensor": _object(
            tensor,
            data=data | {"description": about},
            parameters=_object({}, binary_data_size=_SIZE),
        ),
        "InferenceRequest": _object(
            {"inputs": _list(_ref("Tensor"))},
            outputs=_list(_object({"name": _TEXT}, parameters=wanted)),
            id=_TEXT,
            parameters=_object({}, binary_data_output=_FLAG),
        ),
        "InferenceReply": _object(
            {"model_name": _TEXT, "model_version": _TEXT, "outputs": _list(_ref("Tensor"))},
            id=_TEXT,
        ),
    }


def _json(schema: _Json | str) -> _Json:
    return {"application/json": _ref(schema) if isinstance(schema, str) else schema}


def _operation(
    summary: str,
    reply: _Json,
    errors: Sequence[int] = (),
    body: _Json | None = None,
    error: str = "Error",
    **more: object,
) -> _Json:
    """`reply` and `body` give a schema for each media type."""

    def content(schemas: _Json) -> _Json:
        return {"content": {kind: {"schema": schema} for kind, schema in schemas.items()}}

    replies = {"200": {"description": summary, **content(reply)}}
    for status in sorted({*_ANY_ROUTE, *errors}):
        replies[str(status)] = {"description": _MEANINGS[status], **content(_json(error))}
    sent = {"requestBody": content(body)} if body else {}
    return {"summary": summary, **sent, "responses": replies, **more}


def _parameter(name: str, place: str, examples: Sequence[str] = ()) -> _Json:
    named = {"examples": {text: {"value": text} for text in examples}} if examples else {}
    return {"name": name, "in": place, "required": place == "path", "schema": _TEXT, **named}


def _open_inference() -> dict[str, _Json]:
    infer = _operation(
        "Run the model",
        _json("InferenceReply") | {_BYTES: _FILE},
        (*_ANY_MODEL, 415),
        _json("InferenceRequest") | {_BYTES: _FILE},
        parameters=[_parameter("Inference-Header-Content-Length", "header") | {"schema": _SIZE}],
    )
    paths: dict[str, _Json] = {}
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        for end, summary, schema in [
            ("", "The model's inputs and outputs", "Model"),
            ("/ready", "Whether the model is ready", "ModelReady"),
            ("/config", "The model in the form of Triton's configuration", "Configuration"),
            ("/stats", "The model's counts and times", "Statistics"),
        ]:
            paths[model + end] = {"get": _operation(summary, _json(schema), _ANY_MODEL)}
        paths[f"{model}/infer"] = {"post": infer}
    for verb in ("load", "unload"):
        control = _operation(f"{verb.title()} the model", _json(_object({})), (403, 404))
        paths[f"/v2/repository/models/{{name}}/{verb}"] = {"post": control}
    for word, errors in (("live", ()), ("ready", (503,))):
        health = _operation(f"Whether the server is {word}", _json("Health"), errors, security=[])
        paths[f"/v2/health/{word}"] = {"get": health}
    index = _operation("Every model's state", _json("Index"), (), _json(_object({}, ready=_FLAG)))
    return paths | {
        "/v2": {"get": _operation("The server's version and extensions", _json("Server"))},
        "/v2/models/stats": {"get": _operation("Counts and times", _json("Statistics"))},
        "/v2/repository/index": {"post": index},
    }


def _drop_in(names: Sequence[str]) -> dict[str, _Json]:
    tensors = {"application/x-npy": _FILE, "text/csv": _TEXT}
    body = (
        _json({"type": ["array", "object"]}) | tensors | {"image/jpeg": _FILE, "image/png": _FILE}
    )
    body["multipart/form-data"] = _object({}, data=_FILE)
    reply = _json({}) | tensors | {"application/jsonlines": _TEXT}
    summary, errors = "Labels, boxes or tensors for an image or tensors", (*_ANY_MODEL, 406, 415)
    predict = _operation(summary, reply, errors, body, "DropInError")
    invoke = predict | {"parameters": [_parameter("model_name", "query", names)]}
    ping = _operation("Whether the server is ready", _json("Ping"), security=[])
    ping["responses"]["503"] = ping["responses"]["200"] | {"description": "Not ready"}
    named = ("/predictions/{name}", "/models/{name}/invoke", "/{name}/predict")
    return {
        "/ping": {"get": ping, "post": ping},
        "/invocations": {"post": invoke, "put": invoke},
        **{path: {"post": predict, "put": predict} for path in named},
    }


def document(names: Sequence[str], needs_key: bool) -> _Json:
    """The served models' `names` become its examples."""
    metrics = {"text/plain": _TEXT, "application/openmetrics-text": _TEXT}
    paths = _open_inference() | _drop_in(names)
    paths["/metrics"] = {"get": _operation("Prometheus metrics", metrics, security=[])}
    paths["/openapi.json"] = {"get": _operation("This document", _json(_object({})))}
    for path, item in paths.items():
        variables = (("name", names), ("version", ["1"]))
        item["parameters"] = [_parameter(n, "path", e) for n, e in variables if f"{{{n}}}" in path]
    return {
        "openapi": "3.1.0",
        "info": {"title": "Symserve", "version": symserve.__version__},
        "paths": paths,
        "security": [{"key": []}] if needs_key else [],
        "components": {
            "schemas": _schemas(),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
