"""The short way with a small compressed body."""

import gzip
import zlib

import pytest

from symserve.serving.compression import inflate_small

PACKED = gzip.compress(b"[1, 2]")


def test_a_small_body_is_inflated():
    assert inflate_small(PACKED, b"gzip", 100) == b"[1, 2]"
    assert inflate_small(zlib.compress(b"[1, 2]"), b"deflate", 100) == b"[1, 2]"


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        (PACKED[:-1], 100),
        (PACKED[:-5] + b"wrong", 100),
        (PACKED * 2, 100),
        (gzip.compress(bytes(101)), 100),
        (gzip.compress(bytes(1 << 20)), 1 << 30),
    ],
    ids=["cut", "checksum", "joined", "past the limit", "large"],
)
def test_any_other_is_left_to_the_long_way(body, limit):
    assert inflate_small(body, b"gzip", limit) is None
