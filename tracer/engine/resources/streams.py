"""Finds the descriptors that the C library's FILEs and DIRs own."""

from __future__ import annotations

import struct

import numpy as np
from numpy.typing import NDArray

from tracer.engine.recording.totals import Totals
from tracer.target import descriptors
from tracer.target.maps import PAGE
from tracer.target.process import Process

_FILE = struct.Struct("<2xH108xi4xi")  # glibc's magic number, its descriptor, and musl's
_GLIBC_MAGIC = 0xFBAD
_DIR = struct.Struct("<i4xQ")  # glibc's: its descriptor, and the size of the buffer that follows its head
_DIR_HEAD_BYTES = 48
_SMALLEST_DIR_BUFFER = 32768


def descriptor_of_file(process: Process, address: int) -> int | None:
    if len(data := process.read(address, _FILE.size)) < _FILE.size:
        return None
    magic, in_glibc, in_musl = _FILE.unpack(data)
    return int(in_glibc if magic == _GLIBC_MAGIC else in_musl)


def sites_sized_like_dirs(heap: Totals) -> NDArray[np.int64]:
    """The stack cannot tell: opendir leaves it by a tail jump, and may be called through a pointer."""
    large = np.flatnonzero(heap.live_bytes > _SMALLEST_DIR_BUFFER * heap.live_blocks)
    buffers = heap.live_bytes[large] - _DIR_HEAD_BYTES * heap.live_blocks[large]
    sites: NDArray[np.int64] = large[buffers % PAGE == 0]
    return sites


def descriptor_of_dir(process: Process, address: int, size: int) -> int | None:
    """None if the block is something else."""
    if len(data := process.read(address, _DIR.size)) < _DIR.size:
        return None
    descriptor, buffer = _DIR.unpack(data)
    is_dir = buffer == size - _DIR_HEAD_BYTES and descriptors.is_directory(process.path("fd"), descriptor)
    return int(descriptor) if is_dir else None
