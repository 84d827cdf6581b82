"""The context in one saved NDArray, as it stands in a pickle or in a `.params` file."""

from __future__ import annotations

import struct
from typing import Any

_MAGIC = (0xF993FAC9, 0xF993FACA)  # The formats since MXNet 0.12. Older files load on the host.
_GPU = 2


def context_offset(data: Any, start: int = 0) -> int | None:
    """Where the kind and the index of the device are, in the array at `start`."""
    try:
        magic, storage = struct.unpack_from("<Ii", data, start)
        offset = start + 8
        for _ in range(2 if storage else 1):  # A sparse array starts with the shape of its stored values.
            (axes,) = struct.unpack_from("<i", data, offset)
            offset += 4 + 8 * max(axes, 0)
    except struct.error:
        return None
    is_empty = axes < 0 or (axes == 0 and magic == _MAGIC[0])
    return offset if magic in _MAGIC and not is_empty and offset + 8 <= len(data) else None


def saved_card(data: Any, start: int = 0) -> int | None:
    """The GPU that the array at `start` was on."""
    offset = context_offset(data, start)
    kind, index = (0, 0) if offset is None else struct.unpack_from("<ii", data, offset)
    return index if kind == _GPU else None


def set_card(data: Any, start: int, index: int) -> None:
    if (offset := context_offset(data, start)) is not None:
        struct.pack_into("<ii", data, offset, _GPU, index)
