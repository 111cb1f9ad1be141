"""Frames that lack a name or a line. Their blocks are still counted."""

from tracer.blind_spots import Cause

FRAMES_PENDING = Cause(
    "frames-pending",
    "Very many stacks came at once. The smallest are shown without frames for a moment.",
    "Wait a few seconds.",
)
NAMING_TIMED_OUT = Cause(
    "naming-timed-out",
    "Some frames lack names or lines: the search was given up after {seconds:g} s.",
    "`leaktop report --debug-dir` names a recording's frames later.",
)
NAMING_FAILED = Cause(
    "naming-failed",
    "Some frames could not be named: {reason}.",
    "`leaktop report --debug-dir` names a recording's frames later.",
)
SYMBOLS_DAMAGED = Cause(
    "symbols-damaged",
    "Some frames lack names: {reason}",
    "Install the debug files, or give them to `leaktop report --debug-dir`.",
)
SYMBOLS_UNREADABLE = Cause(
    "symbols-unreadable",
    "Some frames in {path} lack names: {reason}",
    "Install the debug files, or give them to `leaktop report --debug-dir`.",
)
LINES_UNREADABLE = Cause(
    "lines-unreadable",
    "Some frames lack source lines and inlined functions: {reason}",
    "Install the debug files, or give them to `leaktop report --debug-dir`.",
)
DEBUG_FILE_UNUSABLE = Cause(
    "debug-file-unusable",
    "A debug file for {path} was not used: {reason}",
    "Install the one that was built with that file.",
)
DEBUG_ROOT_UNREADABLE = Cause(
    "debug-root-unreadable",
    "Debug files in the target's root cannot be read ({reason}).",
    "Copy them out, and give them to `leaktop report --debug-dir`.",
)
DEBUGINFOD_FAILED = Cause(
    "debuginfod-failed",
    "Some debug files could not be fetched by debuginfod ({reason}).",
    "Check DEBUGINFOD_URLS, and that libdebuginfod1 or elfutils-debuginfod-client is installed.",
)
DEBUG_DIR_UNUSED = Cause(
    "debug-dir-unused",
    "No debug file in {directories} added a name or a line.",
    "Check that they belong to the builds that were recorded.",
)
DEBUG_FILE_OF_ANOTHER_BUILD = Cause(
    "debug-file-of-another-build",
    "{file} was not used: its build id is {offered}, and the recording has {recorded}.",
    "Give the debug file of the very build that was recorded; a rebuild seldom has the same id.",
)
MORE_FILES_UNUSABLE = Cause(
    "more-files-unusable",
    "More files have unusable symbols than are listed here.",
    "Mend those that are listed, and look again.",
)
