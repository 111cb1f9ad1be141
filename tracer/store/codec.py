"""Turns the model's values into JSON and back.

A named tuple becomes an object, so a field with a default can be added to the model without a new format. On
the way back every value is checked against the model's own annotations, since a file can hold anything. They
are read as text: Python 3.9 cannot evaluate `int | None`.
"""

from __future__ import annotations

import ast
import json
from collections.abc import Callable
from functools import cache
from typing import Any, get_args

from tracer import model

Reader = Callable[[Any], Any]
_PLAIN_TYPES: dict[str, tuple[type, ...]] = {
    "str": (str,),
    "int": (int, float),  # An estimate may not have been rounded.
    "float": (int, float),
    "bool": (bool,),
}
_ALIASES = {"OwnerPath": "tuple[str, ...]"}
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=lambda number: number.item())


def plain(value: Any) -> Any:
    if not isinstance(value, (tuple, list)):
        return value
    items = [plain(item) if isinstance(item, (tuple, list)) else item for item in value]
    return dict(zip(value._fields, items)) if hasattr(value, "_fields") else items


def dumps(value: Any) -> str:
    return _ENCODER.encode(plain(value))


@cache
def reader(annotation: str) -> Reader:
    """What makes a value of that type out of parsed JSON. It raises TypeError or ValueError if it cannot."""
    return _reader(ast.parse(annotation, mode="eval").body)


def annotations_of(record: Any) -> dict[str, str]:
    return {name: getattr(text, "__forward_arg__", text) for name, text in record.__annotations__.items()}


def _reader(node: ast.expr) -> Reader:
    if isinstance(node, ast.BinOp):  # The model's only unions are with None.
        present = _reader(node.left)
        return lambda value: None if value is None else present(value)
    if isinstance(node, ast.Subscript):
        parameters = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        return _generic_reader(ast.unparse(node.value), parameters)
    name = ast.unparse(node)
    if name in _ALIASES:
        return reader(_ALIASES[name])
    if name in _PLAIN_TYPES:
        return lambda value: _checked(value, _PLAIN_TYPES[name])
    meaning = getattr(model, name)
    return _record_reader(meaning) if hasattr(meaning, "_fields") else _word_reader(get_args(meaning))


def _generic_reader(name: str, parameters: list[ast.expr]) -> Reader:
    if name == "Literal":
        return _word_reader(tuple(map(ast.literal_eval, parameters)))
    if name == "Sequence" or ast.unparse(parameters[-1]) == "...":
        item = _reader(parameters[0])
        return lambda value: tuple(map(item, _checked(value, (list,))))
    items = list(map(_reader, parameters))
    return lambda value: tuple(read(value[place]) for place, read in enumerate(items))


def _record_reader(record: Any) -> Reader:
    fields = {name: reader(annotation) for name, annotation in annotations_of(record).items()}
    return lambda value: record(
        **{name: fields[name](item) for name, item in value.items() if name in fields}
    )


def _word_reader(words: tuple[str, ...]) -> Reader:
    def read(word: Any) -> Any:
        if word not in words:
            raise ValueError(f"{word!r:.40} is not one of {', '.join(words)}")
        return word

    return read


def _checked(value: Any, types: tuple[type, ...]) -> Any:
    if type(value) not in types:
        raise TypeError(f"it has {type(value).__name__} where {types[0].__name__} belongs")
    return value
