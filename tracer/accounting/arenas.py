"""Recognises the arenas of CPython's small objects. It maps them itself, so malloc never sees them."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from tracer.heap.ranges import Range
from tracer.target.maps import PAGE, Mapping
from tracer.target.pagemap import Pagemap

# The end of a pool's header: its size class, the offset of its first unused block, and of its last block.
_POOL_HEADER = struct.Struct("<36xIII")
_POOL_SIZES = (16384, 4096)  # the latter up to 3.9
_SIZE_CLASSES, _SIZE_STEP = 32, 16
_SAMPLES = 256
LARGEST_WALKED = 1 << 30  # to list the resident pages of a larger range would hold up the caller


def runs_python(mappings: Sequence[Mapping]) -> bool:
    return any("python" in mapping.path.rpartition("/")[2] for mapping in mappings if mapping.executable)


def _in_pool(pagemap: Pagemap, address: int) -> bool:
    for pool_size in _POOL_SIZES:
        header = pagemap.read_resident(address // pool_size * pool_size, _POOL_HEADER.size)
        if len(header) == _POOL_HEADER.size:
            size_class, unused, last = _POOL_HEADER.unpack(header)
            if size_class < _SIZE_CLASSES and unused and last == pool_size - _SIZE_STEP * (size_class + 1):
                return True
    return False


def python_arena_bytes(pagemap: Pagemap, ranges: Sequence[Range]) -> int:
    """The resident bytes of these anonymous ranges that are in arenas, from an even sample of their pages."""
    total, stride, sample, in_large = 0, 1, np.zeros(0, np.int64), 0
    for start, end, _ in ranges:
        if end - start > LARGEST_WALKED:
            step = (end - start) // (2 * _SAMPLES)
            in_large += step * sum(_in_pool(pagemap, address) for address in range(start, end, step))
            continue
        for pages in pagemap.anonymous_pages(start, end):
            sample = np.concatenate([sample, pages[-total % stride :: stride]])
            total += len(pages)
            while len(sample) > 2 * _SAMPLES:
                sample, stride = sample[::2], 2 * stride
    pools = sum(_in_pool(pagemap, page * PAGE) for page in sample.tolist())
    return in_large + total * pools // max(1, len(sample)) * PAGE
