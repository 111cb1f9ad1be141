"""Times and processes that a run did not cover."""

from tracer.blind_spots import Cause

RECORDING_ENDED_EARLY = Cause(
    "recording-ended-early",
    "Recording ended early. {reason}",
    "{remedy}",
    could_hide_leak=True,
)
EXEC_NOT_FOLLOWED = Cause(
    "exec-not-followed",
    "What the command did after an exec was not seen. {reason}",
    "Run the program that it starts directly.",
    could_hide_leak=True,
)
START_MISSED = Cause(
    "start-missed",
    "Its first moments, before it was found, were not seen.",
    "`leaktop scan` finds what it lost then.",
)
BRIEF_CHILDREN = Cause(
    "brief-children",
    "Children that live for under {seconds:.0f} s may not be traced.",
    "Start such a program with `leaktop run`.",
)
RELATIVES_NOT_TRACED = Cause(
    "relatives-not-traced",
    "{count:,} related processes were not traced. {reason}",
    "Attach to them by pid.",
    could_hide_leak=True,
)
SCAN_TOO_LATE = Cause(
    "scan-too-late",
    "Reachability was not checked: {reason}.",
    "A scan needs a live target: end the run first, as with --duration.",
    could_hide_leak=True,
)
SCAN_FAILED = Cause(
    "scan-failed",
    "Reachability was not checked: the scan failed.",
    "Try `leaktop -v scan`.",
    could_hide_leak=True,
)
GROWTH_NOT_BROKEN_DOWN = Cause(
    "growth-not-broken-down",
    "Growth beyond the sites is not split between malloc's heap and other memory. {reason}",
    "`leaktop mem` shows where the memory is.",
)
