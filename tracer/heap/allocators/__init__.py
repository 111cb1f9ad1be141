"""The allocators whose heaps can be read. Each knows its own layout, and nothing of marking."""
