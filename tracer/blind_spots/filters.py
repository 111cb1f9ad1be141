"""What the user's own options leave out."""

from tracer.blind_spots import Cause

MODULE_FILTER_UNMATCHED = Cause(
    "module-filter-unmatched",
    "No loaded module's name contains {text!r}, and --module hides all else.",
    "Check the spelling against /proc/PID/maps.",
    could_hide_leak=True,
)
MODULE_FILTER_EMPTY = Cause(
    "module-filter-empty",
    "No recorded stack passes through {text!r}.",
    "Check the spelling against a report without --module.",
    could_hide_leak=True,
)
TIME_RANGE = Cause(
    "time-range",
    "Rates and verdicts cover only {start} to {end} after the attach; totals count from the attach.",
    "Leave out --since and --until for the whole run.",
)
