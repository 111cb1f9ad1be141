"""Moves the model's records into tables and out again, each field in the column of its name.

Numbers and text are stored as they are, and all else as JSON. The work is done a column at a time, since a
table may have 100,000 rows.
"""

from __future__ import annotations

import json
import math
import sqlite3
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import numpy as np

from tracer.store import codec

Columns = Mapping[str, Sequence[Any]]  # by name; all are equally long
_MOST_PARAMETERS = 999  # of one statement, before SQLite 3.32

# sqlite3 would store these as blobs.
for _number in (np.bool_, np.int32, np.int64, np.uint32, np.uint64, np.float32):
    sqlite3.register_adapter(_number, _number.item)


def _is_json(annotation: str) -> bool:
    """Anything but a number, a text or one of some words."""
    kind = annotation.removesuffix(" | None")
    return kind not in ("int", "float", "bool", "str", "Kind", "Verdict") and not kind.startswith("Literal")


def columns_of(record: Any, items: Sequence[Any], but: Sequence[str] = ()) -> dict[str, Sequence[Any]]:
    """The fields of `items`, which are of the type `record`. An empty tuple is stored as NULL, like None."""
    columns: dict[str, Sequence[Any]] = {}
    for name, annotation in codec.annotations_of(record).items():
        if name not in but:
            values = map(attrgetter(name), items)
            columns[name] = (
                [codec.dumps(value) if value else None for value in values]
                if _is_json(annotation)
                else list(values)
            )
    return columns


def insert(database: sqlite3.Connection, table: str, columns: Columns) -> None:
    """Many rows a statement: executemany gives up the interpreter's lock for each one."""
    rows, names = zip(*columns.values()), ",".join(f'"{name}"' for name in columns)
    while batch := list(islice(rows, _MOST_PARAMETERS // len(columns))):
        values = ",".join([f"({','.join('?' * len(columns))})"] * len(batch))
        database.execute(f"REPLACE INTO {table} ({names}) VALUES {values}", list(chain.from_iterable(batch)))


def records_of(record: Any, columns: Columns, **given: Sequence[Any]) -> list[Any]:
    """A `record` for each row. The fields that are `given` are taken as they are."""
    fields = [
        given[name] if name in given else _read_column(record, name, annotation, columns[name])
        for name, annotation in codec.annotations_of(record).items()
    ]
    return list(map(record, *fields))


def _read_column(record: Any, name: str, annotation: str, values: Sequence[Any]) -> Sequence[Any]:
    if annotation == "bool":
        return list(map(bool, values))
    if annotation == "float":  # SQLite stores NaN as NULL.
        return [math.nan if value is None else value for value in values]
    read = codec.reader(annotation)
    if _is_json(annotation):
        default = record._field_defaults[name]
        return [default if text is None else read(json.loads(text)) for text in values]
    # Loading has checked the column's type. What is left is a missing value, or an unknown word.
    for value in {None} & set(values) if annotation.startswith("int") else set(values):
        read(value)
    return values
