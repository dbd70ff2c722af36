"""Look at the structure of JSON without parsing it, and so before it can take any memory."""

import numpy as np

from symserve.errors import TooLargeError

#: Long texts are taken in pieces, between which other threads get their turn.
PIECE_BYTES = 64 << 10

_CONTENT = bytes(set(range(256)) - set(b'[]{},"'))
_QUOTE = ord('"')
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


def structure(text: bytes) -> bytes:
    """The brackets, braces and commas that are outside strings."""
    if len(text) <= PIECE_BYTES and _QUOTE not in text:
        return text.translate(None, _CONTENT)
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    kept, in_string = [], False
    for start in range(0, len(text), PIECE_BYTES):
        parts = text[start : start + PIECE_BYTES].translate(None, _CONTENT).split(b'"')
        kept.append(b"".join(parts[in_string::2]))
        in_string ^= len(parts) % 2 == 0
    return b"".join(kept)


def check_depth(text: bytes, limit: int, most_objects: int | None = None) -> None:
    if len(text) <= PIECE_BYTES and text.count(b"[") + text.count(b"{") <= limit:
        return
    marks, depth = structure(text), 0
    if most_objects and marks.count(b"{") > most_objects:
        raise TooLargeError(f"the JSON has more than the limit of {most_objects} objects")
    for start in range(0, len(marks), PIECE_BYTES):
        piece = np.frombuffer(marks[start : start + PIECE_BYTES], np.uint8)
        depths = depth + np.cumsum(_STEPS[piece])
        if depths.max() > limit:
            raise TooLargeError(f"the JSON is nested deeper than the limit of {limit}")
        depth = int(depths[-1])
