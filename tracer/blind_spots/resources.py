"""What is missed of descriptors and mappings."""

from tracer.blind_spots import Cause

SYSTEM_CALLS_UNWATCHED = Cause(
    "system-calls-unwatched",
    "Descriptors and mappings are counted, but get no stacks. {reason}",
    "`leaktop doctor` shows what this kernel lacks.",
)
RESOURCES_GREW_UNWATCHED = Cause(
    "resources-grew-unwatched",
    "Descriptors or mappings have grown, and get no stacks and so no verdict. {reason}",
    "`leaktop doctor` shows what this kernel lacks.",
    could_hide_leak=True,
)
DESCRIPTORS_UNEXPLAINED = Cause(
    "descriptors-unexplained",
    "{count:,} more {descriptors_are} open than the sites account for. Stacks for descriptors are taken "
    "only once their number has begun to grow.",
    "If they leak, a longer run shows where.",
)
MAPPINGS_UNEXPLAINED = Cause(
    "mappings-unexplained",
    "{size} more is mapped than the sites account for, perhaps by the allocator. Stacks for mappings are "
    "taken only once their size has begun to grow.",
    "If they leak, a longer run shows where.",
)
SYSTEM_CALLS_SAMPLED = Cause(
    "system-calls-sampled",
    "To keep within the budget, system calls were watched for as little as {share:.1%} of the time. "
    "Figures for descriptors and mappings are estimates, and a rare leak may be missing.",
    "Raise --budget.",
)
SYSTEM_CALLS_DROPPED = Cause(
    "system-calls-dropped",
    "{count:,} changes to descriptors and mappings came too fast to be recorded.",
    "Take their figures as estimates.",
)
