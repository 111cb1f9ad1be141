"""Stacks that are cut short or lack Python's frames. Their blocks are still counted."""

from tracer.blind_spots import Cause

STACKS_CUT_SHORT = Cause(
    "stacks-cut-short",
    "{count:,} of {total:,} stacks are cut short: they are too deep, or pass through code that has no "
    "unwind information.",
    "Their inner frames are right; code that you build needs -fasynchronous-unwind-tables.",
)
UNWIND_TABLE_UNREADABLE = Cause(
    "unwind-table-unreadable",
    "{reason} Stacks through it are cut short.",
    "Check that the file is whole.",
)
UNWIND_TABLE_DAMAGED = Cause(
    "unwind-table-damaged",
    "{path} has damaged unwind entries; stacks through them are cut.",
    "Check that the file is whole.",
)
UNWIND_TABLE_FULL = Cause(
    "unwind-table-full",
    "No room to unwind {path}, loaded late.",
    "Attach again to include it.",
)
PYTHON_UNSUPPORTED = Cause(
    "python-unsupported",
    "{module} is {build}, so stacks show no Python lines.",
    "They can be read from ordinary builds of CPython 3.{oldest} to 3.{newest}.",
)
PYTHON_SEVERAL = Cause(
    "python-several",
    "Of the target's Python interpreters, only {path} is followed.",
    "Read the native frames for the others.",
)
PYTHON_FRAMES_UNNAMED = Cause(
    "python-frames-unnamed",
    "Some Python frames lack a name or a line, which could not be copied.",
    "The frames around them show where they are.",
)
PYTHON_FRAMES_MISSING = Cause(
    "python-frames-missing",
    "Some stacks pass through Python, but its frames for them were not found.",
    "Read the native frames for those.",
)
