"""What `leaktop mem` cannot measure."""

from tracer.blind_spots import Cause

HEAP_NOT_MEASURED = Cause(
    "heap-not-measured",
    "What the heap has in use and free is not known: {reason}.",
    "The other figures hold.",
)
HUGETLB_PAGES = Cause(
    "hugetlb-pages",
    "{size} is in hugetlb pages, which the kernel does not count as resident.",
    "Add it to the resident size.",
)
PRIVATE_MEMORY_REFUSED = Cause(
    "private-memory-refused",
    "The private memory of {count:,} of the processes can be read only by root.",
    "Run leaktop with sudo.",
)
EXITED_BEFORE_BREAKDOWN = Cause(
    "exited-before-breakdown",
    "It exited before its memory could be broken down.",
    "Give a shorter --duration.",
)
JOBS_WITHOUT_GROUP = Cause(
    "job-without-cgroup",
    "There is no control group for {count:,} of the jobs, so a process that left its parent may be missing.",
    "Let HTCondor use control groups: see its BASE_CGROUP.",
)
