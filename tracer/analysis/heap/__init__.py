"""glibc's heap, read from outside: what is in it, and which of its blocks nothing points to."""

from tracer.analysis.heap.result import HeapScan
from tracer.analysis.heap.scan import scan_heap

__all__ = ["HeapScan", "scan_heap"]
