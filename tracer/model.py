"""The one immutable model that views, exports and the store know.

Text in it comes from the target as it was: whatever shows it must escape it.
What is not known is None, never a guess. Errors are one standard deviation.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from tracer.blind_spots import BlindSpot

Kind = Literal["heap", "file", "object", "fd", "mmap"]
ON_HEAP: tuple[Kind, ...] = ("heap", "file", "object")  # the kinds whose blocks a scan can judge
Verdict = Literal["lost", "growing", "steady", "undecided"]
LEAKING: tuple[Verdict, ...] = ("lost", "growing")
OwnerPath = tuple[str, ...]  # leads inward from a root, such as ("SecMan::m_default_session_cache",)
# The owner of blocks that are in use, but whose holder moved or let go while the scan ran. It is never a bug.
UNPLACED: OwnerPath = ("(in motion during the scan)",)


class Evidence(NamedTuple):
    """What a verdict rests on: how a level moved over the span that was judged."""

    witness: Literal["trace", "scans", "kernel"]  # which of them measured the level
    gain: float  # bytes; for descriptors, their number
    seconds: float
    rises: int  # from one reading to the next
    falls: int
    chance: float  # that a level with no growth would have looked like this, among all that were judged


class Frame(NamedTuple):
    function: str | None
    module: str | None  # its path, as the target sees it
    offset: int | None  # an ELF address inside the call instruction, as addr2line takes it
    file: str | None = None
    line: int | None = None
    language: Literal["native", "python"] = "native"
    inlined: bool = False  # into the next frame, whose module and offset it shares
    build_id: str | None = None
    symbol: str | None = None  # the mangled name, where it differs from `function`


class Stack(NamedTuple):
    kind: Kind
    allocator: str  # the function that the program called: "malloc", "operator new[]", "fdopen", "socket"
    frames: tuple[Frame, ...]  # innermost first, from the allocator's caller
    complete: bool  # it reaches the thread's start
    lead: int = 0  # index of the program's own function: the first frame outside the runtimes

    def passes_through(self, module_text: str) -> bool:
        return any(module_text in os.path.basename(frame.module or "") for frame in self.frames)


class Reachability(NamedTuple):
    """What a scan found of one site's blocks, weighted like its totals."""

    direct_bytes: int  # lost, and no other lost block points to them
    indirect_bytes: int  # only lost blocks point to them
    lost_blocks: int
    held_bytes: int
    holder: OwnerPath = ()  # the owner of most of its held bytes
    type: str | None = None
    usable_bytes: int = 0  # of the lost and held blocks together; the other sizes are those asked for
    owners: tuple[tuple[OwnerPath, int], ...] = ()  # each with its held bytes, the largest first
    lost_groups: tuple[tuple[str | None, int, int], ...] = ()  # type, usable size and lost blocks
    is_reused: bool = False  # its blocks are Python objects that another line may have got from a free list


class Site(NamedTuple):
    """One stack and what it holds. Descriptors have blocks but no bytes."""

    id: int  # stays the same throughout a run
    stack: Stack
    live_bytes: int
    live_blocks: int
    bytes_error: float = 0.0
    exact: bool = True  # every call was recorded
    allocated_blocks: int = 0
    freed_blocks: int = 0
    age: float | None = None  # mean age of the live blocks, in seconds
    verdict: Verdict = "undecided"
    bytes_per_second: float = 0.0
    rate_error: float = 0.0  # of bytes_per_second; for descriptors, of blocks_per_second
    blocks_per_second: float = 0.0
    reachability: Reachability | None = None
    refers_to: tuple[tuple[str, int], ...] = ()  # what its descriptors are open on, and how many each
    pid: int | None = None  # set when a run follows several processes
    evidence: Evidence | None = None
    peak: int | None = None  # the highest value in its history; only for a site that was emptied


class Finding(NamedTuple):
    """One suspected bug: the sites that share its code or its owner.

    One that scans alone found has no sites and no frames. So has growth that nothing explains.
    """

    frames: tuple[Frame, ...]  # the shared code, led by the program's own function
    sites: tuple[Site, ...]  # the most suspicious first
    kind: Kind
    verdict: Verdict
    live_bytes: int
    live_blocks: int
    bytes_per_second: float
    rate_error: float
    blocks_per_second: float
    owner: OwnerPath | None = None
    type: str | None = None  # of its blocks
    sizes: tuple[int, ...] = ()  # the usable sizes of its lost blocks, those with the most bytes first
    piled_bytes: int | None = None  # all that its owner holds or that is lost like it, however old
    evidence: Evidence | None = None
    note: str | None = None  # a sentence that qualifies it
    pid: int | None = None  # set when a run follows several processes

    @property
    def is_unexplained(self) -> bool:
        """Whether it is measured growth for which no site, owner or loss accounts."""
        return not self.sites and self.owner is None and self.verdict != "lost"


class TypeShare(NamedTuple):
    """The blocks of one type within an owner."""

    type: str | None
    bytes: int
    blocks: int


class Owner(NamedTuple):
    """A root or a container, with all the blocks that hang from it. Sizes are usable sizes."""

    path: OwnerPath
    bytes: int
    blocks: int
    elements: int | None = None  # None unless it is a container
    types: tuple[TypeShare, ...] = ()  # the largest few
    verdict: Verdict = "undecided"
    bytes_per_second: float | None = None  # net; None after a single scan
    rate_error: float = 0.0
    evidence: Evidence | None = None
    container: str | None = None  # what kind it is, such as "std::unordered_map" or "linked structure"
    spare_bytes: int = 0  # of `bytes`: room that a vector or a string has reserved and not yet filled
    untouched_bytes: int = 0  # of `bytes`, roughly: the pages of its large blocks that were never used
    bounded_blocks: int = 0  # of `blocks`: those in a cache of fixed size. Their bytes count as spare.


class Loss(NamedTuple):
    """The lost blocks of one type and usable size, however old."""

    type: str | None
    size: int
    blocks: int
    verdict: Verdict = "undecided"  # `lost` if they keep rising
    bytes_per_second: float | None = None  # net; None after a single scan
    rate_error: float = 0.0
    evidence: Evidence | None = None
    probable_blocks: int = 0  # see BlockGroup
    indirect_blocks: int = 0  # likewise

    @property
    def bytes(self) -> int:
        return self.size * self.blocks


class Surplus(NamedTuple):
    """A Python object that is held, and has many more references than there are pointers to it."""

    what: str  # such as "one dict" or "the class Event"
    address: int  # by which it is known from scan to scan
    references: int  # beyond the pointers
    verdict: Verdict = "undecided"
    per_second: float | None = None


class Coverage(NamedTuple):
    """How much of a process's private memory, resident or swapped, a scan has judged."""

    judged_bytes: int
    rest: tuple[tuple[str, int], ...] = ()  # such as ("thread stacks", 4096); the largest first

    @property
    def private_bytes(self) -> int:
        return self.judged_bytes + sum(size for _, size in self.rest)

    @property
    def share(self) -> float:
        return self.judged_bytes / max(self.private_bytes, 1)


class Heap(NamedTuple):
    """What is kept of one scan. Its rates and verdicts come from comparing it with the scans before it."""

    seconds: float  # since the attach
    live_bytes: int  # the lost ones included
    live_blocks: int
    owners: tuple[Owner, ...] = ()  # the largest first
    losses: tuple[Loss, ...] = ()  # likewise
    free_bytes: int | None = None  # that the allocator keeps
    overhead_bytes: int | None = None  # the allocator's headers and padding
    verdict: Verdict = "undecided"  # of all the blocks in use
    bytes_per_second: float | None = None
    scans: int = 1  # how many were compared
    surpluses: tuple[Surplus, ...] = ()  # the largest few
    coverage: Coverage | None = None

    @property
    def lost_bytes(self) -> int:
        return sum(loss.bytes for loss in self.losses)


class Job(NamedTuple):
    """An HTCondor job, as its starter knows it."""

    id: str | None  # such as "123.0"
    slot: str | None  # such as "slot1_2"
    owner: str | None  # who submitted it, whatever account it runs as

    def __str__(self) -> str:
        """Such as "job 123.0 of alice in slot1_2"."""
        parts = ("job", self.id, self.owner and f"of {self.owner}", self.slot and f"in {self.slot}")
        return " ".join(filter(None, parts))


class Target(NamedTuple):
    pid: int
    command: str
    host: str = ""
    versions: tuple[tuple[str, str], ...] = ()  # such as ("kernel", "6.1.0"), ("leaktop", "0.1.0")
    job: Job | None = None


LimitName = Literal["host", "cgroup", "memory.high", "address space", "data", "mappings", "descriptors"]


class Memory(NamedTuple):
    virtual_bytes: int
    resident_bytes: int
    anonymous_bytes: int  # the resident part that no file or shared memory backs
    swap_bytes: int
    headroom_bytes: int | None = None  # until the cgroup's limit or the host's memory is reached
    limited_by: Literal["cgroup", "host"] | None = None
    descriptors: int | None = None
    descriptor_limit: int | None = None
    data_bytes: int | None = None  # its private writable mappings, which `ulimit -d` limits
    mappings: int | None = None
    rooms: tuple[tuple[LimitName, int], ...] = ()  # what is left under each limit that it has
    has_collector: bool = False  # a garbage collector has a heap of its own in it, which scans cannot read


class Share(NamedTuple):
    """One row of the account of growth."""

    # "not resident" is negative: what the findings gain, but never touch or take from free space.
    # "hidden" is that of findings which a suppression or a filter hides.
    what: Literal["findings", "hidden", "allocator overhead", "free space", "not resident", "unexplained"]
    bytes_per_second: float


class Growth(NamedTuple):
    """Where the growth went.

    `explained_bytes` and `rest` add up to `resident_bytes`, which counts from the attach. The rows of
    `account` add up to `bytes_per_second`.
    """

    resident_bytes: int
    explained_bytes: int  # by the listed sites
    rest: tuple[tuple[str, int], ...]  # such as ("mapped files", 4096)
    by_module: tuple[tuple[str, float], ...] = ()  # bytes a second, by the module of each site's lead
    advice: str | None = None
    bytes_per_second: float | None = None  # measured: of the process's own memory, resident or swapped
    verdict: Verdict = "undecided"  # of that memory
    evidence: Evidence | None = None
    account: tuple[Share, ...] = ()  # the largest first
    heap_bytes_per_second: float | None = None  # net, of all blocks in use; None before two scans
    process_seconds: float | None = None  # how long the process has run

    @property
    def unexplained_bytes_per_second(self) -> float | None:
        rows = (share.bytes_per_second for share in self.account if share.what == "unexplained")
        return None if self.bytes_per_second is None else sum(rows, 0.0)


class Forecast(NamedTuple):
    """When a limit is reached, if what counts toward it keeps its present rate."""

    limit: LimitName
    room: int  # what is left: bytes, or a number of descriptors or mappings
    per_second: float

    @property
    def seconds(self) -> float:
        return self.room / self.per_second


class Cost(NamedTuple):
    """CPU seconds a second."""

    added: float  # what tracing adds to the target
    target: float  # what the target uses for itself
    budget_percent: float | None
    seen_share: float = 1.0  # of the time, in which the engine saw allocations
    # A budget that would have kept the gate in; None if it never left.
    percent_to_see_all: float | None = None


class Suppressed(NamedTuple):
    rule: str
    sites: int
    live_bytes: int
    live_blocks: int


class BlockGroup(NamedTuple):
    """Heap blocks of one type and size, as a scan counted them."""

    type: str | None  # a C++ class or "FILE"
    size: int  # usable bytes of each: malloc does not keep the size that was asked for
    blocks: int
    indirect_blocks: int = 0  # of lost blocks: those that only other lost blocks point to
    origin: int | None = None  # the id of a traced site that makes such blocks
    probable_blocks: int = 0  # of lost blocks: those that a stale pointer or an unreadable root may yet hold

    @property
    def bytes(self) -> int:
        return self.size * self.blocks


class Filters(NamedTuple):
    """What the user chose to leave out, at the recording or since."""

    modules: tuple[str, ...] = ()  # Only stacks that pass through each of these are shown.
    suppressions: tuple[str, ...] = ()  # the files' names


SITE_BITS = 20  # in a run of several processes, a site's id has its process's number above these


class Part(NamedTuple):
    """What is one process's own, in a run of several. Fields that a snapshot has too mean the same."""

    number: int
    target: Target
    engine: str
    began: float  # seconds after the run did
    seconds: float
    ended: str | None = None  # why, if its trace ended before the run
    blind_spots: tuple[BlindSpot, ...] = ()
    memory: Memory | None = None
    growth: Growth | None = None
    cost: Cost | None = None
    smallest_leak: float | None = None
    scanned: float | None = None
    forecasts: tuple[Forecast, ...] = ()
    heap: Heap | None = None  # a recording keeps only the main process's
    earlier_findings: tuple[Finding, ...] = ()  # with no site, of the programs that it ran before an exec


class Snapshot(NamedTuple):
    target: Target
    engine: str
    started: float  # Unix time of the attach
    seconds: float  # since then
    sites: Sequence[Site]  # the most suspicious first
    findings: Sequence[Finding] = ()  # likewise
    blind_spots: tuple[BlindSpot, ...] = ()
    memory: Memory | None = None
    growth: Growth | None = None
    cost: Cost | None = None
    smallest_leak: float | None = None  # bytes a second that this run could have seen anywhere
    scanned: float | None = None  # value of `seconds` at the last reachability scan
    suppressed: tuple[Suppressed, ...] = ()
    ended: str | None = None  # why, in the last snapshot of a run
    lost_earlier: tuple[BlockGroup, ...] = ()  # lost, but not traced; the largest first
    heap: Heap | None = None  # as of the last scan; None if the heap was not walked
    forecasts: tuple[Forecast, ...] = ()  # the soonest first
    filters: Filters | None = None  # None in recordings of format 1
    # Sites that allocated and hold nothing, which show what code ran. Only a run's last snapshot has them.
    emptied: Sequence[Site] | None = None
    checked_processes: int | None = None  # how many a check has scanned; None for any other run
    parts: tuple[Part, ...] = ()  # of a run that takes in several processes; the main one first


class Series(NamedTuple):
    seconds: Sequence[float]
    values: Sequence[float]


class Block(NamedTuple):
    """A recorded block. It stands for `weight` like it."""

    address: int
    size: int
    age: float
    weight: int


class Source(Protocol):
    """A run, live or recorded, as the views read it. Safe to call from any thread."""

    def latest(self) -> Snapshot: ...

    def history(self, site_id: int) -> Series:
        """Live bytes over time; for descriptors, their number."""

    def resident_history(self) -> Series: ...

    def blocks(self, site_id: int) -> Sequence[Block]:
        """Empty for a recording."""

    def scans(self) -> Sequence[Heap]:
        """Those that are kept of the main process, oldest first."""


class LiveSource(Source, Protocol):
    def request_scan(self) -> None:
        """Start a reachability scan. A later snapshot carries its result."""

    def scan_progress(self) -> float | None:
        """From 0 to 1 while a scan runs."""
