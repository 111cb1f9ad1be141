"""What the recorder drops under either engine, and what the uprobe engine misses."""

from tracer.blind_spots import Cause

BLOCK_TABLE_FULL = Cause(
    "block-table-full",
    "The table of blocks was full: {count:,} samples are missing from the totals.",
    "Attach again for a shorter time, or with a lower --budget.",
    could_hide_leak=True,
)
STACK_TABLE_FULL = Cause(
    "stack-table-full",
    "New stacks came faster than their table could take them: {count:,} samples are counted under a site "
    "with no frames.",
    "Attach again once the target has started up.",
)
TOO_MANY_THREADS = Cause(
    "too-many-threads",
    "Too many threads were in the allocator at once: {count:,} calls were not recorded.",
    "The gate engine has no such limit.",
)
FREES_MISSED = Cause(
    "frees-missed",
    "{count:,} recorded blocks were freed unseen, as through a pointer to free saved before the attach. "
    "Each counted as live until its address was reused.",
    "--engine uprobe sees those frees.",
)
MODULE_UNREADABLE = Cause(
    "module-unreadable",
    "{reason} Its calls and frames are not seen.",
    "Check that the file is whole, and attach again.",
    could_hide_leak=True,
)
MODULE_NOT_TRACED = Cause(
    "module-not-traced",
    "{reason} Its calls may not be seen.",
    "`leaktop mem` shows whether more grows than the sites account for.",
    could_hide_leak=True,
)
ALLOCATOR_LEFT_TO_SCANS = Cause(
    "allocator-left-to-scans",
    "The calls to the allocator in {module} are not counted; scans watched its heap for growth. {stacks}",
    "{remedy}",
)
ALLOCATOR_UNWATCHED = Cause(
    "allocator-unwatched",
    "The calls to the allocator in {module} are not counted, and no scans watched its heap for growth.",
    "Allow scans, and run for longer.",
    could_hide_leak=True,
)
# What the first of those two goes on to say.
STACKS_FROM_BURSTS = "Stacks come from short bursts of probes, which can miss a rare leak."
RAISE_THE_BUDGET = (
    "A higher --budget gives longer bursts, and --engine uprobe counts every call at its full cost."
)
NO_SYMBOL_TO_PROBE = "There are no stacks, since it has no symbols to place probes by."
NO_SLOW_PATH_TO_PROBE = "There are no stacks for operator new, since no function beneath it has a symbol."
TRACE_WITH_SYMBOLS = "For stacks, trace a build that has its symbol table."
LINK_DYNAMICALLY = "For stacks, trace a build that links its allocator dynamically."
OPERATOR_NEW_NOT_PROBED = Cause(
    "operator-new-not-probed",
    "Blocks from the operator new of {module} are not seen: a uprobe there could end the target.",
    "The gate sees them, if the program is linked dynamically.",
    could_hide_leak=True,
)
ALLOCATOR_NOT_PROBED = Cause(
    "allocator-not-probed",
    "{reason} Its allocator functions are not traced.",
    "Check that the file is whole, and attach again.",
    could_hide_leak=True,
)
PROBES_INTERRUPTED = Cause(
    "probes-interrupted",
    "A thread's exit silenced the probes for a moment; calls in that gap were not seen.",
    "The gate engine has no such gaps.",
)
