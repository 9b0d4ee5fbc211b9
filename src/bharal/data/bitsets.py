"""Sets of rows, packed into 64-bit words."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

WORD_BIT_COUNT = 64


def pack(members: NDArray[Any]) -> Words:
    """Pack the last axis of `members`. Row 0 is the lowest bit of word 0; padding bits are 0."""
    packed = np.packbits(members.astype(bool, copy=False), axis=-1, bitorder="little")
    words = np.zeros((*members.shape[:-1], -(-members.shape[-1] // WORD_BIT_COUNT)), "<u8")
    words.view(np.uint8)[..., : packed.shape[-1]] = packed
    return words


def unpack(words: Words, row_count: int) -> NDArray[np.bool_]:
    """Invert `pack`, for `row_count` rows."""
    flat = np.ascontiguousarray(words, "<u8").view(np.uint8)
    return np.unpackbits(flat, axis=-1, count=row_count, bitorder="little").view(bool)
