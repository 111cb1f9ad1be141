"""Array types and helpers that the trend's modules share. One column is one site."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]
Indices = NDArray[np.intp]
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


def ratio(top: Floats, bottom: Floats) -> Floats:
    """Zero where `bottom` is not positive."""
    quotient: Floats = top / np.where(bottom > 0, bottom, np.inf)
    return quotient
