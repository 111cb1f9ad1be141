"""One moment of a run, packed small.

The file format calls that a sample, and so does this package. It has nothing to do with the allocations that
the engines sample.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tracer import command_line
from tracer.model import Snapshot, Source, Target, Verdict
from tracer.series import surplus
from tracer.store import codec, limits

COLUMNS = ("id", "live_bytes", "live_blocks", "bytes_error", "allocated_blocks", "exact", "verdict")
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
_ELSEWHERE = ("sites", "findings", "heap", "emptied")  # fields of a snapshot that have tables of their own
_WIDTH = 8  # bytes in a value
_HUGE = 2**62  # stands for an infinite error, and still fits a value
# Saving from the live view reads every site's history at once, which should take about a second.
_MOST_PAST_VALUES, _FEWEST_PAST_SAMPLES = 2_000_000, 32


class Sample(NamedTuple):
    """A row of the table `samples`."""

    seconds: float
    resident_bytes: int | None
    summary: str | None  # None where only the bytes are known: in history saved from the live view
    sites: bytes

    @property
    def size(self) -> int:
        return len(self.sites) + len(self.summary or "")


class Summary(NamedTuple):
    """What a sample's JSON holds."""

    snapshot: Snapshot  # without what has a table of its own
    heap_seconds: float | None  # which of the scans is the snapshot's
    has_emptied: bool


def take_sample(snapshot: Snapshot) -> Sample:
    sites = snapshot.sites
    codes = {verdict: code for code, verdict in enumerate(VERDICTS)}
    columns: dict[str, ArrayLike] = {
        name: np.fromiter(map(attrgetter(name), sites), np.float64, len(sites)) for name in COLUMNS[:-1]
    }
    columns["verdict"] = np.fromiter((codes[site.verdict] for site in sites), np.float64, len(sites))
    resident = snapshot.memory.resident_bytes if snapshot.memory else None
    return Sample(snapshot.seconds, resident, _pack_summary(snapshot), pack_sites(columns))


def past_samples(source: Source, snapshot: Snapshot, most: int) -> list[Sample]:
    """What led up to `snapshot`, from a source's histories. Those hold one figure a site."""
    sites = snapshot.sites
    resident = source.resident_history()
    times = source.history(sites[0].id).seconds if sites else resident.seconds
    sizes = {float(seconds): len(sites) for seconds in times if seconds < snapshot.seconds}
    moments = sorted(sizes.keys() - surplus(sizes, most, _MOST_PAST_VALUES, _FEWEST_PAST_SAMPLES))
    held = np.zeros((len(moments), len(sites)))
    for column, site in enumerate(sites):
        if len((series := source.history(site.id)).seconds):
            held[:, column] = np.interp(moments, series.seconds, series.values, left=0)
    ids = np.array([site.id for site in sites])
    is_descriptor = np.array([site.stack.kind == "fd" for site in sites], bool)
    return [
        Sample(
            seconds,
            round(float(np.interp(seconds, resident.seconds, resident.values)))
            if len(resident.seconds)
            else None,
            None,
            pack_sites({"id": ids, "live_bytes": row * ~is_descriptor, "live_blocks": row * is_descriptor}),
        )
        for seconds, row in zip(moments, held)
    ]


def pack_sites(columns: Mapping[str, ArrayLike]) -> bytes:
    """Columns that are left out are stored as zeros.

    The sites are sorted by id, and each id is stored as the step from the last. Each column is then cut into
    planes: the lowest byte of every value, then the next, for as many as its largest value needs. Bytes of
    equal significance are much alike, so the planes compress well. The columns' widths come first.
    """
    order = np.argsort(np.asarray(columns["id"]))
    table = np.zeros((len(COLUMNS), len(order)), "<i8")
    for name, values in columns.items():
        table[COLUMNS.index(name)] = np.ceil(np.nan_to_num(np.asarray(values)[order], posinf=_HUGE))
    table[0] = np.diff(table[0], prepend=0)
    widths = [(int(column.view("<u8").max(initial=1)).bit_length() + 7) // 8 for column in table]
    planes = (column.view(np.uint8).reshape(-1, _WIDTH).T[:width] for column, width in zip(table, widths))
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    return compressor.compress(bytes(widths) + b"".join(p.tobytes() for p in planes)) + compressor.flush()


def unpack_sites(
    packed: bytes, most_sites: int, names: Sequence[str] = COLUMNS
) -> dict[str, NDArray[np.int64]]:
    """The named columns, in the order of the sites' ids."""
    data = limits.inflate(packed, len(COLUMNS) * (1 + _WIDTH * most_sites), "a sample")
    widths = data[: len(COLUMNS)]
    planes = np.frombuffer(data, np.uint8, offset=len(COLUMNS)).reshape(sum(widths), -1)
    columns = {}
    for name in names:
        index = COLUMNS.index(name)
        values = np.zeros((planes.shape[1], _WIDTH), np.uint8)
        for place in range(widths[index]):
            values[:, place] = planes[sum(widths[:index]) + place]
        column = values.view("<i8").ravel()
        columns[name] = column.cumsum() if name == "id" else column
    return columns


def _pack_summary(snapshot: Snapshot) -> str:
    snapshot = snapshot._replace(parts=tuple(part._replace(heap=None) for part in snapshot.parts))
    fields = {
        name: codec.plain(value) for name, value in snapshot._asdict().items() if name not in _ELSEWHERE
    }
    fields["heap_seconds"] = snapshot.heap and snapshot.heap.seconds
    fields["has_emptied"] = snapshot.emptied is not None
    fields["arguments"] = command_line.shows_arguments()
    return codec.dumps(fields)


def _without_arguments(target: Target) -> Target:
    return target._replace(command=command_line.without_arguments(target.command))


def unpack_summary(text: str) -> Summary:
    fields = {name: value for name, value in json.loads(text).items() if name not in _ELSEWHERE}
    fields["blind_spots"] = [
        {"code": None, "sentence": spot} if isinstance(spot, str) else spot  # Format 1 has only the sentence.
        for spot in fields.get("blind_spots", ())
    ]
    snapshot: Snapshot = codec.reader("Snapshot")(fields | {"sites": []})
    if fields.get("arguments", True) and not command_line.shows_arguments():  # Format 1 always has them.
        parts = tuple(part._replace(target=_without_arguments(part.target)) for part in snapshot.parts)
        snapshot = snapshot._replace(target=_without_arguments(snapshot.target), parts=parts)
    return Summary(snapshot, fields.get("heap_seconds"), bool(fields.get("has_emptied")))
