"""Reads a heap from outside: what is in it, who holds each block, and which blocks nothing holds.

    memory ────────────▶ allocators ──────────▶ marking ───────────▶ naming ─────▶ one immutable `Scan`
    a process or a core   each lists its blocks   native/heap, driven   types and
                                                  by roots and confirm  owners

Only `memory` knows of /proc and ptrace. An allocator knows its own layout, and marking knows none.
"""

from tracer.heap.memory.live import LiveMemory
from tracer.heap.scan import scan_heap

__all__ = ["LiveMemory", "scan_heap"]
