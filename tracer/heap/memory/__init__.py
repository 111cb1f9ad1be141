"""The memory that a scan reads: that of a live process, or a core file."""
