"""What a scan of the heap cannot see."""

from tracer.blind_spots import Cause

_NOT_CHECKED = "Reachability was not checked: "

# With one of these, the scan has no answer.
SCAN_INTERRUPTED = Cause(
    "scan-interrupted",
    _NOT_CHECKED + "the scan was interrupted.",
    "Scan again, and let it finish.",
    could_hide_leak=True,
)
MEMORY_OUT_OF_REACH = Cause(
    "memory-out-of-reach", _NOT_CHECKED + "{reason}", "{remedy}", could_hide_leak=True
)
NO_KNOWN_HEAP = Cause(
    "no-known-heap",
    _NOT_CHECKED + "no heap of an allocator that leaktop can read was found.",
    "`leaktop mem` shows where the memory is.",
    could_hide_leak=True,
)
FOREIGN_MALLOC = Cause(
    "foreign-malloc",
    _NOT_CHECKED + "the target's malloc is that of {module}, whose heap leaktop cannot read.",
    "A trace still shows what grows.",
    could_hide_leak=True,
)
HEAP_INCONSISTENT = Cause(
    "heap-inconsistent",
    _NOT_CHECKED
    + "the heap is inconsistent at {address:#x} (corrupt, or the target is stopped inside malloc).",
    "If the target is stopped, let it run and scan again.",
    could_hide_leak=True,
)
HEAP_IN_SWAP = Cause(
    "heap-in-swap",
    _NOT_CHECKED + "part of the heap is in swap, and reading it would bring that back.",
    "`leaktop scan --swap-in` does so.",
    could_hide_leak=True,
)
SCAN_OUT_OF_MEMORY = Cause(
    "scan-out-of-memory",
    _NOT_CHECKED + "leaktop ran out of memory.",
    "A scan needs about a tenth of the heap's size.",
    could_hide_leak=True,
)
SCAN_UNSETTLED = Cause(
    "scan-unsettled",
    _NOT_CHECKED + "the target moves its pointers too fast for the answer to settle.",
    "Scan again when it is less busy.",
    could_hide_leak=True,
)

# With one of these, the scan has left out a part of the heap.
SECOND_MALLOC = Cause(
    "second-malloc",
    "Reachability was not checked for the blocks of {module}, which has a malloc of its own.",
    "A trace shows what grows there.",
)
MOSTLY_UNJUDGED = Cause(
    "mostly-unjudged",
    "Only {share} of the target's {total} of private memory could be checked: {size} is {what}.",
    "It may be a pool, or a runtime's own heap. `leaktop mem -d 1m` shows whether it grows.",
    could_hide_leak=True,
)
ONLY_TRACED_JUDGED = Cause(
    "only-traced-judged",
    "Only the traced blocks were checked, and none has an owner: {reason}",
    "A leak from before the attach is not seen, and a lost block may pass for a held one.",
    could_hide_leak=True,
)
JEMALLOC_UNREAD = Cause(
    "jemalloc-unread",
    "The blocks of {module} were not checked: its jemalloc is damaged, or of an unknown build.",
    "jemalloc 5.2 and 5.3 can be read, if built for pages of 4 KiB. `leaktop mem` shows whether it grows.",
    could_hide_leak=True,
)
PYTHON_OBJECTS_UNREAD = Cause(
    "python-objects-unread",
    "{module} is {build}, so its objects were not checked.",
    "They can be read in ordinary builds of CPython 3.{oldest} to 3.{newest}.",
    could_hide_leak=True,
)
PYTHON_OBJECTS_ELSEWHERE = Cause(
    "python-objects-elsewhere",
    "Python's objects were not recognised, as happens under its debug hooks and with mimalloc.",
    "Run the program without -X dev and PYTHONMALLOC.",
    could_hide_leak=True,
)
MAPPED_BLOCKS_LEFT_OUT = Cause(
    "mapped-blocks-left-out",
    "{size} of mmapped blocks could not be told from other mappings, and was left out.",
    "A trace shows whether large blocks pile up.",
    could_hide_leak=True,
)
MAIN_HEAP_LEFT_OUT = Cause(
    "main-heap-left-out",
    "malloc's main heap is in several stretches, and {size} of it was not found and was left out.",
    "A trace shows what grows there.",
    could_hide_leak=True,
)
FILE_LIST_UNKNOWN = Cause(
    "file-list-unknown",
    "glibc's list of FILEs was not found, so the newest lost FILE counts as held.",
    "Count one more lost FILE than is shown, at most.",
)

# With one of these, something that may hold blocks could not be read. They are given only if there are
# losses.
_PROBABLE = " So the losses are only probable."
REGISTERS_UNREAD = Cause(
    "registers-unread",
    "A register can hold the only pointer to a block, and some could not be read. {reason}" + _PROBABLE,
    "A loss that rises under `leaktop scan --duration` is more likely real.",
)
IO_URING_UNREAD = Cause(
    "io-uring-unread",
    "The target uses {interface}, whose pending requests can hold blocks and cannot be read." + _PROBABLE,
    "A real leak keeps growing: `leaktop scan --duration 1m` tells.",
)
KERNEL_ROOTS_UNREAD = Cause(
    "kernel-roots-unread",
    "The {what} can hold blocks, and could not be read ({reason})." + _PROBABLE,
    "A loss that rises under `leaktop scan --duration` is more likely real.",
)
CORE_LACKS_ROOTS = Cause(
    "core-lacks-roots",
    "A core lacks the pointers that the kernel kept for the process, as for epoll and timers." + _PROBABLE,
    "Scan the live process to be certain.",
)
SHARED_MAPPING_UNREAD = Cause(
    "shared-mapping-unread",
    "Of the shared mapping {path}, only the pages that the target has in use were read." + _PROBABLE,
    "A loss that rises under `leaktop scan --duration` is more likely real.",
)
PAGES_IN_SWAP = Cause(
    "pages-in-swap",
    "{size} of the target is in swap, and was left there." + _PROBABLE,
    "`leaktop scan --swap-in` reads it.",
)
PAGES_UNREADABLE = Cause(
    "pages-unreadable",
    "{size} of the target's memory could not be read, as at {address:#x}." + _PROBABLE,
    "A loss that rises under `leaktop scan --duration` is more likely real.",
)

MODULE_NOT_FOUND = Cause(
    "core-module-missing",
    "No file here has the build of {path} that the core's process ran. Its globals and types have no names.",
    "Give the folder that has it with --debug-dir.",
)

ENDED_BETWEEN_SCANS = Cause(
    "ended-between-scans",
    "The target ended before the time was up. The figures are from its last scan.",
    "Give a shorter --duration.",
)
LAST_SCAN_FAILED = Cause(
    "last-scan-failed",
    "The figures are from an earlier scan, since the last one failed. {reason}",
    "Scan again for fresh ones.",
)
