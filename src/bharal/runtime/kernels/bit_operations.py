"""Bit operations on 64-bit words that compile to single instructions."""

from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic

from bharal.runtime.kernels.jit import inline_jitable

NO_BITS, ONE_BIT = np.uint64(0), np.uint64(1)
ALL_BITS = ~NO_BITS


@intrinsic
def _emit_ctpop(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, _, args: builder.ctpop(args[0])


@inline_jitable
def count_set_bits(word: np.uint64) -> int:
    """Return the population count of `word`."""
    return _emit_ctpop(word)


@inline_jitable
def find_lowest_bit(word: np.uint64) -> int:
    """Return the index of the lowest set bit of `word`, or 64 if it is 0."""
    return _emit_ctpop(~word & (word - ONE_BIT))


@inline_jitable
def make_bit_mask(index: int) -> np.uint64:
    """Return a word in which only bit `index` is set."""
    return ONE_BIT << np.uint64(index)
