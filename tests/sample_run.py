"""A made-up run with one of everything, for the tests of the views."""

from tracer.blind_spots import BlindSpot
from tracer.model import (
    Block,
    BlockGroup,
    Cost,
    Evidence,
    Finding,
    Forecast,
    Frame,
    Growth,
    Heap,
    Loss,
    Memory,
    Owner,
    Reachability,
    Series,
    Share,
    Site,
    Snapshot,
    Stack,
    Suppressed,
    Target,
    TypeShare,
)

HOSTILE = "\x1b]0;owned\x07[red]x[/] </script><img src=x onerror=alert(1)>\u202e\n("
LIBRARY = "/usr/lib/libqueue.so"
PUSH_BACK = "void std::vector<Job, std::allocator<Job> >::_M_realloc_insert<Job const&>(Job*, Job const&)"


def frame(function, module="/usr/sbin/queued", **facts):
    return Frame(function, module, 0x1234, build_id="b1d" + str(len(module)), **facts)


def site(number, *frames, kind="heap", allocator="malloc", lead=0, complete=True, **facts):
    frames = (*(frame(each) if isinstance(each, str) else each for each in frames), frame("main"))
    facts = {"live_bytes": 1000, "live_blocks": 10, "verdict": "steady", "age": 12.0, **facts}
    return Site(number, Stack(kind, allocator, frames, complete, lead), **facts)


def finding(*sites, frames=None):
    first = sites[0]
    fields = ("live_bytes", "live_blocks", "bytes_per_second", "rate_error", "blocks_per_second")
    totals = (sum(getattr(each, field) for each in sites) for field in fields)
    return Finding(
        frames or first.stack.frames[first.stack.lead :], sites, first.stack.kind, first.verdict, *totals
    )


LOAD = frame("Digest::load(char const*)", LIBRARY, file="/src/digest.cpp", line=69)
LOST = [
    site(
        number,
        frame(PUSH_BACK, LIBRARY, inlined=True),
        LOAD,
        route,
        allocator="operator new",
        lead=1,
        verdict="lost",
        live_bytes=30_000,
        live_blocks=60,
        allocated_blocks=60,
        bytes_per_second=500.0,
        rate_error=10.0,
        reachability=Reachability(20_000, 10_000, 60, 0, type="Job"),
    )
    for number, route in ((1, "on_command(int)"), (2, frame(None)))
]
CACHE = site(
    3,
    "Sessions::remember(Key const&)",
    verdict="growing",
    live_bytes=2_000_000,
    live_blocks=500,
    exact=False,
    bytes_error=100_000.0,
    bytes_per_second=2000.0,
    reachability=Reachability(0, 0, 0, 2_000_000, holder=("session_cache", "Node")),
)
SOCKETS = site(
    4,
    "dial()",
    kind="fd",
    allocator="socket",
    verdict="growing",
    live_bytes=0,
    live_blocks=30,
    blocks_per_second=0.5,
    rate_error=0.05,
    refers_to=(("TCP 127.0.0.1:9618", 30),),
)
TABLE = site(5, "load_config()", live_bytes=9_000_000, live_blocks=1, age=60.0)
YOUNG = site(6, "parse(char*)", verdict="undecided", complete=False, age=0.5)


def snapshot(**changes):
    return Snapshot(
        Target(4242, "queued -f", "submit1", (("kernel", "6.1.0"), ("leaktop", "0.1.0"))),
        "gate",
        1_700_000_000.0,
        60.0,
        (*LOST, CACHE, SOCKETS, TABLE, YOUNG),
        (finding(*LOST, frames=(LOAD,)), finding(CACHE), finding(SOCKETS)),
        memory=Memory(90_000_000, 40_000_000, 30_000_000, 0, 108_000_000, "cgroup", 124, 1024),
        growth=Growth(12_000_000, 11_061_000, (("mapped files", 939_000),), ((LIBRARY, 1000.0),)),
        cost=Cost(0.006, 0.5, 2.0),
        smallest_leak=10.0,
        scanned=55.0,
    )._replace(**changes)


ROSE = Evidence("scans", 60_000, 60, 11, 0, 1e-4)
OWNERS = (
    Owner(("daemon", "jobs"), 20_000_000, 50_000, 10_000, (), "steady", 0, container="std::vector<Job*>"),
    Owner(
        ("session_cache",),
        8_000_000,
        2000,
        2000,
        (TypeShare("Session", 7_000_000, 2000),),
        "growing",
        2000,
        evidence=ROSE,
        container="std::map",
    ),
    Owner(("daemon", "names"), 3_000_000, 30_000, verdict="growing", bytes_per_second=1000, evidence=ROSE),
    Owner(("daemon",), 4000, 3, verdict="steady", bytes_per_second=0),
)
LOSSES = (Loss("Ticket", 48, 1000, "lost", 100, evidence=ROSE, probable_blocks=10),)
HEAP = Heap(55, 31_052_000, 83_003, OWNERS, LOSSES, 500_000, 600_000, "growing", 3100, scans=12)
# Scans or the kernel alone found these.
HOARD = Finding((), (), "heap", "growing", 3_000_000, 30_000, 1000, 0, 10, ("daemon", "names"), evidence=ROSE)
UNTRACED = Finding((), (), "heap", "lost", 48_000, 1000, 100, 0, 2, type="Ticket", sizes=(48,))
UNEXPLAINED = Finding((), (), "mmap", "growing", 24_000, 0, 400, 0, 0)


def scanned_snapshot(**changes):
    """A run whose scans have named the owners."""
    cache = CACHE._replace(reachability=Reachability(0, 0, 0, 2_000_000, holder=("session_cache",)))
    owned = finding(cache)._replace(owner=("session_cache",), piled_bytes=8_000_000, evidence=ROSE)
    account = (Share("findings", 3100), Share("unexplained", 400))
    growth = Growth(210_000, 186_000, (), (), None, 3500, "growing", ROSE, account, 3100, 3000)
    return snapshot(
        sites=(cache, TABLE),
        findings=(UNTRACED, owned, HOARD, UNEXPLAINED),
        heap=HEAP,
        growth=growth,
        forecasts=(Forecast("cgroup", 3500 * 3600, 3500),),
    )._replace(**changes)


def hostile_snapshot():
    where = Frame(HOSTILE, HOSTILE, 1, HOSTILE, 1, build_id=HOSTILE)
    scan = Reachability(1, 1, 1, 1, (HOSTILE,), HOSTILE)
    facts = {"verdict": "lost", "bytes_per_second": 5.0, "reachability": scan, "refers_to": ((HOSTILE, 1),)}
    bad = site(1, where, where._replace(language="python"), allocator=HOSTILE, **facts)
    hoard = HOARD._replace(owner=(HOSTILE,), type=HOSTILE, note=HOSTILE, bytes_per_second=0.1)
    owner = Owner(
        (HOSTILE,), 10**8, 1, 1, (TypeShare(HOSTILE, 10**8, 1),), "growing", 9999, container=HOSTILE
    )
    return snapshot(
        target=Target(1, HOSTILE, HOSTILE, ((HOSTILE, HOSTILE),)),
        engine=HOSTILE,
        sites=(bad,),
        findings=(finding(bad), hoard, UNTRACED._replace(type=HOSTILE, bytes_per_second=0.1)),
        heap=HEAP._replace(owners=(owner, *OWNERS), losses=(Loss(HOSTILE, 8, 1),)),
        blind_spots=(BlindSpot("hostile", HOSTILE),),
        lost_earlier=(BlockGroup(HOSTILE, 8, 1, origin=1),),
        suppressed=(Suppressed(HOSTILE, 1, 1, 1),),
        growth=Growth(2, 1, ((HOSTILE, 1),), ((HOSTILE, 1.0),), HOSTILE),
    )


class Recorded:
    """Each site has risen at its rate to what it holds now."""

    def __init__(self, latest):
        self.snapshot = latest

    def latest(self):
        return self.snapshot

    def _line(self, last, rate):
        end = self.snapshot.seconds
        seconds = [end * step / 30 for step in range(31)]
        return Series(seconds, [max(0, last - rate * (end - second)) for second in seconds])

    def history(self, site_id):
        one = next(each for each in self.snapshot.sites if each.id == site_id)
        if one.stack.kind == "fd":
            return self._line(one.live_blocks, one.blocks_per_second)
        return self._line(one.live_bytes, one.bytes_per_second)

    def resident_history(self):
        return self._line(40_000_000, 200_000)

    def scans(self):
        def earlier(heap, seconds):
            owners = (
                each._replace(bytes=each.bytes - seconds * (each.bytes_per_second or 0))
                for each in heap.owners
            )
            return heap._replace(seconds=heap.seconds - seconds, owners=tuple(owners))

        return [earlier(self.snapshot.heap, seconds) for seconds in (50, 25, 0)] if self.snapshot.heap else []

    def blocks(self, site_id):
        return []


class Live(Recorded):
    progress = None

    def blocks(self, site_id):
        return [Block(4096 * age, 512 if age % 3 else 640, age, 2) for age in range(30)]

    def request_scan(self):
        self.progress = 0.25

    def scan_progress(self):
        return self.progress
