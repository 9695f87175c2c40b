"""Arrays of token ids, handled a bounded piece at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.integer[Any]]
Document = Iterable[Ids]
"""One document's ids in pieces, so that it need not fit in memory."""

PIECE = 1 << 20
LARGEST_ID = 2**31 - 1
UINT16, INT32 = np.dtype("<u2"), np.dtype("<i4")


def pieces(ids: Ids) -> Iterator[Ids]:
    return (ids[start : start + PIECE] for start in range(0, len(ids), PIECE))


def first_outside(ids: Ids, limit: int) -> int | None:
    """The position of the first id that is negative, or `limit` or more."""
    for number, piece in enumerate(pieces(ids)):
        if int(piece.min()) < 0 or int(piece.max()) >= limit:
            return number * PIECE + next(at for at, id_ in enumerate(piece.tolist()) if not 0 <= id_ < limit)
    return None
