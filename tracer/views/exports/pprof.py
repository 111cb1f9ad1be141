"""pprof's gzipped profile.proto.

A profile lists its strings, functions, locations and mappings once each, and refers to them by number. Each
site is one sample. Of protobuf's encoding this takes only two wire types, the varint and the string of bytes,
so it needs no protobuf runtime.
"""

from __future__ import annotations

import gzip
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

from tracer.model import Frame, Site, Snapshot
from tracer.text import printable
from tracer.views.exports.common import descriptors, hourly_growth, memory_blocks, process_name, whole_stack
from tracer.views.names import frame_name, module_name

_SAMPLE_TYPES = (
    ("inuse_objects", "count"),
    ("inuse_space", "bytes"),
    ("hourly_growth", "bytes"),
    ("descriptors", "count"),
)
# The fields of each message, in the order of their numbers.
_FIELDS = {
    "Profile": "sample_type sample mapping location function string_table drop_frames keep_frames "
    "time_nanos duration_nanos period_type period comment default_sample_type",
    "ValueType": "type unit",
    "Sample": "location_id value label",
    "Label": "key str",
    "Mapping": "id memory_start memory_limit file_offset filename build_id "
    "has_functions has_filenames has_line_numbers has_inline_frames",
    "Location": "id mapping_id address line",
    "Line": "function_id line",
    "Function": "id name system_name filename",
}
_NUMBERS = {kind: {name: n for n, name in enumerate(names.split(), 1)} for kind, names in _FIELDS.items()}
_MAPPING_LIMIT = 1 << 47  # addresses are those in each ELF file, so every mapping starts at 0
_VARINT, _LENGTH_DELIMITED = 0, 2  # wire types, which fill the three lowest bits of a field's tag
_Key = TypeVar("_Key", bound=Hashable)


def render(snapshot: Snapshot) -> bytes:
    return gzip.compress(_Profile().encode(snapshot), compresslevel=6, mtime=0)


class _Profile:
    def __init__(self) -> None:
        self._strings = {"": 0}
        self._mappings: dict[tuple[str, str | None], int] = {}
        self._locations: dict[tuple[Frame, ...], int] = {}
        self._functions: dict[tuple[int, int, int], int] = {}

    def encode(self, snapshot: Snapshot) -> bytes:
        """Each argument adds to the tables that the later ones list."""
        self._list_program_first(snapshot)
        growth, target = hourly_growth(snapshot), snapshot.target
        comments = [
            f"{target.command} (pid {target.pid})",
            *(f"Blind spot: {spot.text}" for spot in snapshot.blind_spots),
        ]
        return _message(
            "Profile",
            sample_type=[
                _message("ValueType", type=self._string(name), unit=self._string(unit))
                for name, unit in _SAMPLE_TYPES
            ],
            default_sample_type=self._string("inuse_space"),
            time_nanos=round(snapshot.started * 1e9),
            duration_nanos=round(snapshot.seconds * 1e9),
            comment=_packed(map(self._string, comments)),
            sample=[self._sample(site, growth.get(site.id, 0)) for site in snapshot.sites],
            location=[self._location(number, frames) for frames, number in self._locations.items()],
            mapping=[self._mapping(number, *module) for module, number in self._mappings.items()],
            function=[
                _message("Function", id=number, name=name, system_name=symbol, filename=file)
                for (name, symbol, file), number in self._functions.items()
            ],
            string_table=[text.encode() for text in self._strings],
        )

    def _list_program_first(self, snapshot: Snapshot) -> None:
        """pprof titles a profile with its first mapping."""
        name = process_name(snapshot.target.command)
        for frame in (frame for site in snapshot.sites for frame in site.stack.frames[-1:]):
            if frame.module and module_name(frame.module) == name:
                _id(self._mappings, (frame.module, frame.build_id))
                return

    def _string(self, text: str | None) -> int:
        return self._strings.setdefault(printable(text or ""), len(self._strings))

    def _sample(self, site: Site, growth: int) -> bytes:
        labels = {"verdict": site.verdict, "kind": site.stack.kind, "allocator": site.stack.allocator}
        frames = whole_stack(site.stack)
        frames = frames[1:] or frames  # with the allocator as the leaf, `top` would list nothing else
        return _message(
            "Sample",
            location_id=_packed(_id(self._locations, call) for call in _calls(frames)),
            value=_packed((memory_blocks(site), site.live_bytes, growth, descriptors(site))),
            label=[_message("Label", key=self._string(k), str=self._string(v)) for k, v in labels.items()],
        )

    def _location(self, number: int, frames: tuple[Frame, ...]) -> bytes:
        outer = frames[-1]
        mapping = 0
        if outer.module and outer.language == "native":
            mapping = _id(self._mappings, (outer.module, outer.build_id))
        lines = [
            _message("Line", function_id=self._function(frame), line=frame.line or 0) for frame in frames
        ]
        return _message("Location", id=number, mapping_id=mapping, address=outer.offset or 0, line=lines)

    def _function(self, frame: Frame) -> int:
        names = (frame_name(frame), frame.symbol or frame.function, frame.file)
        name, symbol, file = map(self._string, names)
        return _id(self._functions, (name, symbol, file))

    def _mapping(self, number: int, path: str, build_id: str | None) -> bytes:
        return _message(
            "Mapping",
            id=number,
            memory_limit=_MAPPING_LIMIT,
            filename=self._string(path),
            build_id=self._string(build_id),
            # Or pprof would name the frames again, from whatever file has that path on its machine.
            has_functions=True,
            has_filenames=True,
            has_line_numbers=True,
            has_inline_frames=True,
        )


def _id(table: dict[_Key, int], key: _Key) -> int:
    return table.setdefault(key, len(table) + 1)


def _calls(frames: tuple[Frame, ...]) -> Iterator[tuple[Frame, ...]]:
    """Each real frame, after those that were inlined into it."""
    start = 0
    for end, frame in enumerate(frames, 1):
        if not frame.inlined or end == len(frames):
            yield frames[start:end]
            start = end


def _message(kind: str, **fields: int | bytes | list[bytes]) -> bytes:
    parts = []
    for name, value in fields.items():
        tag = _NUMBERS[kind][name] << 3
        if isinstance(value, (bytes, list)):
            for item in value if isinstance(value, list) else [value]:
                parts += [_packed((tag | _LENGTH_DELIMITED, len(item))), item]
        else:
            parts.append(_packed((tag | _VARINT, value)))
    return b"".join(parts)


def _packed(numbers: Iterable[int]) -> bytes:
    """Varints, one after another: seven bits a byte, with the highest bit set in all but the last."""
    encoded = bytearray()
    for number in numbers:
        number = int(number) % (1 << 64)
        while number >= 0x80:
            encoded.append(number & 0x7F | 0x80)
            number >>= 7
        encoded.append(number)
    return bytes(encoded)
