"""A shared library with no code, whose exports are addresses in this process.

onnxruntime takes a plugin provider only as a library. Writing its few hundred bytes here keeps the
package free of anything compiled. The layout is ELF64's, as the System V ABI gives it.
"""

import os
import struct
from pathlib import Path

_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551
_HASH, _STRINGS, _SYMBOLS, _STRINGS_SIZE, _SYMBOL_SIZE = 4, 5, 6, 10, 11
_SHARED_OBJECT, _GLOBAL_FUNCTION, _ABSOLUTE, _READ_WRITE = 3, 0x12, 0xFFF1, 6
_HEADER = struct.Struct("<16sH2sIQQQ4sHHH6x")
_SEGMENT = struct.Struct("<II6Q")
_SYMBOL = struct.Struct("<IBxHQ8x")
_ENTRIES = struct.Struct("<12Q")


def library(**exports: int) -> str:
    """Its path. It is held in memory, so a read-only or noexec file system does not matter."""
    descriptor = os.memfd_create("symserve-provider")
    os.write(descriptor, _image(exports))
    return f"/proc/self/fd/{descriptor}"


def _image(exports: dict[str, int]) -> bytes:
    strings, symbols = b"\0", bytes(_SYMBOL.size)
    for name, address in exports.items():
        symbols += _SYMBOL.pack(len(strings), _GLOBAL_FUNCTION, _ABSOLUTE, address)
        strings += name.encode() + b"\0"
    count = len(exports) + 1
    # One bucket, whose chain runs from the last symbol down to the first.
    table = struct.pack(f"<{3 + count}I", 1, count, count - 1, 0, *range(count - 1))

    at_entries = _HEADER.size + 3 * _SEGMENT.size
    at_symbols = at_entries + _ENTRIES.size
    at_table = at_symbols + len(symbols)
    at_strings = at_table + len(table)
    entries = _ENTRIES.pack(
        *(_HASH, at_table, _STRINGS, at_strings, _SYMBOLS, at_symbols),
        *(_STRINGS_SIZE, len(strings), _SYMBOL_SIZE, _SYMBOL.size, 0, 0),
    )
    segments = [
        _SEGMENT.pack(kind, _READ_WRITE, start, start, start, size, size, alignment)
        for kind, start, size, alignment in (
            (_LOAD, 0, at_strings + len(strings), 1 << 16),
            (_DYNAMIC, at_entries, _ENTRIES.size, 8),
            (_STACK, 0, 0, 16),  # without it, the loader would make the stack executable
        )
    ]
    with Path("/proc/self/exe").open("rb") as program:
        identity, _, machine, *_, flags, _, _, _ = _HEADER.unpack(program.read(_HEADER.size))
    header = _HEADER.pack(
        *(identity, _SHARED_OBJECT, machine, 1, 0, _HEADER.size, 0, flags),
        *(_HEADER.size, _SEGMENT.size, len(segments)),
    )
    return b"".join([header, *segments, entries, symbols, table, strings])
