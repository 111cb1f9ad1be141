"""Calls that the gate engine misses."""

from tracer.blind_spots import Cause

GATE_BYPASSED = Cause(
    "gate-bypassed",
    "In a spot check, {count} of {calls} calls to malloc bypassed the gate, one from {caller}. Their "
    "blocks are not seen.",
    "--engine uprobe sees them.",
    could_hide_leak=True,
)
GATE_BYPASSED_BY_UNKNOWN_CODE = Cause(
    "gate-bypassed-by-unknown-code",
    "Some calls to malloc were not seen: generated code made them, or a library that has gone again.",
    "--engine uprobe sees them.",
    could_hide_leak=True,
)
GATE_BYPASSED_BY_LIBRARY = Cause(
    "gate-bypassed-by-library",
    "The allocator calls of {modules} bypass the gate: they have an allocator of their own, another tool "
    "has hooked them, or they were loaded with dlmopen or RTLD_DEEPBIND.",
    "--engine uprobe sees them.",
    could_hide_leak=True,
)
SLOT_BOUND_LATE = Cause(
    "slot-bound-late",
    "The first calls of {modules} to some of the allocator's functions were not seen: leaktop could not be "
    "sure what the loader would bind them to, and waited until it had.",
    "Attach again for figures that cover the whole run.",
)
SLOT_COMPARED = Cause(
    "slot-compared",
    "The calls of {module} to {function} are not seen: it compares a pointer with that function, and "
    "pointing it at the gate would change the answer.",
    "--engine uprobe sees them.",
    could_hide_leak=True,
)
SPOT_CHECK_FAILED = Cause(
    "spot-check-failed",
    "Calls that bypass the gate could not be looked for. {reason}",
    "`leaktop doctor` shows whether uprobes work here.",
)
LIBRARY_LOADED_LATE = Cause(
    "library-loaded-late",
    "Libraries were loaded during the run, such as {module}. Their calls in the first moment after each "
    "load were not seen.",
    "--engine uprobe sees them.",
)
LIBRARY_CAME_AND_WENT = Cause(
    "library-came-and-went",
    "Libraries came and went, such as {module}. Their calls in the first moment after each load were not "
    "seen.",
    "--engine uprobe sees them.",
    could_hide_leak=True,
)
LIBRARY_NOT_PATCHED = Cause(
    "library-not-patched",
    "A library that was loaded later calls the allocator unseen. {reason}",
    "Attach again, or give --engine uprobe.",
    could_hide_leak=True,
)
LIBRARY_PATCHED_LATE = Cause(
    "library-patched-late",
    "For a time, a library that was loaded later called the allocator unseen. {reason}",
    "Attach again for figures that cover the whole run.",
)
ALLOCATOR_UNKNOWN = Cause(
    "allocator-unknown",
    "malloc comes from {module}, which leaktop does not know. Its standard functions are traced, but any "
    "entry points of its own are not.",
    "`leaktop mem` shows whether more grows than the sites account for.",
)
ALLOCATOR_HAS_OWN_STRDUP = Cause(
    "allocator-has-own-strdup",
    "{module} has its own strdup and realpath, whose blocks are not seen.",
    "If you can, trace the program with glibc's malloc.",
    could_hide_leak=True,
)
GATE_SET_FULL = Cause(
    "gate-set-full",
    "The gate's address set was full: {count:,} samples were dropped.",
    "Attach again with a lower --budget, which takes fewer samples.",
    could_hide_leak=True,
)
BLOCKS_OVERLAP = Cause(
    "blocks-overlap",
    "{count:,} recorded blocks were freed unseen, as through a pointer to free saved before the attach: "
    "newer blocks lie in their place. Their sites may hold less than is shown.",
    "--engine uprobe sees those frees.",
)
GATE_STAYED_OUT = Cause(
    "gate-stayed-out",
    "To keep within the budget, the gate saw allocations for only {share} of the time, so the sites' totals "
    "are incomplete. Scans watched the whole heap for growth.",
    "--budget {percent} would keep the gate in, for whole totals and quicker stacks.",
)
GATE_STAYED_OUT_UNSCANNED = Cause(
    "gate-stayed-out-unscanned",
    "To keep within the budget, the gate saw allocations for only {share} of the time, and no scans watched "
    "the heap for growth.",
    "--budget {percent} would keep the gate in. Or allow scans, and run for longer.",
    could_hide_leak=True,
)
LEAKTOP_SUSPENDED = Cause(
    "leaktop-suspended",
    "leaktop was suspended or starved for {seconds:.0f} s. The gate sampled less and less meanwhile, so "
    "figures for that time are rough.",
    "Let it run on, or attach again.",
)
OBJECTS_NOT_SAMPLED = Cause(
    "objects-not-sampled",
    "For some or all of the run, the lines that made Python's small objects were not seen. {reason}",
    "Scans still show what grows and who holds it. For lines, start the program with PYTHONMALLOC=malloc.",
)
OBJECTS_NEED_THE_GATE = Cause(
    "objects-need-the-gate",
    "The uprobe engine does not see which lines make Python's small objects.",
    "--engine gate does, where the gate can go in.",
)
