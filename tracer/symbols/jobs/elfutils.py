"""Finds elfutils, which drgn's wheel carries.

drgn's own interface gives inlined functions without their class or namespace, so its libraries are called
directly. A symbol lookup in its extension module also searches the libraries that it is linked with.
"""

from __future__ import annotations

import ctypes
import importlib.util
from typing import Any

_extension = importlib.util.find_spec("_drgn")
assert _extension
_library = ctypes.CDLL(_extension.origin)


def function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, _library))
