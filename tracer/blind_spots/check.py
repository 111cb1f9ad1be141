"""What `run --fail-on-leak` could not check."""

from tracer.blind_spots import Cause

PROCESS_NOT_CHECKED = Cause(
    "process-not-checked",
    "{who} could not be checked: {reason}",
    "{remedy}",
    could_hide_leak=True,
)
STILL_RUNNING = Cause(
    "still-running",
    "{who} still ran {seconds:.0f} s after the command had ended, and was checked only up to then.",
    "Make the command end it, or wait for it.",
    could_hide_leak=True,
)
NO_STACKS = Cause(
    "no-stacks",
    "The blocks of {who} were checked, but have no stacks. {reason}",
    "{remedy}",
)
LOSSES_SAMPLED = Cause(
    "losses-sampled",
    "To keep within --budget, only some blocks of {who} have a stack. All were checked.",
    "Leave out --budget.",
)
REPORTS_DROPPED = Cause(
    "reports-dropped",
    "{count:,} allocator calls came faster than leaktop read them, so a block may have the wrong stack.",
    "Run fewer tests at once.",
    could_hide_leak=True,
)
REPORTS_CUT_OFF = Cause(
    "reports-cut-off",
    "The helper that held the probe was killed, so a block may have the wrong stack.",
    "Run the check again.",
    could_hide_leak=True,
)
GROWTH_NOT_JUDGED = Cause(
    "growth-not-judged",
    "{who} kept growing, and was checked only for lost blocks. {reason}",
    "{remedy}",
)
MORE_OF_THE_KIND = Cause(
    "more-of-the-kind", "There were {count:,} more like the last ({code}).", "-v lists them all."
)
