"""Arrays with a column for each site, which must widen as sites appear."""

from __future__ import annotations

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Scalar = TypeVar("Scalar", bound=np.generic)


def widened(array: NDArray[Scalar], columns: int, fill: float = 0) -> NDArray[Scalar]:
    """The array with at least `columns` along its last axis."""
    if array.shape[-1] >= columns:
        return array
    wider = np.zeros((*array.shape[:-1], columns), array.dtype)
    wider[..., : array.shape[-1]] = array
    if fill:
        wider[..., array.shape[-1] :] = fill
    return wider
