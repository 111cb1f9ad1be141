"""One moment of a run, packed small, and the choice of which moments to keep."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tracer import command_line
from tracer.blind_spots import BlindSpot
from tracer.model import BlockGroup, Cost, Growth, Memory, Snapshot, Source, Suppressed, Target, Verdict

COLUMNS = ("id", "live_bytes", "live_blocks", "bytes_error", "allocated_blocks", "exact", "verdict")
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
_WIDTH = 8  # bytes in a value
_FEWEST_SAMPLES = 32  # whatever their size
_MOST_PAST_VALUES = 2_000_000
_RECENT_SHARE = 1 / 8  # of the run: spacing grows with age up to here, and is even before


class Sample(NamedTuple):
    """A row of the table `samples`."""

    seconds: float
    resident_bytes: int | None
    summary: str | None  # None where only the bytes are known: in history saved from the live view
    sites: bytes

    @property
    def size(self) -> int:
        return len(self.sites) + len(self.summary or "")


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
    moments = sorted(sizes.keys() - surplus(sizes, most, _MOST_PAST_VALUES))
    held = np.zeros((len(moments), len(sites)))
    for column, site in enumerate(sites):
        if len((series := source.history(site.id)).seconds):
            held[:, column] = np.interp(moments, series.seconds, series.values, left=0)
    ids = np.array([site.id for site in sites])
    counted = np.array([site.stack.kind == "fd" for site in sites], bool)
    return [
        Sample(
            seconds,
            round(float(np.interp(seconds, resident.seconds, resident.values)))
            if len(resident.seconds)
            else None,
            None,
            pack_sites({"id": ids, "live_bytes": row * ~counted, "live_blocks": row * counted}),
        )
        for seconds, row in zip(moments, held)
    ]


def pack_sites(columns: Mapping[str, ArrayLike]) -> bytes:
    """Columns that are left out are stored as zeros."""
    order = np.argsort(np.asarray(columns["id"]))
    table = np.zeros((len(COLUMNS), len(order)), "<i8")
    for name, values in columns.items():
        table[COLUMNS.index(name)] = np.ceil(np.nan_to_num(np.asarray(values)[order], posinf=2**62))
    table[0] = np.diff(table[0], prepend=0)
    # Bytes of equal significance side by side compress well, and the highest are not needed at all.
    widths = [(int(column.view("<u8").max(initial=1)).bit_length() + 7) // 8 for column in table]
    planes = (column.view(np.uint8).reshape(-1, _WIDTH).T[:width] for column, width in zip(table, widths))
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    return compressor.compress(bytes(widths) + b"".join(p.tobytes() for p in planes)) + compressor.flush()


def unpack_sites(packed: bytes, *names: str) -> list[NDArray[np.int64]]:
    """The named columns, in the order of the sites' ids."""
    data = zlib.decompress(packed)
    widths = data[: len(COLUMNS)]
    planes = np.frombuffer(data, np.uint8, offset=len(COLUMNS)).reshape(sum(widths), -1)
    columns = []
    for index in map(COLUMNS.index, names):
        values = np.zeros((planes.shape[1], _WIDTH), np.uint8)
        for place in range(widths[index]):
            values[:, place] = planes[sum(widths[:index]) + place]
        column = values.view("<i8").ravel()
        columns.append(column if index else column.cumsum())
    return columns


def _pack_summary(snapshot: Snapshot) -> str:
    summary = as_json(snapshot._replace(sites=(), findings=()))
    del summary["sites"], summary["findings"]
    summary["arguments"] = command_line.shows_arguments()
    return json.dumps(summary, separators=(",", ":"), default=lambda number: number.item())


def unpack_summary(summary: str) -> Snapshot:
    """A snapshot without its sites."""
    fields = json.loads(summary)
    snapshot: Snapshot = from_json(Snapshot, {**fields, "sites": ()})
    target: Target = from_json(Target, snapshot.target)
    if fields.get("arguments", True) and not command_line.shows_arguments():  # Format 1 always has them.
        target = target._replace(command=command_line.without_arguments(target.command))
    return snapshot._replace(
        target=target,
        blind_spots=tuple(map(_blind_spot, snapshot.blind_spots)),
        memory=from_json(Memory, snapshot.memory),
        growth=from_json(Growth, snapshot.growth),
        cost=from_json(Cost, snapshot.cost),
        suppressed=tuple(from_json(Suppressed, entry) for entry in snapshot.suppressed),
        lost_earlier=tuple(from_json(BlockGroup, group) for group in snapshot.lost_earlier),
    )


def _blind_spot(stored: Any) -> BlindSpot:
    """Format 1 has only the sentence."""
    return BlindSpot(None, stored) if isinstance(stored, str) else from_json(BlindSpot, stored)


def as_json(value: Any) -> Any:
    """Named tuples become objects, so that a field can be added without a new format."""
    if hasattr(value, "_fields"):
        return {name: as_json(item) for name, item in zip(value._fields, value)}
    return [as_json(item) for item in value] if isinstance(value, (tuple, list)) else value


def from_json(model: Any, fields: Any) -> Any:
    if fields is None:
        return None
    return model(**{name: _frozen(value) for name, value in fields.items() if name in model._fields})


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def surplus(sizes: Mapping[float, int], most_samples: int, most_bytes: int) -> Sequence[float]:
    """The times of the samples to drop, given each one's size in order of time. Both ends always stay."""
    seconds = np.fromiter(sizes, np.float64, len(sizes))
    total = sum(sizes.values())
    dropped = []
    while len(seconds) > most_samples or (total > most_bytes and len(seconds) > _FEWEST_SAMPLES):
        gap_left_behind = seconds[2:] - seconds[:-2]
        age = np.minimum(seconds[-1] - seconds[1:-1], (seconds[-1] - seconds[0]) * _RECENT_SHARE)
        least_missed = 1 + int(np.argmin(gap_left_behind / age))
        dropped.append(float(seconds[least_missed]))
        total -= sizes[dropped[-1]]
        seconds = np.delete(seconds, least_missed)
    return dropped
