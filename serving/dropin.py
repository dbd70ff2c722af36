"""The routes and replies of Multi Model Server and SageMaker."""

import io
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from http import HTTPStatus
from typing import NamedTuple

import numpy as np
import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from symserve.arrays import Array
from symserve.errors import InputError, UnavailableError
from symserve.images import View
from symserve.limits import Limits
from symserve.pixels import is_image
from symserve.runtime.model import Model
from symserve.serving.asgi import infer
from symserve.serving.codec import JSON, Decoded, Fields, Headers, HttpError
from symserve.serving.datatypes import to_json
from symserve.serving.dropin_bodies import BODY, Part, read_parts, read_tensors
from symserve.serving.images import Boxes, Vision
from symserve.serving.models import Models

# Pillow warns of odd metadata in an image, which would let any client write to the log.
warnings.filterwarnings("ignore", module=r"PIL\.")

_QUICK_BYTES = 16 << 10
_CSV, _NPY, _LINES = b"text/csv", b"application/x-npy", b"application/jsonlines"
_JSON, _ANNOTATIONS = b"application/json", b"application/json;annotation=1"
_ERROR_TYPES = {404: "ModelNotFoundException", 500: "InternalServerException"}


def routes(models: Models) -> list[Route]:
    async def ping(request: Request) -> Response:
        # Multi Model Server says 200 whatever its state. SageMaker reads only the status.
        status, word = (200, "Healthy") if models.ready else (503, "Unhealthy")
        return Response(orjson.dumps({"status": word}), status, media_type=_JSON.decode())

    async def predict(request: Request) -> Response:
        endpoint = models.find(request.path_params["name"])
        return infer(request, endpoint, endpoint.codec(Predictions), shortcut=models)

    async def invoke(request: Request) -> Response:
        name = request.path_params.get("name") or request.query_params.get("model_name")
        endpoint = models.find(name or _only_model(models))
        return infer(request, endpoint, endpoint.codec(Invocations), shortcut=models)

    sending = ["POST", "PUT"]  # `curl -T` puts
    return [
        Route("/ping", ping, methods=["GET", "POST"]),
        Route("/predictions/{name}", predict, methods=sending),
        Route("/invocations", invoke, methods=sending),
        Route("/models/{name}/invoke", invoke, methods=sending),
        Route("/{name}/predict", predict, methods=sending),
    ]


def error_body(status: int, message: str) -> bytes:
    kind = _ERROR_TYPES.get(status) or f"{HTTPStatus(status).phrase.replace(' ', '')}Exception"
    return orjson.dumps({"code": status, "type": kind, "message": message})


class _Wanted(NamedTuple):
    media_type: bytes
    #: None if the request held tensors.
    view: View | None


class Predictions:
    """The codec of Multi Model Server's routes."""

    def __init__(self, model: Model, limits: Limits) -> None:
        self._session, self._limits = model.session, limits
        self._outputs = tuple(model.session.outputs)
        first, *others = model.session.outputs.values()
        self._gives_one_table = not others and first.kind != "O"
        self._vision = Vision(model.session, model.metadata)

    def error(self, status: int, message: str) -> bytes:
        return error_body(status, message)

    def is_slow(self, body: bytes, fields: Fields) -> bool:
        is_form = b"multipart" in fields.get(b"content-type", b"").lower()
        return len(body) > _QUICK_BYTES or is_form or is_image(body)

    def decode(self, body: bytes, fields: Fields) -> Decoded:
        session, depth = self._session, self._limits.json_depth
        media_type, view = _accepted(fields.get(b"accept", b"")), None
        if media_type in (_CSV, _NPY) and not self._gives_one_table:
            raise HttpError(406, f"{media_type.decode()} holds one tensor of numbers; accept JSON")
        parts = read_parts(body, fields.get(b"content-type", b""))
        if len(session.inputs) > 1 and parts.keys() >= session.inputs.keys():
            inputs = {
                name: read_tensors(parts[name], {name: spec}, depth)[name]
                for name, spec in session.inputs.items()
            }
        elif (part := self._main_part(parts)).is_image:
            inputs, view = self._vision.read(part.data, self._limits.image_pixels)
        else:
            inputs = read_tensors(part, session.inputs, depth)
        for name, spec in session.inputs.items():
            spec.check_shape(inputs[name].shape)
        session.check_sizes({name: array.shape for name, array in inputs.items()})
        return inputs, self._outputs, _Wanted(media_type, view)

    def encode(self, wanted: _Wanted, results: Sequence[Array]) -> tuple[Headers, bytes]:
        headers = ((b"content-type", wanted.media_type),)
        if wanted.media_type in (_CSV, _NPY):
            return headers, (_to_csv if wanted.media_type == _CSV else _to_npy)(results[0])
        named = dict(zip(self._outputs, results, strict=True))
        answer = self._image_answer(named, wanted.view, wanted) if wanted.view else _nested(named)
        if wanted.media_type != _LINES:
            return JSON, orjson.dumps(answer)
        wrapped = isinstance(answer, dict) and "prediction" in answer
        return headers, orjson.dumps(answer if wrapped else {"prediction": answer}) + b"\n"

    def _image_answer(self, results: Mapping[str, Array], view: View, wanted: _Wanted) -> object:
        if (answer := self._vision.answer(results, view)) is not None:
            return answer
        if (scores := self._vision.scores(results)) is not None:
            return orjson.Fragment(to_json(scores))
        return _nested({n: a[0, ...] if a.shape[:1] == (1,) else a for n, a in results.items()})

    def _main_part(self, parts: Mapping[str, Part]) -> Part:
        names = [*self._session.inputs, BODY, "data"]
        for name in (*names, *(parts if len(parts) == 1 else ())):
            if name in parts:
                return parts[name]
        raise InputError(f"the form has no field named {names[0]!r}")


class Invocations(Predictions):
    """The codec of SageMaker's routes, where a detector answers as the built-in one does."""

    def _image_answer(self, results: Mapping[str, Array], view: View, wanted: _Wanted) -> object:
        if (boxes := self._vision.boxes(results, view)) is None:
            return super()._image_answer(results, view, wanted)
        if wanted.media_type == _ANNOTATIONS:
            return self._annotations(boxes, *view.original)
        return {"prediction": orjson.Fragment(to_json(np.column_stack(boxes)))}

    def _annotations(self, boxes: Boxes, height: int, width: int) -> object:
        corners = np.rint(np.nan_to_num(boxes.corners).clip(0, 1) * ([width, height] * 2))
        classes = boxes.classes.tolist()
        rows = zip(classes, boxes.scores.tolist(), corners.astype(int).tolist(), strict=True)
        return {
            "image_size": [{"width": width, "height": height, "depth": 3}],
            "annotations": [
                {
                    "class_id": i,
                    "score": score,
                    "left": x,
                    "top": y,
                    "width": r - x,
                    "height": b - y,
                }
                for i, score, (x, y, r, b) in rows
            ],
            "categories": [
                {"class_id": i, "name": self._vision.label(i)} for i in sorted(set(classes))
            ],
        }


@lru_cache(16)
def _accepted(accept: bytes) -> bytes:
    for choice in accept.lower().replace(b" ", b"").split(b","):
        kind = _ANNOTATIONS if choice.startswith(_ANNOTATIONS) else choice.partition(b";")[0]
        if kind in (_ANNOTATIONS, _CSV, _JSON, _LINES, _NPY):
            return kind
    return _JSON


def _only_model(models: Models) -> str:
    # Loaded or not: while one of two is loading, the other must not answer in its place.
    names = {status.name for status in models.repository.index()}
    if not names:
        raise UnavailableError("no model is loaded")
    if len(names) > 1:
        raise InputError("there are several models; name one, as in /invocations?model_name=NAME")
    return names.pop()


def _nested(results: Mapping[str, Array]) -> object:
    lists = {name: orjson.Fragment(to_json(array)) for name, array in results.items()}
    return lists if len(lists) > 1 else next(iter(lists.values()))


def _to_csv(array: Array) -> bytes:
    if not array.size:
        return b""
    rows = to_json(array.reshape(len(array) if array.ndim else 1, -1))
    return rows[2:-2].replace(b"],[", b"\n").replace(b'"', b"") + b"\n"


def _to_npy(array: Array) -> bytes:
    return _npy_header(array.dtype.str, array.shape) + array.tobytes()


@lru_cache(64)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    fields = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), fields)
    return stream.getvalue()
