"""What the recorder has counted, as columns: the engine's whole output besides the stacks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Totals(NamedTuple):
    """One row a site, indexed by its id. Rows are only ever appended. All figures are weighted."""

    live_bytes: NDArray[np.float64]
    live_blocks: NDArray[np.float64]
    allocated_blocks: NDArray[np.float64]
    freed_blocks: NDArray[np.float64]
    # Sums of w(w-1)size² over the samples taken and freed so far (size 1 for descriptors).
    # Their difference bounds the variance of live_bytes.
    variance_added: NDArray[np.float64]
    variance_removed: NDArray[np.float64]
    live_samples: NDArray[np.float64]  # recorded blocks, not weighted
    mean_age: NDArray[np.float64]  # seconds; NaN with no live block
    exact: NDArray[np.bool_]
    frees_missed: NDArray[np.bool_]  # some frees bypass the engine, so a rise proves nothing


class Blocks(NamedTuple):
    """The recorded blocks that are outstanding, one row each."""

    address: NDArray[np.uint64]
    size: NDArray[np.uint64]
    weight: NDArray[np.uint64]
    site: NDArray[np.int64]
    age: NDArray[np.float64]
