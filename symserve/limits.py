"""How much a server takes on. Each default is well above ordinary use."""

from typing import Annotated

import msgspec

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Seconds = Annotated[float, msgspec.Meta(gt=0)]


class Limits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    #: One request's body, as sent and after decompression.
    body_bytes: _Count = 128 << 20
    #: All bodies, decoded inputs and replies together.
    in_flight_bytes: _Count = 192 << 20
    #: Width times height of one image.
    image_pixels: _Count = 64_000_000
    json_depth: _Count = 64
    #: The size of an input's first axis, where the model leaves that free.
    rows: _Count = 1_000_000
    #: Requests waiting for one model.
    queue_length: _Count = 1024
    connections: _Count = 10_000
    #: How long a request may wait for its model.
    queue_seconds: _Seconds = 60
    #: A body or a reply must move at a pace that completes it in this time...
    transfer_seconds: _Seconds = 60
    #: ...and may fall behind by this much. Also the time for a request's head or a TLS handshake.
    stall_seconds: _Seconds = 10
    #: Longer than the 60 s of common load balancers, so that they close an idle connection first.
    idle_seconds: _Seconds = 75
    #: After SIGTERM, how long new connections are still accepted while readiness is off.
    shutdown_delay_seconds: Annotated[float, msgspec.Meta(ge=0)] = 0
    #: After that, how long accepted requests have to be answered.
    shutdown_seconds: _Seconds = 30
